"""Plots of a table from `run` or `read_results`. Each takes and returns Axes."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter
from PIL import Image

from benchlib.results.rows import cases_of
from benchlib.results.style import LINES, MARKERS, MUTED, axes, colour, log_scale, plain_legend, title
from benchlib.results.summary import (
    error_bars,
    headline,
    label,
    originals_first,
    ranked,
    speedup_text,
    two_line_label,
)


def _rate_label(table: pd.DataFrame) -> str:
    repeats = ranked(table)["repeats"]
    if repeats.empty or repeats.max() == 1:
        return "images/s"
    interval = "range" if repeats.max() < 9 else "95% interval"
    return f"images/s (median of {repeats.max()} repeats, with {interval})"


def plot_throughput(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws a bar for each case, at its fastest number of workers. Lossy copies stand apart."""
    rows = originals_first(table).drop_duplicates(["case", "reads"])
    timed = set(zip(rows["case"], rows["reads"], strict=True))
    others = [
        row
        for _, row in table.drop_duplicates(["case", "reads"]).iterrows()
        if (row["case"], row["reads"]) not in timed
    ]
    ax = axes(ax, 1.4 + 0.52 * (len(rows) + len(others)))
    colours = [colour(backend) for backend in rows["backend"]]
    if len(rows):
        bars = ax.barh(
            range(len(rows)), rows["images_per_s"], 0.66, xerr=error_bars(rows), color=colours, capsize=3
        )
        for bar, original in zip(bars, rows["original_pixels"], strict=True):
            bar.set(**{} if original else {"alpha": 0.45, "hatch": "//", "edgecolor": "white"})
    if 0 < (originals := rows["original_pixels"].sum()) < len(rows):
        ax.axhline(originals - 0.5, color=MUTED, linewidth=0.8)
        where = (1, originals - 0.5), (0, 3), ax.get_yaxis_transform(), "offset points"
        text = "above: original pixels\nbelow: lossy copies"
        ax.annotate(text, *where, ha="right", va="bottom", color=MUTED, fontsize=9, style="italic")
    ends = rows[["images_per_s", "images_per_s_high"]].max(axis=1)
    notes = [
        ", ".join(
            filter(None, [f"{row['images_per_s']:,.0f}", speedup_text(row), "noisy" * bool(row["noisy"])])
        )
        + f"\nloses {row['loses']}" * bool(row["loses"])
        for row in rows.iloc
    ]
    # A copy can be so much faster that the bars of the originals would vanish on a linear scale.
    wide = len(rows) and ends.max() > 12 * rows["images_per_s"].min()
    left, right = (rows["images_per_s"].min() / 2, ends.max()) if wide else (0, max(ends, default=1))
    for y, (x, note) in enumerate([*zip(ends, notes, strict=True), *((0, row["status"]) for row in others)]):
        style: dict[str, Any] = {"va": "center", "color": "black" if x else MUTED, "fontsize": 9}
        ax.annotate(note, (x or left, y), (6, 0), textcoords="offset points", parse_math=False, **style)
    names = [two_line_label(row) for _, row in rows.iterrows()]
    names += [f"{row['case']}\n{row['reads']}" for row in others]
    ax.set_yticks(range(len(names)), names, fontsize=9, parse_math=False)
    right = right * (right / left) ** 0.55 if wide else right * (1.85 if rows["loses"].any() else 1.5)
    ax.set(
        ylim=(len(names) - 0.4, -0.6),
        xlim=(left, right),
        xlabel=_rate_label(table) + ", log scale" * bool(wide),
    )
    if wide:
        log_scale(ax, "x")
    else:
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.grid(axis="x", alpha=0.3)
    title(ax, headline(table))
    return ax


def plot_scaling(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws each case's throughput against the number of workers. On the log scale, slope is scaling."""
    ax = axes(ax, 4.6)
    rows, drawn, gains = ranked(table), Counter[str](), []
    for _, line in rows.groupby(["case", "reads"], sort=False):
        line, first = line.sort_values("workers"), line.iloc[0]
        style = drawn[first["backend"]]
        drawn[first["backend"]] += 1
        ax.errorbar(
            line["workers"],
            line["images_per_s"],
            error_bars(line),
            color=colour(first["backend"]),
            marker=MARKERS[style % len(MARKERS)],
            linestyle=LINES[style % len(LINES)],
            capsize=3,
            label=label(first),
        )
        if (
            list(line["workers"].iloc[[0, -1]]) == [rows["workers"].min(), rows["workers"].max()]
            and len(line) > 1
        ):
            gains.append(line["images_per_s"].iloc[-1] / line["images_per_s"].iloc[0])
    counts = sorted(rows["workers"].dropna().unique())
    ax.set(xlabel="workers", ylabel=_rate_label(table).replace(" (", "\n("), xticks=counts)
    if len(rows):
        log_scale(ax, "y")
        plain_legend(ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9))
    ax.grid(axis="y", alpha=0.3)
    factors = " to ".join(dict.fromkeys(f"{gain:.1f}x" for gain in (min(gains), max(gains)))) if gains else ""
    finding = (
        f"Going from {counts[0]} to {counts[-1]} workers gives {factors}"
        if gains
        else "No scaling to show: it takes several numbers of workers"
    )
    title(ax, finding)
    return ax


def plot_samples(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws the same samples through each case, as verification saw them, with the normalisation undone."""
    strips, cases = {}, cases_of(table) if "cases" in table.attrs else []
    for index, row in table.iterrows():
        name = cases and cases[index].samples_file
        if name and (file := Path(table.attrs["path"]).parent / name).is_file():
            with Image.open(file) as image:
                caption = f"{row['case']}\n{row['reads']}" + "\n(failed)" * (row["status"] == "failed")
                strips[caption] = np.asarray(image.convert("RGB"))
    ax = axes(ax, 0.6 + 0.98 * max(1, len(strips)))
    for y, strip in enumerate(strips.values()):
        ax.imshow(strip, extent=(0, 0.94 * strip.shape[1] / strip.shape[0], y + 0.47, y - 0.47))
    ax.set_yticks(range(len(strips)), list(strips), fontsize=9, parse_math=False)
    ax.set(xticks=[], ylim=(max(1, len(strips)) - 0.5, -0.5))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    title(ax, "The same images, as each case delivers them" if strips else "No sample images were kept")
    return ax


def plot_rows_of_pictures(rows: Mapping[str, np.ndarray], finding: str, ax: Axes | None = None) -> Axes:
    """Draws rows of pictures. Each row is (N, H, W, 3)."""
    ax, count = axes(ax, 0.6 + 1.02 * len(rows)), max(map(len, rows.values()))
    for y, pictures in enumerate(rows.values()):
        tall, wide = 0.48 * np.divide(pictures.shape[1:3], max(pictures.shape[1:3]))
        for x, picture in enumerate(pictures):
            ax.imshow(picture, extent=(x - wide, x + wide, y + tall, y - tall))
    ax.set_yticks(range(len(rows)), list(rows), fontsize=9, parse_math=False)
    ax.set(xticks=[], xlim=(-0.5, count - 0.5), ylim=(len(rows) - 0.5, -0.5))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    title(ax, finding)
    return ax
