"""Tables, plots and conclusions for sampling.ipynb."""

from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchlib.results.style import MUTED, PALETTE, axes, figure_title, title

# By chance alone, two ranges lie apart 1 time in 3 with two seeds, 1 in 10 with three, and 1 in 35 with four.
_LEAST_SEEDS = 4


@dataclass(frozen=True)
class Drawn:
    """One epoch of one method."""

    method: str
    edges: np.ndarray
    per_bin: np.ndarray  # draws
    per_row: np.ndarray  # times that each row took part
    draws_per_s: float


def summary(epochs: list[Drawn]) -> pd.DataFrame:
    """Returns a row for each method.

    Distance from flat is the share of draws that would have to change bins, among the bins ever drawn.
    """
    occupied = sum(epoch.per_bin for epoch in epochs) > np.zeros(1)
    rows = [
        {
            "method": epoch.method,
            "distance from flat": np.abs(
                epoch.per_bin[occupied] / epoch.per_bin.sum() - 1 / occupied.sum()
            ).sum()
            / 2,
            "distinct rows": np.count_nonzero(epoch.per_row),
            "effective sample size": epoch.per_row.sum() ** 2 / (epoch.per_row**2).sum(),
            "most repeats": epoch.per_row.max(),
            "draws/s": epoch.draws_per_s,
        }
        for epoch in epochs
    ]
    return pd.DataFrame(rows)


def readable(epochs: list[Drawn]) -> pd.DataFrame:
    table = summary(epochs)
    patterns = {name: "{:.3f}" if name == "distance from flat" else "{:,.0f}" for name in table.columns[1:]}
    return table.assign(**{name: table[name].map(pattern.format) for name, pattern in patterns.items()})


def plot_drawn(natural: Drawn, drawn: Drawn, ax: Axes | None = None) -> Axes:
    ax = axes(ax, 3)
    ax.stairs(
        100 * natural.per_bin / natural.per_bin.sum(),
        natural.edges,
        fill=True,
        color="#CCCCCC",
        label="natural",
    )
    ax.stairs(
        100 * drawn.per_bin / drawn.per_bin.sum(), drawn.edges, color=PALETTE[0], linewidth=1.5, label="drawn"
    )
    ax.set_title(drawn.method, fontsize=10)
    return ax


def _flattest(epochs: list[Drawn]) -> str:
    table = summary(epochs)
    natural, best = table.iloc[0], table.loc[table["distance from flat"][1:].idxmin()]
    return (
        f"'{best['method']}' takes the distance from flat from {natural['distance from flat']:.2f} to "
        f"{best['distance from flat']:.2f}, and the effective sample size from "
        f"{natural['effective sample size']:,.0f} to {best['effective sample size']:,.0f}"
    )


def plot_methods(epochs: list[Drawn], xlabel: str) -> Axes:
    """Draws `plot_drawn` for each method against the first, the natural one. Returns the first panel."""
    natural, *methods = epochs
    figure, grid = plt.subplots(
        -(-len(methods) // 3), 3, figsize=(11, 5.4), sharey=True, squeeze=False, layout="constrained"
    )
    for ax, method in zip(grid.flat, methods, strict=False):
        plot_drawn(natural, method, ax)
    for ax in grid.flat[len(methods) :]:
        ax.set_visible(False)
    first: Axes = grid[0, 0]
    first.legend(frameon=False)
    figure.supxlabel(xlabel, fontsize=10)
    figure.supylabel("share of draws per bin (%)", fontsize=10)
    figure_title(figure, _flattest(epochs))
    return first


def readable_errors(errors: pd.DataFrame) -> pd.DataFrame:
    grouped = errors.groupby("method", sort=False)
    cells = {
        f"{kind} targets ({errors.attrs[kind]:,} rows)": grouped[kind].agg(
            lambda e: f"{e.mean():.3g} ({e.min():.3g} to {e.max():.3g})"
        )
        for kind in ("common", "rare")
    }
    return pd.DataFrame(cells).reset_index()


def _change(errors: pd.DataFrame, method: str, kind: str) -> str:
    """Calls a change only where the seeds' ranges do not overlap."""
    before, after = (errors[kind][errors["method"] == name] for name in ("natural", method))
    if before.isna().all():
        return f"cannot be judged on {kind} targets, since the test rows have none"
    if not (after.max() < before.min() or after.min() > before.max()):
        return f"makes no clear difference on {kind} targets"
    change = after.mean() / before.mean() - 1
    return f"{'raises' if change > 0 else 'lowers'} the error on {kind} targets by {abs(change):.0%}"


def _effects(errors: pd.DataFrame) -> list[str]:
    methods = errors["method"].unique()[1:]
    if errors["seed"].nunique() < _LEAST_SEEDS:
        return [
            f"under {_LEAST_SEEDS} models for each method are too few to tell a difference. Raise `seeds`"
        ]
    return [
        f"'{method}' {_change(errors, method, 'rare')}, and {_change(errors, method, 'common')}"
        for method in methods
    ]


def plot_errors(errors: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws the errors, with a point for each seed. Down and to the left is better."""
    ax = axes(ax, 4.4)
    for (method, runs), colour, marker in zip(
        errors.groupby("method", sort=False), (MUTED, *PALETTE), "osD^", strict=False
    ):
        ax.scatter(runs["common"], runs["rare"], s=45, c=colour, marker=marker, alpha=0.8, label=method)
    unit = "(mean absolute, in the target's units)"
    ax.set(xlabel=f"test error on common targets {unit}", ylabel=f"test error on rare targets\n{unit}")
    ax.grid(alpha=0.3)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
    finding = _effects(errors)[0]
    title(ax, finding[0].upper() + finding[1:])
    return ax


def conclusion(rows: list[Drawn], pairs: list[Drawn], errors: pd.DataFrame) -> list[str]:
    return [
        f"Rows: {_flattest(rows)}.",
        f"Pairs: {_flattest(pairs)}.",
        *(f"Training: {text}." for text in _effects(errors)),
    ]
