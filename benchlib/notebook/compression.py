"""Tables, plots and conclusions for compression.ipynb."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from benchlib.base.errors import BenchlibError
from benchlib.data.formats.hdf5.codecs import SHUFFLE
from benchlib.notebook.hdf5_cases import named, rate_columns, source_note, unit
from benchlib.results.rows import cases_of
from benchlib.results.style import MARKERS, MUTED, PALETTE, axes, log_scale, plain_legend, title
from benchlib.results.summary import error_bars, workers_text


def break_even(size: float, rate: float, plain_size: float, plain_rate: float) -> float:
    """Returns the bandwidth in bytes/s below which a file reads faster than the uncompressed one.

    Sizes are bytes per image, and rates are images/s from a warm cache. An image is taken to cost its
    transfer and then its decoding: size / bandwidth + 1 / rate.
    """
    if size >= plain_size:
        return 0.0
    return (plain_size - size) / (1 / rate - 1 / plain_rate) if rate < plain_rate else np.inf


def on_frontier(rows: pd.DataFrame) -> pd.Series:
    """Returns for each row whether no other is both as small and as fast, and better in one."""
    size, rate = rows["disk_bytes"].to_numpy(), rows["images_per_s"].to_numpy()
    as_good = (size <= size[:, None]) & (rate >= rate[:, None])
    better = (size < size[:, None]) | (rate > rate[:, None])
    return pd.Series(~(as_good & better).any(axis=1), rows.index)


def _uncompressed_twins(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns each row's uncompressed case that is read alike. For JPEG, that has the smallest chunks.

    Large chunks are read in bulk, which is faster whatever the codec, and must not be credited to it.
    """
    plain = rows[rows["codec"] == "none"].drop_duplicates("chunking").set_index("chunking")
    if plain.empty or not rows["chunking"][~rows["lossy"]].isin(plain.index).all():
        raise BenchlibError("There is no uncompressed case to compare with. Add 'none' to compression.")
    smallest = min(plain.index, key=lambda chunk: 0 if chunk == "contiguous" else int(chunk))
    return plain.loc[rows["chunking"].mask(rows["lossy"], smallest)].set_axis(rows.index)


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """Adds size, write rate, frontier and break-even bandwidth."""
    rows = named(table)
    plain = _uncompressed_twins(rows)
    count = cases_of(table)[rows.index[0]].samples

    def bandwidths(rate: str, plain_rate: str) -> pd.Series:
        columns = rows["disk_bytes"] / count, rows[rate], plain["disk_bytes"] / count, plain[plain_rate]
        found = pd.Series(list(map(break_even, *columns)), rows.index)
        return found.mask((rows["codec"] == "none") | rows[rate].isna()) / 1e6

    return rows.assign(
        size_share=rows["disk_bytes"] / plain["disk_bytes"],
        write_images_per_s=count / rows["convert_s"],
        break_even_mb_per_s=bandwidths("images_per_s", "images_per_s"),
        # It rests on a difference of two rates, so their noise matters a lot.
        break_even_low=bandwidths("images_per_s_low", "images_per_s_high"),
        break_even_high=bandwidths("images_per_s_high", "images_per_s_low"),
        frontier=on_frontier(rows[~rows["lossy"]]).reindex(rows.index, fill_value=False),
    )


def _bandwidth_text(mb_per_s: float) -> str:
    if np.isnan(mb_per_s):
        return ""
    return {0: "never", np.inf: "always"}.get(mb_per_s, f"{float(f'{mb_per_s:.2g}'):,g}")


def _bandwidth_with_range(row: pd.Series) -> str:
    middle, low, high = (_bandwidth_text(row[f"break_even_{end}"]) for end in ("mb_per_s", "low", "high"))
    return f"{middle} ({low} to {high})" if low != high else middle


