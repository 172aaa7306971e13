"""`benchlib.RegressionSampler`."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import DistributedSampler

from benchlib.base.errors import BenchlibError, check_choice, check_int
from benchlib.loading.ranks import accelerators_state, rank_and_world_size
from benchlib.loading.seeds import Seeds
from benchlib.order.chunked import chunk_sequence, in_windows
from benchlib.order.epoch import shard, shard_size
from benchlib.order.histogram import Balance, Histogram, magnitudes
from benchlib.regression.pairs import BalancedPairs, uniform_pairs

_BLOCK = 1 << 16  # indices turned into Python ints at a time

_MOST_OF_ONE_ROW = 0.05  # of an epoch's draws


def _warn_of_outliers(histogram: Histogram, remedy: str) -> None:
    shares = histogram.probabilities / np.maximum(histogram.counts, 1)
    if shares.max() > max(_MOST_OF_ONE_ROW, 10 / histogram.counts.sum()):
        warnings.warn(
            f"Row {histogram.weights().argmax()} has so rare a target that it takes about "
            f"{shares.max():.0%} of each epoch. {remedy}",
            stacklevel=4,
        )


class RegressionSampler(DistributedSampler):
    """Yields row numbers, or `(i, j)` with `pairs`, for a DataLoader over a `RegressionDataset`.

    Each pass is the next epoch, and `set_epoch` replays one. Each rank gets its own share.

    Args:
        targets: Shaped (N,) or (N, k).
        sampling: shuffle, sequential, or histogram to draw rare targets more often.
        split: val and test are neither shuffled nor balanced.
        bins: How many equal bins the target is cut into. By default 64, or 256 for pairs.
        weighting: inverse, complement, lds or denseweight. docs/regression.md defines them.
        strength: 0 leaves the natural distribution, and 1 applies the full weighting.
        smoothing: The Gaussian's sigma in bins, for lds and denseweight.
        max_repeats: No row comes more often than this in an epoch.
        draws: Rows in an epoch. By default as many as there are.
        pairs: Makes an epoch that many pairs of rows, with the difference of their targets.
        seed: Decides the order, together with the epoch. By default torch's generator draws it.
    """

    def __init__(
        self,
        targets: ArrayLike,
        *,
        sampling: str = "shuffle",
        split: str = "train",
        bins: int | None = None,
        weighting: str = "inverse",
        strength: float = 1.0,
        smoothing: float | None = None,
        max_repeats: int | None = None,
        draws: int | None = None,
        pairs: int | None = None,
        seed: int | None = None,
    ) -> None:
        check_choice("sampling", sampling, ("shuffle", "sequential", "histogram"))
        check_choice("split", split, ("train", "val", "test"))
        self._targets = np.asarray(targets, np.float64)
        if self._targets.ndim not in (1, 2) or not self._targets.size:
            raise BenchlibError(
                f"The targets are shaped {self._targets.shape}. Give (N,) or (N, k), with N > 0."
            )
        if bad := np.count_nonzero(~np.isfinite(self._targets).reshape(len(self._targets), -1).all(axis=1)):
            raise BenchlibError(f"{bad:,} targets are NaN or infinite. Leave their rows out.")
        self._training, self._next_epoch = split == "train", 0
        self._seeds = Seeds.of(
            0 if seed is None and not self._training else seed
        )  # evaluation is the same always
        self.is_in_a_dataloader = True  # which Accelerate shares out by itself, whatever the sampler does
        self._sampling = sampling if self._training else "sequential"
        self._pairs = None if pairs is None else check_int("pairs", pairs, 1)
        default_bins = 64 if pairs is None else 256
        self._balance = Balance(
            default_bins if bins is None else bins, weighting, strength, smoothing, max_repeats
        )
        self.rank, self.world_size = rank_and_world_size()

        if pairs and len(self._targets) < 2:
            raise BenchlibError("pairs needs at least two rows, and there is one.")
        if pairs and (max_repeats or draws):
            raise BenchlibError("max_repeats and draws are for rows. With pairs, leave them out.")
        if draws is not None and sampling != "histogram":
            raise BenchlibError(
                f"draws is for sampling='histogram'. sampling={sampling!r} gives each row once."
            )
        rows = len(self._targets) if draws is None or not self._training else check_int("draws", draws, 1)
        self._total = self._pairs or rows
        self._balanced: Histogram | BalancedPairs | None = None
        if self._sampling == "histogram":
            if self._pairs and self._targets[0].size == 1:
                rows_alone = Histogram(magnitudes(self._targets), self._balance, self._total)
                _warn_of_outliers(
                    rows_alone, "max_repeats is not for pairs, so lower strength or leave that row out."
                )
            self._balanced = (
                BalancedPairs(self._targets, self._balance, self._pairs) if self._pairs else self._histogram
            )

    @cached_property
    def _histogram(self) -> Histogram:
        histogram = Histogram(magnitudes(self._targets), self._balance, self._total)
        if not self._balance.max_repeats:
            _warn_of_outliers(histogram, "Limit that with max_repeats, or lower strength.")
        return histogram

    @cached_property
    def weights(self) -> np.ndarray:
        """A float32 weight per row with a mean of 1, which balances a loss as `histogram` balances draws."""
        if self._pairs:
            raise BenchlibError("There are no weights for pairs. Use sampling='histogram' to balance them.")
        return self._histogram.weights().astype(np.float32)

    def join_ranks(self) -> bool:
        """Takes its place in a process group that has been made since. Returns whether there is one."""
        if self.world_size > 1:
            return False
        self.rank, self.world_size = rank_and_world_size()
        return self.world_size > 1

    @property
    def _is_shared_out_later(self) -> bool:
        return self.is_in_a_dataloader and accelerators_state() is not None

    def _of_all_ranks(self, epoch: int) -> np.ndarray:
        self.join_ranks()
        if self.world_size > 1:
            self._seeds.agree(f"regression-{self._total}", self.world_size)
        rng = np.random.default_rng([self._seeds.of_order, 0 if self._sampling == "sequential" else epoch])
        if self._balanced is not None:
            return self._balanced.draw(rng)
        if self._pairs:
            return uniform_pairs(len(self._targets), self._pairs, rng)
        return rng.permutation(self._total) if self._sampling == "shuffle" else np.arange(self._total)

    def by_chunk(self, epoch: int, starts: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Not public. The same draws chunk by chunk, and their order of delivery. None if that is no use."""
        if self._pairs or self._sampling == "sequential":
            return None
        sequence = chunk_sequence(np.sort(self._of_all_ranks(epoch)), starts, self._seeds.of_order, epoch)
        sequence = shard(sequence, self.rank, self.world_size, even=True, contiguous=True)
        return sequence, in_windows(
            len(sequence), window, np.random.default_rng([self._seeds.of_order, epoch, self.rank])
        )

    def indices(self, epoch: int) -> np.ndarray:
        """This rank's draws for an epoch, shaped (N,), or (N, 2) for pairs."""
        drawn = self._of_all_ranks(epoch)
        if self.world_size == 1 or self._is_shared_out_later:
            return drawn
        return drawn[shard(np.arange(self._total), self.rank, self.world_size, even=self._training)]

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch = check_int("epoch", epoch, 0)

    def __len__(self) -> int:
        self.join_ranks()
        if self._is_shared_out_later:
            return self._total
        return shard_size(self._total, self.rank, self.world_size, even=self._training)

    def _blocks(self) -> Iterator[Any]:
        # A generator, so that the iterators which a DataLoader makes and never uses take no epoch.
        epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        drawn = self.indices(epoch)
        for start in range(0, len(drawn), _BLOCK):
            block = drawn[start : start + _BLOCK].tolist()
            yield map(tuple, block) if self._pairs else block

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._blocks())
