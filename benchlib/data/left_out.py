"""Samples that a source has, and a loader does not give: those that are bad, and those of another split."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.samples import GivenRows, Samples

Some = TypeVar("Some", bound=Samples)


def keeping(samples: Some, kept: np.ndarray) -> Some:
    """Returns the samples whose boolean is true. Each remembers its row among those that the user gave."""
    rest = samples.only(kept)
    if len(rest) < len(samples):
        given = samples.given or GivenRows(samples, np.arange(len(samples)))
        rest.given = GivenRows(given.whole, given.rows[kept])
    return rest


def without_rows(
    samples: Some,
    bad: np.ndarray,
    problem: Callable[[int], str],
    on_error: str,
    wanted: np.ndarray | None = None,
) -> Some:
    """Leaves out the bad samples, or raises for them.

    `bad` and `wanted` have a boolean for each sample. `problem` says what is wrong with one.
    """
    rows, kept = np.flatnonzero(bad).tolist(), ~bad if wanted is None else wanted & ~bad
    if rows and (on_error == "raise" or not kept.any()):
        more = f", and {len(rows) - 1:,} more rows are bad" * (len(rows) > 1)
        remedy = ", or leave out such rows with on_error='skip'" * bool(kept.any())
        raise BenchlibError(f"Cannot load {samples.path}: {problem(rows[0])}{more}. Mend that{remedy}.")
    if kept.all():
        return samples
    rest = keeping(samples, kept)
    rest.skipped = (*samples.skipped, *map(problem, rows))
    if rows:
        more = f"; and {len(rows) - 5:,} more (a loader lists all in .skipped)" * (len(rows) > 5)
        warnings.warn(
            f"Leaving out bad rows: {'; '.join(rest.skipped[-len(rows) :][:5])}{more}", stacklevel=2
        )
    return rest
