"""Which of the source's samples an epoch has: `subset`, `sampling`, `sampler` and `shard`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, check_choice, check_int
from benchlib.data.samples import Samples
from benchlib.order.balanced import balanced
from benchlib.order.histogram import Balance, Histogram, magnitudes

BALANCING = ("bins", "weighting", "strength", "smoothing", "max_repeats", "draws")

Draw = Callable[[int, int], np.ndarray]  # from a seed and an epoch to the samples of all ranks


def _as_array(subset: Any) -> np.ndarray:
    given = np.asarray(sorted(subset) if isinstance(subset, set | frozenset) else subset)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise BenchlibError("subset is not valid. Give a list of indices, or a boolean for each sample.")
    return given.copy()


def check_within(name: str, indices: np.ndarray, count: int) -> None:
    if not len(indices):
        raise BenchlibError(f"{name} has no samples.")
    if len(outside := indices[(indices < 0) | (indices >= count)]):
        raise BenchlibError(f"{name} has the index {outside[0]}, but the source's run from 0 to {count - 1}.")


@dataclass(frozen=True)
class Selection:
    subset: Any = field(default=None, compare=False)
    sampling: str = "shuffle"
    sampler: Any = None
    batch_sampler: Any = None
    shard: bool | tuple[int, int] = True
    balancing: Mapping[str, Any] = field(default_factory=dict)
    subset_key: str | None = None

    def __post_init__(self) -> None:
        check_choice("sampling", self.sampling, ("shuffle", "balanced", "histogram"))
        if isinstance(self.shard, tuple | list) and len(self.shard) == 2:
            count = check_int("shard[1]", self.shard[1], 1)
            object.__setattr__(self, "shard", (check_int("shard[0]", self.shard[0], 0, count - 1), count))
        elif not isinstance(self.shard, bool):
            raise BenchlibError(f"shard={self.shard!r} is not valid. Give (rank, count), or False.")
        if self.sampler is not None and self.batch_sampler is not None:
            raise BenchlibError("A batch_sampler decides the samples by itself. Leave out sampler.")
        if self.subset is not None:
            object.__setattr__(self, "subset", subset := _as_array(self.subset))
            chosen = np.flatnonzero(subset) if subset.dtype == bool else np.sort(subset).astype(np.int64)
            object.__setattr__(self, "subset_key", digest(chosen))
        if self.balancing and self.sampling != "histogram":
            raise BenchlibError(
                f"{', '.join(self.balancing)} would have no effect. Add sampling='histogram'."
            )
        if self.own_sampler is not None and (self.subset is not None or self.sampling != "shuffle"):
            raise BenchlibError("A sampler decides the samples by itself. Leave out subset and sampling.")
        if self.own_sampler is not None and not (
            hasattr(self.own_sampler, "__iter__") and hasattr(self.own_sampler, "__len__")
        ):
            raise BenchlibError("sampler is not valid. Give one that yields indices, and has a length.")

    @property
    def own_sampler(self) -> Any:
        return self.batch_sampler if self.sampler is None else self.sampler

    @property
    def repeats(self) -> bool:
        """Whether a sample may come several times in an epoch."""
        return self.sampling != "shuffle" or self.own_sampler is not None

    @property
    def is_everything(self) -> bool:
        return self.subset is None and not self.repeats

    def to_json(self) -> dict[str, Any]:
        """Returns what the selection changes about an epoch."""
        own = self.own_sampler
        sampler = None if own is None else f"{type(own).__name__} of {len(own)}"
        sampling = self.sampling if self.sampling != "shuffle" else None
        found = {"subset": self.subset_key, "sampling": sampling, "sampler": sampler, **self.balancing}
        return {name: value for name, value in found.items() if value is not None}

    def chosen(self, source: Samples) -> np.ndarray | None:
        """Returns the indices of the chosen samples in rising order, or None for all."""
        if self.subset is None:
            return None if source.used is None else np.flatnonzero(source.used)
        if source.given is None:
            indices = self.rows_of_subset(len(source))
        else:
            indices = np.flatnonzero(np.isin(source.given.rows, self.rows_of_subset(len(source.given.whole))))
        if source.used is not None:
            indices = indices[source.used[indices]]
        if not len(indices):
            raise BenchlibError("subset has no samples of this split.")
        return indices

    def rows_of_subset(self, count: int) -> np.ndarray:
        """Returns the subset as rising indices, for a source of that many rows."""
        if self.subset.dtype == bool and len(self.subset) != count:
            raise BenchlibError(
                f"subset has {len(self.subset):,} booleans, but the source has {count:,} samples."
            )
        indices = np.flatnonzero(self.subset) if self.subset.dtype == bool else np.sort(self.subset)
        check_within("subset", indices, count)
        if len(twice := indices[1:][indices[1:] == indices[:-1]]):
            raise BenchlibError(f"subset has the index {twice[0]} twice. To repeat samples, give a sampler.")
        return indices.astype(np.int64)

    def draws(self, source: Samples) -> tuple[int, Draw]:
        """Returns the length of an epoch of `sampling`, and what draws one."""
        chosen = np.arange(len(source)) if (some := self.chosen(source)) is None else some
        targets = source.targets.take(chosen)
        if not source.has_targets:
            raise BenchlibError(
                f"sampling={self.sampling!r} needs the labels. Give the Dataset a list `targets`."
            )
        if targets.kind not in ("class", "float"):
            what = "several labels" if targets.kind == "multilabel" else "annotations"
            raise BenchlibError(f"sampling={self.sampling!r} is not for {what}. Give a sampler.")
        floats = targets.kind == "float"
        if floats != (self.sampling == "histogram"):
            kind, other = ("floats", "histogram") if floats else ("classes", "balanced")
            raise BenchlibError(f"sampling={self.sampling!r} is not for {kind}. Use sampling={other!r}.")
        if not floats:
            kinds = targets.kinds
            return len(chosen), lambda seed, epoch: chosen[
                balanced(kinds, np.random.default_rng([seed, epoch]))
            ]
        balancing = dict(self.balancing)
        length = check_int("draws", balancing.pop("draws", len(chosen)), 1)
        if bad := np.count_nonzero(~np.isfinite(values := magnitudes(targets.values))):
            raise BenchlibError(f"{bad:,} targets are NaN or infinite. Leave them out with subset.")
        histogram = Histogram(values, Balance(**balancing), length)
        return length, lambda seed, epoch: chosen[histogram.draw(np.random.default_rng([seed, epoch]))]
