"""Draws the chart of docs/performance.md. Needs matplotlib.

python benchmarks/chart.py RESULTS.json docs/kernel-times.svg     with the JSON of benchmarks/gpu.py
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"repack": "#1f6fb2", "llama.cpp": "#d9822b", "torch": "#8a8a8a"}


def main(results: str, output: str) -> None:
    run = json.loads(Path(results).read_text())
    rows = [row for row in run["results"] if row["shape"][1] > 100_000 or row["llama.cpp"]]
    rows = [row for row in rows if row["layout"][-4:] not in ("q4_0", "xfp4")]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 5.5), layout="constrained")
    for index, (name, colour) in enumerate(COLOURS.items()):
        places, times = zip(
            *((at + 0.27 * (index - 1), 1e3 * row[name]) for at, row in enumerate(rows) if row[name]), strict=True
        )
        bars = axes.barh(places, times, 0.27, color=colour, label="torch bf16" if name == "torch" else name)
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [f"{row['layout']}, N = {row['tokens']}" for row in rows])
    axes.set(xscale="log", xlim=(0.05, 100), xlabel="milliseconds, on a log scale; less is better", title=run["device"])
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
