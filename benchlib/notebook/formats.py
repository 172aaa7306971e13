"""Tables, plots and conclusions for storage.ipynb."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchlib.base.errors import BenchlibError
from benchlib.order.quality import POOR_MIX
from benchlib.results.rows import cases_of
from benchlib.results.style import PALETTE, axes, figure_title
from benchlib.results.summary import not_timed

_RATES = ("warm", "cold", "remote")
_ENDS = ("", "_low", "_high")
_AS_FAST = 0.9  # of the best rate, which is about what a short run can tell apart
_SURELY_SLOWER = 0.75  # of it. One lucky repeat does not make such a format a leader


def side_by_side(local: pd.DataFrame, remote: Mapping[str, pd.DataFrame], emulated: bool) -> pd.DataFrame:
    """Returns a row for each format. `local` is one run, warm and cold, and `remote` has one for each."""
    for table in (local, *remote.values()):
        if (table["status"] == "failed").any():
            raise BenchlibError("\n".join(not_timed(table[table["status"] == "failed"])))
    rows: dict[str, dict[str, object]] = {}
    for case, row in zip(cases_of(local), local.iloc, strict=True):
        if row["status"] == "ok":
            found = rows.setdefault(str(case.format), {})
            found |= {f"{case.cache}{end}": row[f"images_per_s{end}"] for end in _ENDS}
            found |= {name: row[name] for name in ("disk_bytes", "convert_s", "shuffle_quality", "repeats")}
    for name, table in remote.items():
        row = table.iloc[0]
        rows[name] |= {f"remote{end}": row[f"images_per_s{end}"] for end in _ENDS}
        rows[name] |= {"requests": row["requests_per_image"], "remote_quality": row["shuffle_quality"]}
    table = pd.DataFrame.from_dict(rows, orient="index")
    table = table.reindex(columns=table.columns.union([rate + end for rate in _RATES for end in _ENDS]))
    table.attrs = {"emulated": emulated, "path": local.attrs["path"]}
    return table


def _titles(table: pd.DataFrame) -> dict[str, str]:
    remote = "a remote server (emulated)" if table.attrs["emulated"] else "your bucket"
    return {"warm": "memory", "cold": "local disk", "remote": remote}


def readable(table: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "MB": (table["disk_bytes"] / 1e6, "{:,.0f}"),
        "s to write": (table["convert_s"].replace(0, np.nan), "{:,.1f}"),
        **{f"{rate} images/s": (table[rate], "{:,.0f}") for rate in _RATES},
        "requests /image": (table["requests"], "{:.2f}"),
        "shuffle quality": (table["shuffle_quality"], "{:.2f}"),
        "remote shuffle quality": (table["remote_quality"], "{:.2f}"),
    }
    texts = {
        name: ["" if pd.isna(v) else form.format(v) for v in values]
        for name, (values, form) in columns.items()
    }
    return pd.DataFrame({"format": table.index, **texts})


def _leaders(table: pd.DataFrame, rate: str) -> pd.Index:
    """Returns the fastest format, and those that cannot be told from it."""
    best = table.loc[table[rate].idxmax()]
    share, overlaps = table[rate] / best[rate], table[f"{rate}_high"] >= best[f"{rate}_low"]
    close = (share >= _AS_FAST) | (overlaps & (share >= _SURELY_SLOWER))
    return table[close].sort_values(rate, ascending=False).index


def _finding(table: pd.DataFrame, rate: str) -> str:
    where, rates = _titles(table)[rate], table[rate].dropna()
    if rates.empty:
        return f"Reading from {where} could not be timed"
    leaders = _leaders(table, rate)
    if len(leaders) == len(rates):
        span = f"{rates.min():,.0f} to {rates.max():,.0f} images/s"
        return f"From {where}, no format is clearly faster: they give {span}"
    lead = f"{', '.join(leaders)} lead{'s' * (len(leaders) == 1)}"
    gain = f"{rates.max() / rates.min():.1f}x as fast as {rates.idxmin()}"
    return f"From {where}, {lead} with up to {rates.max():,.0f} images/s, {gain}"


def plot_rates(table: pd.DataFrame) -> Axes:
    """Draws a panel for each place that the data is read from. Returns the first."""
    size = 10, 1.5 + 0.42 * len(table)
    figure, panels = plt.subplots(
        1, len(_RATES), figsize=size, sharex=True, sharey=True, layout="constrained"
    )
    for ax, rate, colour in zip(panels, _RATES, PALETTE, strict=False):
        rates = table[rate].fillna(0)
        errors = np.nan_to_num([rates - table[f"{rate}_low"], table[f"{rate}_high"] - rates])
        bars = axes(ax, 0).barh(table.index, rates, 0.66, xerr=errors, color=colour, capsize=3)
        ax.bar_label(
            bars, [f"{value:,.0f}" if value else "not timed" for value in rates], padding=4, fontsize=9
        )
        ax.set(xlabel="images/s", title=f"from {_titles(table)[rate]}")
        ax.margins(x=0.3)
    first: Axes = panels[0]
    first.invert_yaxis()
    figure_title(figure, _finding(table, "remote"))
    return first


def pick(table: pd.DataFrame, rate: str) -> str:
    """Returns the format that is quickest to write, among the fastest. Files need no writing."""
    return str(table["convert_s"][_leaders(table, rate)].idxmin())


def conclusion(table: pd.DataFrame) -> list[str]:
    sizes = table["disk_bytes"] / 1e6
    sentences = [f"{_finding(table, rate)}." for rate in _RATES]
    sentences.append(f"The same images take {sizes.min():,.0f} to {sizes.max():,.0f} MB.")
    if len(poor := table.index[table[["shuffle_quality", "remote_quality"]].min(axis=1) < POOR_MIX]):
        sentences.append(
            f"With this buffer, {', '.join(poor)} can mix classes badly. Convert with shuffle=True."
        )
    if table["repeats"].max() < 2:
        return [*sentences, "One repeat is too few to tell which to choose. Raise `repeats`."]
    on_disk = pick(table, "cold" if table["cold"].notna().any() else "warm")
    return [
        *sentences,
        f"On local disk, store this dataset as {on_disk}. In a bucket, store it as {pick(table, 'remote')}.",
    ]
