"""Which of the source's samples an epoch has: `subset`, `sampling`, `sampler` and `shard`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchlib.errors import BenchlibError, check_bool, check_choice, check_int, counted
from benchlib.order.balanced import balanced
from benchlib.order.histogram import Balance, Histogram, magnitudes
from benchlib.sources.samples import Samples, digest

BALANCING = ("bins", "weighting", "strength", "smoothing", "max_repeats", "draws")

Draw = Callable[[int], np.ndarray]  # from an epoch to the samples of all ranks


def _as_array(subset: Any) -> np.ndarray:
    given = np.asarray(sorted(subset) if isinstance(subset, set | frozenset) else subset)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise BenchlibError("subset is not valid. Give a list of indices, or a boolean for each sample.")
    return given.copy()


def _check_within(name: str, indices: np.ndarray, count: int) -> None:
    if not len(indices):
        raise BenchlibError(f"{name} has no samples.")
    if len(outside := indices[(indices < 0) | (indices >= count)]):
        raise BenchlibError(f"{name} has the index {outside[0]}, but the source's run from 0 to {count - 1}.")


@dataclass(frozen=True)
class Selection:
    subset: Any = field(default=None, compare=False)
    sampling: str = "shuffle"
    sampler: Any = None
    shard: bool = True
    balancing: Mapping[str, Any] = field(default_factory=dict)
    subset_key: str | None = None

    def __post_init__(self) -> None:
        check_choice("sampling", self.sampling, ("shuffle", "balanced", "histogram"))
        check_bool("shard", self.shard)
        if self.subset is not None:
            object.__setattr__(self, "subset", subset := _as_array(self.subset))
            chosen = np.flatnonzero(subset) if subset.dtype == bool else np.sort(subset).astype(np.int64)
            object.__setattr__(self, "subset_key", digest(chosen))
        if self.balancing and self.sampling != "histogram":
            raise BenchlibError(
                f"{', '.join(self.balancing)} would have no effect. Add sampling='histogram'."
            )
        if self.sampler is not None and (self.subset is not None or self.sampling != "shuffle"):
            raise BenchlibError("A sampler decides the samples by itself. Leave out subset and sampling.")
        if self.sampler is not None and not (
            hasattr(self.sampler, "__iter__") and hasattr(self.sampler, "__len__")
        ):
            raise BenchlibError("sampler is not valid. Give one that yields indices, and has a length.")

    @property
    def repeats(self) -> bool:
        """Whether a sample may come several times in an epoch."""
        return self.sampling != "shuffle" or self.sampler is not None

    @property
    def is_everything(self) -> bool:
        return self.subset is None and not self.repeats

    def to_json(self) -> dict[str, Any]:
        """What it changes about an epoch."""
        sampler = None if self.sampler is None else f"{type(self.sampler).__name__} of {len(self.sampler)}"
        sampling = self.sampling if self.sampling != "shuffle" else None
        found = {"subset": self.subset_key, "sampling": sampling, "sampler": sampler, **self.balancing}
        return {name: value for name, value in found.items() if value is not None}

    def chosen(self, source: Samples) -> np.ndarray | None:
        """In rising order. None for all."""
        if self.subset is None:
            return None if source.used is None else np.flatnonzero(source.used)
        if source.given is None:
            indices = self._of_subset(len(source))
        else:
            indices = np.flatnonzero(np.isin(source.given.rows, self._of_subset(len(source.given.whole))))
        if source.used is not None:
            indices = indices[source.used[indices]]
        if not len(indices):
            raise BenchlibError("subset has no samples of this split.")
        return indices

    def _of_subset(self, count: int) -> np.ndarray:
        if self.subset.dtype == bool and len(self.subset) != count:
            raise BenchlibError(
                f"subset has {len(self.subset):,} booleans, but the source has {count:,} samples."
            )
        indices = np.flatnonzero(self.subset) if self.subset.dtype == bool else np.sort(self.subset)
        _check_within("subset", indices, count)
        if len(twice := indices[1:][indices[1:] == indices[:-1]]):
            raise BenchlibError(f"subset has the index {twice[0]} twice. To repeat samples, give a sampler.")
        return indices.astype(np.int64)

    def _from_sampler(self, count: int, epoch: int) -> np.ndarray:
        getattr(self.sampler, "set_epoch", lambda epoch: None)(epoch)
        indices = np.fromiter(self.sampler, np.int64)
        _check_within("The sampler", indices, count)
        if len(indices) != len(self.sampler):
            raise BenchlibError(
                f"The sampler gave {len(indices):,} indices, but its length is {len(self.sampler):,}."
            )
        return indices

    def draws(self, source: Samples, seed: int) -> tuple[int, Draw]:
        """Where it `repeats`: the length of an epoch, and what draws one."""
        chosen = np.arange(len(source)) if (some := self.chosen(source)) is None else some
        if self.sampler is not None and source.skipped and (source.given or source.used is not None):
            raise BenchlibError(
                f"{counted(len(source.skipped), 'bad sample')} would be left out, which would shift the "
                "sampler's indices. Take them out of the source, or give sampling='balanced' or a subset."
            )
        if self.sampler is not None:
            return len(self.sampler), lambda epoch: chosen[self._from_sampler(len(chosen), epoch)]
        targets = source.targets.take(chosen)
        if not source.has_targets:
            raise BenchlibError(
                f"sampling={self.sampling!r} needs the labels. Give the Dataset a list `targets`."
            )
        if targets.kind == "multilabel":
            raise BenchlibError(f"sampling={self.sampling!r} is not for several labels. Give a sampler.")
        floats = targets.kind == "float"
        if floats != (self.sampling == "histogram"):
            kind, other = ("floats", "histogram") if floats else ("classes", "balanced")
            raise BenchlibError(f"sampling={self.sampling!r} is not for {kind}. Use sampling={other!r}.")
        if not floats:
            kinds = targets.kinds
            return len(chosen), lambda epoch: chosen[balanced(kinds, np.random.default_rng([seed, epoch]))]
        balancing = dict(self.balancing)
        length = check_int("draws", balancing.pop("draws", len(chosen)), 1)
        if bad := np.count_nonzero(~np.isfinite(values := magnitudes(targets.values))):
            raise BenchlibError(f"{bad:,} targets are NaN or infinite. Leave them out with subset.")
        histogram = Histogram(values, Balance(**balancing), length)
        return length, lambda epoch: chosen[histogram.draw(np.random.default_rng([seed, epoch]))]