def readable(table: pd.DataFrame) -> pd.DataFrame:
    rows = summary(table)
    return (
        rows[["reads", "codec", "chunking"]]
        .rename(columns={"chunking": "chunk"})
        .assign(
            **{
                "disk MB": (rows["disk_bytes"] / 1e6).map("{:,.1f}".format),
                "of raw": rows["size_share"].map("{:.0%}".format),
                f"write {unit(rows)}/s": rows["write_images_per_s"].map("{:,.0f}".format),
                **rate_columns(rows, "read"),
                "pixel error /255": rows["pixel_error"].map("{:.2f}".format),
                "pays below MB/s": rows.apply(_bandwidth_with_range, axis=1),
                "lossless frontier": rows["frontier"].map({True: "yes", False: ""}),
            }
        )
    )


def _colours(rows: pd.DataFrame) -> dict[str, str]:
    """Returns a colour for each codec, which it keeps when its bytes are shuffled."""
    lossless = rows["codec"][~rows["lossy"] & (rows["codec"] != "none")]
    families = list(lossless.str.removeprefix(SHUFFLE).unique())
    chosen = {c: PALETTE[families.index(c.removeprefix(SHUFFLE)) % (len(PALETTE) - 1)] for c in lossless}
    return {"none": MUTED, **chosen, **dict.fromkeys(rows["codec"][rows["lossy"]], PALETTE[-1])}


def _legend(rows: pd.DataFrame, colours: dict[str, str], markers: dict[str, str]) -> list[Line2D]:
    lossless = rows[~rows["lossy"]]
    codecs = lossless["codec"].drop_duplicates()
    families = {codec.removeprefix(SHUFFLE): colours[codec] for codec in codecs}
    lines = [Line2D([], [], color=colour, linewidth=6, label=name) for name, colour in families.items()]
    for name in lossless["chunking"].unique():
        lines.append(Line2D([], [], color=MUTED, marker=markers[name], linestyle="", label=f"chunk {name}"))
    if codecs.str.startswith(SHUFFLE).any():
        hollow = "hollow: with\nshuffled bytes"
        lines.append(Line2D([], [], color=MUTED, marker="o", linestyle="", fillstyle="none", label=hollow))
    return [*lines, Line2D([], [], color=MUTED, linewidth=1, label="lossless frontier")]


def _size_finding(rows: pd.DataFrame) -> str:
    lossless = rows[~rows["lossy"]]
    best = lossless.loc[lossless["disk_bytes"].idxmin()]
    which = f"{best['codec']}, chunk {best['chunking']}"
    text = f"The smallest lossless file ({which}) is {best['size_share']:.0%} of raw"
    if rows["lossy"].any():
        jpeg = rows.loc[rows["pixel_error"][rows["lossy"]].idxmin()]
        text += f"; {jpeg['codec']} is {jpeg['size_share']:.0%}, "
        text += f"with a pixel error of {jpeg['pixel_error']:.1f}/255"
    return text


