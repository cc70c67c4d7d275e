"""Runs sound models under `repack run --check`, and prints its alarms and how near each operation came to its bound.

    python benchmarks/false_alarms.py PROGRAM MODEL... [--settings "tokens=70 flash=0"]... [--jobs N]

PROGRAM is tests/integrations/prompt.c, linked with the llama.cpp to try.
"""

import argparse
import itertools
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import repack

SECONDS = 300


def try_model(program, model, settings):
    """Return the check, and any change from a plain run. None if the model does not run."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "logits")

        def logits(environment):
            command = [program, model, out, *settings.split()]
            done = subprocess.run(command, env=environment, capture_output=True, timeout=SECONDS, check=False)
            return None if done.returncode else out.read_bytes()

        plain = logits(None)
        if plain is None:
            return None
        checked = logits(repack.run_environment(check=True, results=folder))
        if checked == plain:
            return repack.read_run_check(folder), None
        is_steady = all(logits(None) == plain for _ in range(3))
        change = "other logits" + ("" if is_steady else ", as between plain runs")
        return repack.read_run_check(folder), "it crashed" if checked is None else change


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--settings", action="append")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    cases = list(itertools.product(options.models, options.settings or [""]))
    totals, closest = Counter(), Counter()
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(lambda case: try_model(options.program, *case), cases)
        for (model, settings), outcome in zip(cases, outcomes, strict=True):
            totals["runs" if outcome else "that do not run"] += 1
            if not outcome:
                continue
            check, change = outcome
            name = f"{Path(model).stem} {settings}"
            totals.update(alarms=not check.ok, diverged=check.diverged_graphs > 0, groups=check.groups)
            if change:
                print(f"{name}: {change}", flush=True)
            for line in check.verdict:
                if line.startswith("FAILED ") or "without a reference" in line or "the real run" in line:
                    print(f"{name}: {line}", flush=True)
            for count in check.operations:
                totals.update({"right": count.right, "not checked": count.not_checked})
                closest[count.operation] = max(closest[count.operation], count.closest)
    print(", ".join(f"{count} {what}" for what, count in totals.items()))
    print("nearest to their bounds:", ", ".join(f"{name} {share:.2f}" for name, share in closest.most_common(10)))


if __name__ == "__main__":
    main()
