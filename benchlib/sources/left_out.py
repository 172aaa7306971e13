"""Samples that a source has, and a loader does not give: those that are bad, and those of another split."""

import hashlib
import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from benchlib.errors import BenchlibError
from benchlib.sources.samples import Samples

Some = TypeVar("Some", bound=Samples)


def without_rows(
    samples: Some,
    bad: np.ndarray,
    problem: Callable[[int], str],
    on_error: str,
    wanted: np.ndarray | None = None,
) -> Some:
    """`bad` and `wanted` have a boolean for each sample. `problem` says what is wrong with one."""
    rows, kept = np.flatnonzero(bad).tolist(), ~bad if wanted is None else wanted & ~bad
    if rows and (on_error == "raise" or not kept.any()):
        more = f", and {len(rows) - 1:,} more rows are bad" * (len(rows) > 1)
        remedy = ", or leave out such rows with on_error='skip'" * bool(kept.any())
        raise BenchlibError(f"Cannot load {samples.path}: {problem(rows[0])}{more}. Mend that{remedy}.")
    if kept.all():
        return samples
    rest = samples.only(kept)
    rest.skipped = (*samples.skipped, *map(problem, rows))
    if rows:
        more = f"; and {len(rows) - 5:,} more (a loader lists all in .skipped)" * (len(rows) > 5)
        warnings.warn(
            f"Leaving out bad rows: {'; '.join(rest.skipped[-len(rows) :][:5])}{more}", stacklevel=2
        )
    return rest


def without_empty_targets(samples: Some, empty: np.ndarray, on_error: str) -> Some:
    return without_rows(samples, empty, lambda row: f"{samples.name(row)} has no target", on_error)


def carved(samples: Samples, split: str, val_fraction: float) -> Samples:
    """As `split_hdf5` does with a threshold, by the SHA-256 of each sample's name or group."""
    names = map(samples.lasting_name, range(len(samples))) if samples.groups is None else samples.groups
    digests = b"".join(
        hashlib.sha256(str(name).encode(errors="surrogateescape")).digest()[:8] for name in names
    )
    if samples.groups is not None and (nameless := np.flatnonzero(samples.groups == "")).size:
        raise BenchlibError(f"{samples.name(nameless[0])} has no group. Give each sample one.")
    in_val = np.frombuffer(digests, ">u8") < np.uint64(int(val_fraction * 2**64))
    in_use = in_val if samples.used is None else in_val[samples.used]
    if in_use.all() or not in_use.any():
        raise BenchlibError(
            f"val_fraction={val_fraction} would leave {'train' if in_use.all() else 'val'} empty for "
            f"{samples.path}. Change it, or the group."
        )
    return samples.only(in_val != (split == "train"))
