"""The bytes on a link: the greeting, the probe and the frames. docs/internals/protocols.md defines them."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from xxhash import xxh64_intdigest

MAX_PAYLOAD = 1 << 20
GREETING = re.compile(rb"repack-(?P<program>agent|runner) protocol (?P<version>\d+)(?P<carriage_returns>\r*)\n")
PROBE = b"\r\n" + bytes(range(256)) + b"\n."  # the far end echoes it, which shows a link that changes any byte

_HEADER = struct.Struct("<II32sQ")  # kind, the payload's length, four u64 fields, the payload's checksum
_HEADER_CHECKSUM_BYTES = 8
_REPLY_FIELDS = struct.Struct("<QQ16x")
HEADER_BYTES = _HEADER.size + _HEADER_CHECKSUM_BYTES


class Kind(IntEnum):
    # The agent's requests
    LIST = 1
    QUERY = 2
    OPEN = 3
    BUILD = 4
    ALLOCATE = 5
    IMAGE = 6
    WRITE = 7
    LAUNCH = 8
    READ = 9
    FREE = 10
    MARK = 11
    FINISH = 12
    OFFSET = 13
    # Replies
    DONE = 64
    FAILED = 65
    GARBLED = 66


class RunnerKind(IntEnum):
    """The runner's requests. Its replies are the agent's."""

    LIST = 1
    DESCRIBE = 2
    OPEN = 3
    STAGE = 4
    PLACE = 5
    UPLOAD = 6
    ROUTE = 7
    PREPARE = 8
    COMPUTE = 9
    READ = 10
    UPLOAD_PLANES = 11
    SHOW = 12


class ReplyHeader(NamedTuple):
    kind: int
    length: int
    value: int  # the result; in a failure, the driver's status without its minus sign
    request: int  # the number of the request that this answers
    payload_checksum: int

    def matches(self, payload: bytes) -> bool:
        return xxh64_intdigest(payload) == self.payload_checksum


def frame(number: int, kind: int, fields: Sequence[int] = (), payload: bytes | memoryview = b"") -> bytes:
    """The frame that is `number`th in its direction. Fields that are not given are zero."""
    packed_fields = b"".join(struct.pack("<Q", field) for field in fields)
    header = _HEADER.pack(kind, len(payload), packed_fields, xxh64_intdigest(payload))  # pads the fields
    return b"".join([header, _header_checksum(header, number), payload])


def parse_reply_header(data: bytes, number: int) -> ReplyHeader | None:
    """None if these bytes cannot be the header of the `number`th reply."""
    header, checksum = data[: _HEADER.size], data[_HEADER.size :]
    kind, length, fields, payload_checksum = _HEADER.unpack(header)
    if checksum != _header_checksum(header, number) or length > MAX_PAYLOAD:
        return None
    value, request = _REPLY_FIELDS.unpack(fields)
    return ReplyHeader(kind=kind, length=length, value=value, request=request, payload_checksum=payload_checksum)


def _header_checksum(header: bytes, number: int) -> bytes:
    """The frame's number is the seed, which exposes a frame that is lost or repeated whole."""
    return xxh64_intdigest(header, seed=number).to_bytes(_HEADER_CHECKSUM_BYTES, "little")