def plot_frontier(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws size against read rate. Up and to the left is better."""
    ax, rows = axes(ax, 5), summary(table)
    colours, chunkings = _colours(rows), list(rows["chunking"].unique())
    markers = {name: MARKERS[number % len(MARKERS)] for number, name in enumerate(chunkings)}
    for (codec, chunking), row in rows.groupby(["codec", "chunking"], sort=False):
        point = 100 * row["size_share"], row["images_per_s"]
        ax.errorbar(
            *point,
            error_bars(row),
            color=colours[codec],
            marker=markers[chunking],
            markersize=8,
            fillstyle="none" if codec.startswith(SHUFFLE) else "full",
            linestyle="",
        )
    for _, row in rows[rows["lossy"]].iterrows():
        text = f"{row['codec']}, error {row['pixel_error']:.1f}/255"
        where = 100 * row["size_share"], row["images_per_s"]
        # Upright, since JPEGs differ in size but often not in speed.
        ax.annotate(text, where, (0, 16), textcoords="offset points", fontsize=8, rotation=90, ha="center")
    edge = rows[rows["frontier"]].sort_values("size_share")
    ax.step(100 * edge["size_share"], edge["images_per_s"], where="post", color=MUTED, linewidth=1, zorder=0)

    legend = _legend(rows, colours, markers)
    plain_legend(
        ax.legend(handles=legend, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
    )
    read = "histogram sampler" if "histogram" in set(table.get("sampling", ())) else "shuffled read"
    ylabel = f"{read}, {unit(rows)}/s\n{source_note(rows)}, {workers_text(rows['workers'].max())}"
    ax.set(xlabel="size on disk (% of uncompressed)", ylabel=ylabel)
    log_scale(ax, "y")
    ax.grid(alpha=0.3)
    title(ax, _size_finding(rows))
    return ax


def _best_per_codec(rows: pd.DataFrame) -> pd.DataFrame:
    compressed = rows[rows["codec"] != "none"]
    # By the low end of the range first, so that a lucky repeat does not pick the chunk size or the winner.
    by_certainty = compressed.sort_values(
        ["break_even_low", "break_even_mb_per_s", "disk_bytes"], ascending=[False, False, True]
    )
    best = by_certainty.drop_duplicates("codec")
    return best.assign(sure_mb_per_s=best["break_even_low"].fillna(best["break_even_mb_per_s"]))


def _bandwidth_finding(best: pd.DataFrame) -> str:
    paying = best[~best["lossy"] & (best["break_even_mb_per_s"] > 0)]
    if paying.empty:
        return "No lossless codec made this data smaller"
    top = paying.iloc[0]
    if top["break_even_mb_per_s"] == np.inf and not np.isfinite(top["break_even_low"]):
        return (
            f"{top['codec']} (chunk {top['chunking']}) was smaller than raw and no slower, even from memory"
        )
    limit = _bandwidth_text(top["sure_mb_per_s"])
    return f"The best lossless codec is {top['codec']}. It pays on storage below {limit} MB/s"


def plot_break_even(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws the bandwidths at which each codec, at its best chunk size, surely beats no compression."""
    rows = summary(table)
    best, colours = _best_per_codec(rows), _colours(rows)
    ax = axes(ax, 1.5 + 0.45 * len(best))
    limits = best["sure_mb_per_s"]
    end = 1.25 * max([*limits[np.isfinite(limits)], 1.0])
    bars = ax.barh(range(len(best)), limits.clip(upper=end), 0.66, color=[colours[c] for c in best["codec"]])
    notes = [f"{_bandwidth_with_range(row)}" for _, row in best.iterrows()]
    ax.bar_label(bars, notes, padding=4)
    names = [
        row["codec"] + ("" if row["lossy"] else f", chunk {row['chunking']}") for _, row in best.iterrows()
    ]
    ax.set_yticks(range(len(best)), names, parse_math=False)
    xlabel = f"storage bandwidth below which it pays (MB/s, projected from {source_note(rows)})"
    ax.set(xlabel=xlabel, xlim=(0, 1.35 * end), ylim=(len(best) - 0.4, -0.6))
    if not (np.isfinite(limits) & (limits > 0)).any():  # so no bar ends at a bandwidth
        ax.set_xticks([])
    ax.grid(axis="x", alpha=0.3)
    title(ax, _bandwidth_finding(best))
    return ax


def conclusion(table: pd.DataFrame, drawn: pd.DataFrame | None = None) -> list[str]:
    """Returns the findings of the notebook's runs. `drawn` is the one under the histogram sampler."""
    if drawn is not None:
        return [*conclusion(table), "Under the histogram sampler:", *conclusion(drawn)[1:]]
    rows = summary(table)
    edge = rows[rows["frontier"]].sort_values("size_share")
    steps = [
        f"{r['codec']} at chunk {r['chunking']} ({r['size_share']:.0%}, "
        f"{r['images_per_s']:,.0f} {unit(rows)}/s)"
        for _, r in edge.iterrows()
    ]
    best = _best_per_codec(rows)
    lossy = [
        f"{r['codec']} pays below (MB/s): {_bandwidth_with_range(r)}."
        for _, r in best[best["lossy"]].iterrows()
    ]
    return [
        f"{_size_finding(rows)}.",
        f"The lossless frontier, smallest first: {'; '.join(steps)}.",
        f"{_bandwidth_finding(best)}.",
        *lossy,
    ]
