"""Pictures of results."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from .case import Row
from .report import FIGURES, Report

COLOURS = {"goal": "#1b7837", "met": "#7fbf7b", "MISSED": "#e08214", "WRONG": "#b2182b"}
HEADLINE = {
    "complex64": "complex64 4096^3 {}",
    "complex64, gauss": "complex64 4096^3 {} gauss",
    'complex64, "high"': "complex64 4096^3 {} high",
    "float32": "float32 4096^3 {}",
    "planar float16": "planar-float16 4096^3 {}",
    "bfloat16": "bfloat16 4096^3 {}",
}


def table(report: Report, path: Path) -> None:
    """Each case's result over its first bar, so that all bars lie at 1 and longer is better."""
    rows = [row for row in report.rows if row.bars and row.bars[0].figure in row.figures]
    figure = Figure(figsize=(9, 1.2 + 0.18 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), [_margin(row) for row in rows], color=[COLOURS[row.verdict] for row in rows])
    axes.bar_label(bars, [FIGURES[name := row.bars[0].figure](row.figures[name]) for row in rows], padding=2, size=7)
    axes.set_yticks(range(len(rows)), [row.name for row in rows], size=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.12)
    title = f"{report.table} on {report.machine['gpu']['name']}"
    axes.set(title=title, xlabel="result over its bar (dark green: goal reached)", ylim=(len(rows), -1))
    figure.savefig(path, dpi=110)


def _margin(row: Row) -> float:
    name, bound, at_most = row.bars[0]
    return bound / max(row.figures[name], bound / 10) if at_most else row.figures[name] / bound


def headline(report: Report, path: Path) -> None:
    """Ours beside the best peer at 4096³, from the table `large`: the median over the layouts that were run."""
    groups = {
        label: rows
        for label, pattern in HEADLINE.items()
        if (rows := [r for r in report.rows if r.peers and not r.wrong and r.name == pattern.format(r.name.split()[2])])
    }
    ours = [statistics.median(row.figures["tflops"] for row in rows) for rows in groups.values()]
    ratios = [statistics.median(row.figures["ratio"] for row in rows) for rows in groups.values()]
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([i - 0.2 for i in range(len(groups))], ours, 0.4, color="#1b7837", label="torch_mma")
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3)
    peers = [rate / ratio for rate, ratio in zip(ours, ratios)]
    axes.barh([i + 0.2 for i in range(len(groups))], peers, 0.4, color="#aaaaaa", label="torch, or the best peer")
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel(f"TFLOP/s at 4096³ on {report.machine['gpu']['name']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
