"""Tables, plots and conclusions for chunking.ipynb."""

import math

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from benchlib.notebook.hdf5_cases import named, rate_columns, source_note, unit
from benchlib.results.style import LINES, MARKERS, PALETTE, axes, figure_title, log_scale, plain_legend, title
from benchlib.results.summary import error_bars, workers_text

_COLOURS = {"sequential": PALETTE[0], "random": PALETTE[5], "chunk-aware": PALETTE[2]}
_MARKERS = dict(zip(_COLOURS, MARKERS, strict=False))
_PANELS_IN_A_ROW = 3
_AXIS_LABELS = {
    "images_per_s": "{unit}/s",
    "read_amplification": "bytes read per byte delivered",
    "peak_memory_mb": "peak memory (MB, PSS)",
}


def readable(table: pd.DataFrame) -> pd.DataFrame:
    rows = named(table)
    shown = rows[["reads", "codec", "chunking", "order", "workers"]].rename(columns={"chunking": "chunk"})
    extras = {
        name: rows[name] for name in ("preshuffle", "buffer_mb") if name in rows and rows[name].nunique() > 1
    }
    return shown.assign(
        **extras,
        **rate_columns(rows),
        **{
            "read amplification": rows["read_amplification"].map("{:,.1f}x".format),
            "memory MB": rows["peak_memory_mb"].map("{:,.0f}".format),
            "shuffle quality": rows["shuffle_quality"].map("{:.2f}".format),
        },
    )


def plot_by_chunk(rows: pd.DataFrame, column: str, ax: Axes | None = None) -> Axes:
    """Draws a line for each order and number of workers. `rows` are `named`, and share a codec."""
    ax, counts = axes(ax, 4), sorted(rows["workers"].unique(), reverse=True)
    for (order, workers), line in rows.groupby(["order", "workers"], sort=False):
        style = counts.index(workers)
        ax.errorbar(
            line["chunking"],
            line[column],
            error_bars(line) if column == "images_per_s" else None,
            color=_COLOURS[order],
            marker=_MARKERS[order],
            linestyle=LINES[style % len(LINES)],
            fillstyle="none" if style else "full",
            capsize=2,
            label=f"{order}, {workers_text(workers)}",
        )
    ax.set_xlabel(f"{unit(rows)} per chunk")
    ax.grid(axis="y", alpha=0.3)
    return ax


def _finding(rows: pd.DataFrame, column: str) -> str:
    low, high = (rows.loc[index] for index in (rows[column].idxmin(), rows[column].idxmax()))
    worst = low if column == "images_per_s" else high
    where = f"{worst['order']} order, chunk {worst['chunking']}, compression {worst['codec']}"
    if column == "images_per_s":
        return f"The slowest case ({where}) is {high[column] / low[column]:,.0f}x slower than the fastest"
    if column == "read_amplification":
        return f"The worst case ({where}) reads {high[column]:,.0f}x what it delivers"
    return f"Peak memory runs from {low[column]:,.0f} MB to {high[column]:,.0f} MB ({where})"


