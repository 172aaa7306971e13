"""What samplers draw in one epoch, and two ways to get that wrong."""

import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pandas as pd

from benchlib.base.errors import counted
from benchlib.notebook.sampling.report import Drawn
from benchlib.order.histogram import bin_of, magnitudes
from benchlib.regression.sampler import RegressionSampler


@contextmanager
def expecting_repeats() -> Iterator[None]:
    """Hides the warning that rows repeat, since the notebook shows how often they do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Row .* has so rare a target")
        yield


def describe(targets: np.ndarray, bins: int) -> str:
    values = magnitudes(targets)
    counts = np.bincount(bin_of(values, bins))
    return (
        f"{counted(len(values), 'row')}, with targets from {values.min():.3g} to {values.max():.3g}. "
        f"{np.count_nonzero(counts)} of {bins} bins are occupied, by {counts[counts > 0].min():,} "
        f"to {counts.max():,} rows."
    )


def _epoch_and_rate(sampler: RegressionSampler) -> tuple[np.ndarray, float]:
    seconds = []
    for epoch in (2, 1, 0):
        start = time.perf_counter()
        indices = sampler.indices(epoch)
        seconds.append(time.perf_counter() - start)
    return indices, len(indices) / float(np.median(seconds))


def of_rows(samplers: Mapping[str, RegressionSampler], targets: np.ndarray, bins: int) -> list[Drawn]:
    values = magnitudes(targets)
    edges, binned = np.linspace(values.min(), values.max(), bins + 1), bin_of(values, bins)
    return [
        Drawn(name, edges, np.bincount(binned[indices], minlength=bins), np.bincount(indices), rate)
        for name, (indices, rate) in zip(samplers, map(_epoch_and_rate, samplers.values()), strict=True)
    ]


def of_pairs(samplers: Mapping[str, RegressionSampler], targets: np.ndarray, bins: int) -> list[Drawn]:
    drawn = {name: _epoch_and_rate(sampler) for name, sampler in samplers.items()}
    gaps = {name: magnitudes(targets[p[:, 0]] - targets[p[:, 1]]) for name, (p, _) in drawn.items()}
    scalar = targets[0].size == 1
    reach = np.ptp(magnitudes(targets)) if scalar else max(gap.max() for gap in gaps.values())
    span = (-reach if scalar else 0.0, reach)
    edges = np.linspace(*span, bins + 1)
    return [
        Drawn(
            name,
            edges,
            np.bincount(bin_of(gaps[name], bins, span), minlength=bins),
            np.bincount(p.ravel()),
            rate,
        )
        for name, (p, rate) in drawn.items()
    ]


@expecting_repeats()
def first_row_mistake(targets: np.ndarray, bins: int) -> str:
    first_rows = np.unique(bin_of(magnitudes(targets), bins), return_index=True)[1]
    wrong = np.random.default_rng(0).choice(first_rows, len(targets))
    right = RegressionSampler(targets, sampling="histogram", bins=bins, seed=0).indices(0)
    return (
        f"In {len(targets):,} draws, taking each bin's first row gives {len(np.unique(wrong)):,} distinct "
        "rows. "
        f"Taking any of its rows gives {len(np.unique(right)):,}."
    )


@expecting_repeats()
def density_mistake(targets: np.ndarray, bins: int) -> pd.DataFrame:
    rows = []
    for scale in (1, 1e-2, 1e-5):
        wrong = 1 - np.histogram(magnitudes(targets) * scale, bins, density=True)[0] / bins
        right = RegressionSampler(targets * scale, bins=bins, weighting="complement").weights
        rows.append((f"{scale:g}", *(f"{v.min():.5g} to {v.max():.5g}" for v in (wrong, right))))
    return pd.DataFrame(
        rows, columns=["target scaled by", "1 - density / bins", "row weights from 1 - share"]
    )
