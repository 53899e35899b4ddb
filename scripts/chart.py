"""Draws docs/speed.svg from the tables of docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
SECTIONS = {
    "Streamed from a disk": "#1f6fb2",
    "Pictures, sound and video": "#d9822b",
    "Batches of other shapes": "#3f9a5c",
}


def ratios(section):
    """The work and the ratio of each row of the section that names a case."""
    page = (DOCS / "performance.md").read_text("utf-8")
    table = page.split(f"## {section}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `\S+` \| ([^|]+) \|.*\| ([\d.]+)x \|$", table, re.MULTILINE)
    return {work.strip(): float(ratio) for work, ratio in rows}


def main():
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxdata", "font.size": 10}
    found = {section: ratios(section) for section in SECTIONS}
    figure, axes = plt.subplots(figsize=(9, 0.27 * sum(map(len, found.values())) + 1))
    for section, rows in found.items():
        widths = [ratio - 1 for ratio in rows.values()]
        bars = axes.barh(list(rows), widths, left=1, color=SECTIONS[section], label=section)
        axes.bar_label(bars, [f"{ratio:g}x" for ratio in rows.values()], padding=3)
    axes.set(xscale="log", xlim=(0.4, 45), xlabel="jaxdata's speed over the best peer's")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(DOCS / "speed.svg", bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    main()
