"""The plots of a diagnosis. Each takes its title, which states the finding, and returns Axes."""

import math
from collections import Counter

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from benchlib.results.style import LINES, MUTED, axes, colour, log_scale, plain_legend, title
from benchlib.results.summary import label, two_line_label

PASS_MARK = 0.9  # MLPerf Storage's, for utilisation
# In their order. Shades and hatching, since colours stand for backends.
STAGES = {
    "read": ("#111111", ""),
    "read and decode": ("#555555", "//"),
    "decode": ("#666666", ""),
    "read, decode and augment": ("#888888", "//"),
    "augment": ("#BBBBBB", ""),
    "collate": ("#FFFFFF", "///"),
    "transfer": ("#FFFFFF", "..."),
}


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _bars(
    rows: pd.DataFrame, values: pd.Series, notes: list[str], xlabel: str, finding: str, ax: Axes | None
) -> Axes:
    ax = axes(ax, 1.6 + 0.48 * len(rows))
    ax.barh(range(len(rows)), values, 0.66, color=[colour(backend) for backend in rows["backend"]])
    for y, (x, note) in enumerate(zip(values, notes, strict=True)):
        ax.annotate(
            note, (x, y), (6, 0), textcoords="offset points", va="center", fontsize=9, parse_math=False
        )
    ax.set_yticks(range(len(rows)), [two_line_label(row) for row in rows.iloc], fontsize=9, parse_math=False)
    ax.set(xlabel=xlabel, xlim=(0, 1.35 * max(values, default=0) or 1), ylim=(max(1, len(rows)) - 0.4, -0.6))
    ax.grid(axis="x", alpha=0.3)
    title(ax, finding)
    return ax


def utilisation(table: pd.DataFrame, finding: str, ax: Axes | None) -> Axes:
    rows = table.sort_values("utilisation", ascending=False)
    notes = [f"{row['utilisation']:.0%}, waits {rounded(row['stall_ms'])} ms" for row in rows.iloc]
    xlabel = f"time that the step is busy (%); the line is MLPerf Storage's pass mark, {PASS_MARK:.0%}"
    ax = _bars(rows, rows["utilisation"], notes, xlabel, finding, ax)
    ax.axvline(PASS_MARK, color=MUTED, linestyle=":")
    ax.set(xlim=(0, 1.3), xticks=np.arange(0, 1.01, 0.2))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax


def stages(table: pd.DataFrame, times_ms: pd.DataFrame, finding: str, ax: Axes | None) -> Axes:
    times_ms = times_ms.fillna(0).loc[times_ms.sum(axis=1).sort_values().index]
    totals, rows = times_ms.sum(axis=1), table.loc[times_ms.index]
    notes = [f"{total:.2g} ms" for total in totals]
    ax = _bars(rows, totals, notes, "time per image on one core (ms)", finding, ax)
    for stage, left in (times_ms.cumsum(axis=1) - times_ms).items():
        shade, hatch = STAGES[stage]
        ax.barh(
            range(len(rows)),
            times_ms[stage],
            0.66,
            left,
            label=stage,
            color=shade,
            hatch=hatch,
            edgecolor="black",
            lw=0.5,
        )
    if len(rows):
        plain_legend(ax.legend(loc="upper right", frameon=False, fontsize=9))
    return ax


def bandwidth(table: pd.DataFrame, step_images_per_s: float, finding: str, ax: Axes | None) -> Axes:
    """Draws each loader's rate against the storage's bandwidth.

    Each loader is held back by the disk up to a knee, and by these cores beyond it.
    """
    ax, drawn = axes(ax, 5.0), Counter[str]()
    rows = table.dropna(subset="bytes_per_image").sort_values("images_per_s", ascending=False)
    for row in rows.drop_duplicates(["case", "reads"]).iloc:
        knee = row["images_per_s"] * row["bytes_per_image"] / 1e6
        speeds = np.array([min(10, knee), knee, max(10_000, knee)])
        rates = np.minimum(row["images_per_s"], speeds * 1e6 / row["bytes_per_image"])
        line = LINES[drawn[row["backend"]] % len(LINES)]
        drawn[row["backend"]] += 1
        ax.plot(speeds, rates, color=colour(row["backend"]), linestyle=line, label=label(row))
    if len(rows):
        ax.axhline(step_images_per_s, color="black", linewidth=0.8, label="what the step takes")
        log_scale(ax, "x")
        log_scale(ax, "y")
        plain_legend(ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9))
    ax.set(xlabel="storage bandwidth (MB/s)", ylabel="projected images/s on these cores")
    ax.grid(alpha=0.3)
    title(ax, finding)
    return ax


def cores(table: pd.DataFrame, finding: str, ax: Axes | None) -> Axes:
    rows = table.dropna(subset="projected_cores").sort_values("projected_cores")
    needed = rows["projected_cores"]
    return _bars(rows, needed, list(map(rounded, needed)), "projected cores per accelerator", finding, ax)


def break_even(table: pd.DataFrame, finding: str, ax: Axes | None) -> Axes:
    rows = table.dropna(subset="break_even_epochs").sort_values("break_even_epochs")
    notes = [
        f"{'never' if math.isinf(row['break_even_epochs']) else rounded(row['break_even_epochs'])}; "
        f"{row['extra_disk_bytes'] / 1e6:,.0f} MB, {rounded(row['convert_s'])} s"
        for row in rows.iloc
    ]
    epochs = rows["break_even_epochs"].replace(math.inf, 0)
    return _bars(
        rows, epochs, notes, "epochs until the conversion has paid (with its disk and time)", finding, ax
    )
