"""A comparison of two runs for people: as text, in sentences and as a plot."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchlib.base.errors import counted
from benchlib.results.style import MUTED, axes, colour, log_scale, title
from benchlib.results.summary import two_line_label

_JUDGED = ("faster", "slower", "same", "within noise", "too few repeats")


def readable(changes: pd.DataFrame) -> pd.DataFrame:
    shown = changes[["case", "reads", "workers"]].copy()
    for name, column, pattern in (
        ("old images/s", "old_images_per_s", "{:,.0f}"),
        ("new images/s", "new_images_per_s", "{:,.0f}"),
        ("change", "change", "{:+.0%}"),
    ):
        shown[name] = ["" if pd.isna(value) else pattern.format(value) for value in changes[column]]
    return shown.assign(verdict=changes["verdict"], differs=changes["differs"])


def headline(changes: pd.DataFrame) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in changes["verdict"].value_counts().items())
    where = "" if changes.attrs["same_machine"] else " on another machine"
    return f"Of {counted(len(changes), 'case')}{where}: {counts}"


def conclusion(changes: pd.DataFrame) -> list[str]:
    old, new = changes.attrs["runs"]
    sentences = [f"Old: {old}.", f"New: {new}.", f"{headline(changes)}."]
    if differs := ", ".join(dict.fromkeys(", ".join(filter(None, changes["differs"])).split(", "))):
        sentences.append(f"Some cases differ in: {differs}.")
    if libraries := changes.attrs["libraries"]:
        sentences.append(
            "Libraries: " + ", ".join(f"{name} {a} to {b}" for name, (a, b) in libraries.items()) + "."
        )
    return sentences


def plot_changes(changes: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws new speed over old, with its 95% interval. A point is hollow where no change is called."""
    rows, threshold = changes[changes["verdict"].isin(_JUDGED)], changes.attrs["threshold"]
    ax = axes(ax, 1.6 + 0.46 * len(rows))
    ax.axvspan(1 - threshold, 1 + threshold, color=MUTED, alpha=0.15, linewidth=0)
    for y, row in enumerate(rows.iloc):
        ratio, shade = 1 + row["change"], colour(row["backend"])
        low, high = 1 + row["change_low"], 1 + row["change_high"]
        face = shade if row["verdict"] in ("faster", "slower") else "white"
        errors = np.nan_to_num([[ratio - low], [high - ratio]]).clip(0)
        ax.errorbar(ratio, y, xerr=errors, marker="o", color=shade, markerfacecolor=face, capsize=3)
    names = [two_line_label(row) for row in rows.iloc]
    ax.set_yticks(range(len(rows)), names, fontsize=9, parse_math=False)
    ax.set(
        ylim=(max(1, len(rows)) - 0.4, -0.6), xlabel=f"new images/s over old (the band is ±{threshold:.0%})"
    )
    if max(ax.get_xlim()) > 3 * max(min(ax.get_xlim()), 0):
        log_scale(ax, "x")
    ax.grid(axis="x", alpha=0.3)
    title(ax, headline(changes))
    return ax