def plot_panels(table: pd.DataFrame, column: str) -> Axes:
    """Draws `plot_by_chunk` for each codec, on panels that share their axes. Returns the first panel."""
    rows = named(table)
    codecs = rows["codec"].unique()
    across = min(len(codecs), _PANELS_IN_A_ROW)
    down = math.ceil(len(codecs) / across)
    figure, grid = plt.subplots(
        down,
        across,
        figsize=(10, 1.4 + 3 * down),
        sharex=True,
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for ax, codec in zip(grid.flat, codecs, strict=False):
        plot_by_chunk(rows[rows["codec"] == codec], column, ax)
        ax.set_title(f"compression: {codec}", fontsize=10, parse_math=False)
        ax.tick_params(axis="x", labelbottom=True, labelsize=9)
    for unused in grid.flat[len(codecs) :]:
        unused.set_visible(False)
    for ax in grid[:, 0]:
        ax.set_ylabel(f"{_AXIS_LABELS[column].format(unit=unit(rows))}\n{source_note(rows)}")
    first: Axes = grid[0, 0]
    if column == "peak_memory_mb":
        first.set_ylim(0, 1.1 * rows[column].max())
    else:
        log_scale(first, "y")
    lines, names = first.get_legend_handles_labels()
    plain_legend(figure.legend(lines, names, loc="outside lower center", ncols=3, frameon=False, fontsize=9))
    figure_title(figure, _finding(rows, column))
    return first


def _most_workers(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["workers"] == rows["workers"].max()]


def plot_mixing(table: pd.DataFrame, windows: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws throughput against shuffle quality, for the file that `windows` measured with smaller buffers."""
    ax, small = axes(ax, 4.6), named(windows)
    rows = _most_workers(named(table))
    rows = rows[rows["codec"].isin(small["codec"]) & rows["chunking"].isin(small["chunking"])]
    groups = [
        (points, order, _COLOURS[order], _MARKERS[order])
        for order, points in rows.groupby("order", sort=False)
    ]
    for shuffled, points in small.groupby("preshuffle"):
        written, colour, marker = (
            ("shuffled", PALETTE[3], "^") if shuffled else ("in its own order", PALETTE[1], "v")
        )
        groups.append((points, f"chunk-aware, small buffer,\nfile written {written}", colour, marker))
    for points, name, colour, marker in groups:
        ax.scatter(
            points["shuffle_quality"], points["images_per_s"], s=60, c=colour, marker=marker, label=name
        )
    as_it_is = small[~small["preshuffle"].astype(bool)].sort_values("buffer_mb")
    # Labels of points that mix equally well would cover each other.
    for _, point in as_it_is[~(as_it_is["shuffle_quality"].diff().abs() < 0.08)].iterrows():
        where = (point["shuffle_quality"], point["images_per_s"])
        ax.annotate(
            f"{point['buffer_mb']:g} MB", where, (0, -16), textcoords="offset points", ha="center", fontsize=8
        )
    first = small.iloc[0]
    what = (
        f"{source_note(small)}, chunk {first['chunking']}, {first['codec']}, {workers_text(first['workers'])}"
    )
    ax.set(
        xlabel="shuffle quality (labels per batch, relative to a true shuffle)",
        ylabel=f"{unit(small)}/s\n{what}",
        xlim=(0, 1.1),
    )
    log_scale(ax, "y")
    ax.margins(y=0.12)
    ax.grid(alpha=0.3)
    plain_legend(ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9))
    title(ax, _mixing_finding(small))
    return ax


def _mixing_finding(small: pd.DataFrame) -> str:
    worst = small.groupby(small["preshuffle"].astype(bool))["shuffle_quality"].min()
    return (
        f"With {small['buffer_mb'].min():g} MB of buffer, shuffle quality is {worst[False]:.2f} for the "
        f"file in its own order, and {worst[True]:.2f} once it is written shuffled"
    )


def _on_true_shuffle(table: pd.DataFrame, reading: str) -> list[str]:
    """Says where `reading`, which takes samples at random, is slowest, and what chunk-aware order gains."""
    rows = _most_workers(named(table))
    rates, per_s = rows.pivot_table("images_per_s", ["codec", "chunking"], "order"), f"{unit(rows)}/s"
    if "random" not in rates:
        return []
    (codec, chunk), (best_codec, best_chunk) = rates["random"].idxmin(), rates["random"].idxmax()
    slowest = rates.loc[(codec, chunk)]
    sentences = [
        f"{reading} is slowest with chunk {chunk} and compression {codec}, "
        f"at {slowest['random']:,.0f} {per_s}, and fastest with chunk {best_chunk} and "
        f"compression {best_codec}, at {rates['random'].max():,.0f}."
    ]
    if "chunk-aware" in rates:
        aware = slowest["chunk-aware"]
        share = (
            f", and {aware / slowest['sequential']:.0%} of reading it in order"
            if "sequential" in rates
            else ""
        )
        sentences.append(
            f"In chunk-aware order, that slowest file gives {aware:,.0f} {per_s}: "
            f"{aware / slowest['random']:,.1f}x as many{share}."
        )
    return sentences


def conclusion(
    table: pd.DataFrame, trap: pd.DataFrame, windows: pd.DataFrame, drawn: pd.DataFrame | None = None
) -> list[str]:
    """Returns the findings of the notebook's runs. `drawn` is the one under the histogram sampler."""
    by_codec = named(trap).set_index("codec")["images_per_s"]
    return [
        *_on_true_shuffle(table, "A true shuffle"),
        *([] if drawn is None else _on_true_shuffle(drawn, "The histogram sampler")),
        f"h5py's compression=False gives {by_codec['gzip:0']:,.0f} {unit(named(trap))}/s under shuffling, "
        f"and compression=None gives {by_codec['none']:,.0f}.",
        _mixing_finding(named(windows)) + ".",
    ]
