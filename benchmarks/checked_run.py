"""How much longer a run takes under `repack run --check`: a prompt of about 512 tokens, and 16 more.

python benchmarks/checked_run.py FOLDER/llama-completion MODEL.gguf
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

PROMPT = ((Path(__file__).parents[1] / "LICENSE").read_text("utf-8") * 3)[:2420]


def timed(command):
    start = time.monotonic()
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=True)
    return time.monotonic() - start, int(re.search(r"prompt eval time = .*? (\d+) tokens", done.stderr)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("model")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    plain = [options.program, "-m", options.model, "-t", options.threads, "-p", PROMPT]
    plain += ["-c", "4096", "-n", "16", "-no-cnv", "--temp", "0", "--ignore-eos"]
    checked = [sys.executable, "-m", "repack", "run", "--check", *plain]
    rounds = [(timed(plain), timed(checked)) for _ in range(options.rounds)]
    without, with_check = (statistics.median(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True))
    tokens = rounds[0][0][1]
    print(f"{tokens} tokens: {without:.1f} s plain, {with_check:.1f} s checked, {with_check / without:.1f} times")


if __name__ == "__main__":
    main()
