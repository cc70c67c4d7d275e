"""Draws the chart of docs/reference/performance.md from that page's first table. Needs matplotlib.

python benchmarks/chart.py
"""

from __future__ import annotations

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs" / "reference"
TICKS = (0.33, 0.5, 0.75, 1, 1.5)


def first_table(page: str) -> dict[str, list[float]]:
    """Its rows by their first cell, the heading among them."""
    heading, _rule, *rows = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)[0].replace("*", "").splitlines()
    cells = (line.strip("|").split("|") for line in (heading, *rows))
    return {name.strip(): list(map(float, numbers)) for name, *numbers in cells}


def main() -> None:
    rows = first_table((DOCS / "performance.md").read_text("utf-8"))
    tokens, mean, worst = rows.pop("N"), rows.pop("all"), rows.pop("the worst case")
    del rows["cases behind, of 16"]
    shapes = [name for name in rows if "×" in name]
    types = [name for name in rows if name not in shapes]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "repack"})
    figure, panels = plt.subplots(ncols=2, sharey=True, figsize=(10, 5.4), layout="constrained")
    for axes, title, names in zip(panels, ("by shape", "by type"), (shapes, types), strict=True):
        for name in names:
            axes.plot(rows[name], "o-", markersize=3, linewidth=1, label=name)
        axes.plot(mean, "k-", linewidth=3, label="all")
        axes.plot(worst, "k:", label="the worst case")
        axes.axhline(1, color="grey", linewidth=1)
        axes.set(yscale="log", xlabel="tokens", title=f"Geometric means {title}")
        axes.set_xticks(range(len(tokens)), [f"{count:g}" for count in tokens])
        axes.set_yticks(TICKS, map(str, TICKS))
        axes.minorticks_off()
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3, frameon=False, fontsize="small")
    panels[0].set_ylabel("repack's time over ggml-cuda's; below 1 is faster")
    figure.savefig(DOCS / "kernel-times.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
