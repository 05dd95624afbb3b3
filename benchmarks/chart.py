"""Draws docs/speed.svg from the tables of members in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| `(\w+)` \|.*\| \*\*([\d.]+)x\*\* \|", re.MULTILINE)


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    rows = sorted((float(ratio), name) for name, ratio in ROW.findall(page))
    ratios, names = zip(*rows)
    (cpu,) = re.findall(r"^CPU: (.*?)\.$", page, re.MULTILINE)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#3b6ea5")
    axes.bar_label(bars, [f" {ratio:g}x" for ratio in ratios])
    axes.set_xscale("log")
    axes.set_xlim(0.7, 2 * max(ratios))
    axes.set_xticks([1, 3, 10, 30, 100], ["1x", "3x", "10x", "30x", "100x"])
    axes.set_xlabel("Speed over the faster of jit(vmap) and tuned multi-core JAX")
    axes.set_title(cpu, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
