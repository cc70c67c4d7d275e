"""ggml's RPC server on loopback: a second device, whose memory is not the host's."""

import contextlib
import socket
import subprocess
import sys
import time

from support.llama_loader import built_folder, environment_with

_SERVE = """
import ctypes, sys
ggml = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
ggml.ggml_backend_dev_by_name.restype = ctypes.c_void_p
cpu = ctypes.c_void_p(ggml.ggml_backend_dev_by_name(b"CPU"))
one = ctypes.c_size_t(1)
ggml.ggml_backend_rpc_start_server(sys.argv[2].encode(), None, one, one, ctypes.byref(cpu))
"""


def _is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


@contextlib.contextmanager
def rpc_server(**variables):
    """Gives the server's endpoint."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = unused.getsockname()
    endpoint = "{}:{}".format(*address)
    command = [sys.executable, "-S", "-c", _SERVE, built_folder("stock") / "build" / "bin" / "libggml.so", endpoint]
    server = subprocess.Popen(command, env=environment_with(variables), stdout=subprocess.DEVNULL)
    try:
        while not _is_listening(address):
            assert server.poll() is None, "the RPC server did not start"
            time.sleep(0.02)
        yield endpoint
    finally:
        server.kill()
        server.wait()
