"""`benchlib.RegressionSampler`."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import DistributedSampler

from benchlib.base.errors import check_choice, check_int
from benchlib.base.signatures import parsed, show_options_of
from benchlib.loading.ranks import accelerators_state, rank_and_world_size
from benchlib.loading.seeds import Seeds
from benchlib.order.sequences import listed
from benchlib.order.shares import Share
from benchlib.regression.draws import DrawArguments, Draws

_BLOCK = 1 << 16  # indices turned into Python ints at a time


class RegressionSampler(DistributedSampler):
    """Yields row numbers, or `(i, j)` with `pairs`, for a DataLoader over a `RegressionDataset`.

    Each pass is the next epoch, and `set_epoch` replays one. Each rank gets its own share.

    Args:
        targets: Shaped (N,) or (N, k).
        split: val and test are neither shuffled nor balanced.
        seed: Decides the order, together with the epoch. By default torch's generator draws it.
    """

    def __init__(
        self, targets: ArrayLike, *, split: str = "train", seed: int | None = None, **options: Any
    ) -> None:
        check_choice("split", split, ("train", "val", "test"))
        self._training, self._next_epoch = split == "train", 0
        self._draws = Draws(targets, parsed(DrawArguments, options), self._training)
        self._seeds = Seeds.of(0 if seed is None and not self._training else seed)

    @property
    def weights(self) -> np.ndarray:
        """A float32 weight for each row with a mean of 1, which balances a loss as a histogram does draws."""
        return self._draws.weights

    @property
    def _share(self) -> Share:
        """This rank's share. Accelerate shares a DataLoader out by itself, whatever its sampler does."""
        rank, world_size = (0, 1) if accelerators_state() else rank_and_world_size()
        return Share(rank, world_size, self._training)

    def indices(self, epoch: int) -> np.ndarray:
        """Returns this rank's draws for an epoch, shaped (N,), or (N, 2) for pairs."""
        if (world_size := rank_and_world_size()[1]) > 1:
            self._seeds.agree(f"regression-{self._draws.count}", world_size)
        drawn = self._draws.of_epoch(self._seeds.of_order, epoch)
        return drawn if self._share.world_size == 1 else listed(self._share.in_turns(drawn))

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch = check_int("epoch", epoch, 0)

    def __len__(self) -> int:
        return self._share.size(self._draws.count)

    def _blocks(self) -> Iterator[Any]:
        # A generator, so that the iterators which a DataLoader makes and never uses take no epoch.
        epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        drawn = self.indices(epoch)
        for start in range(0, len(drawn), _BLOCK):
            block = drawn[start : start + _BLOCK].tolist()
            yield map(tuple, block) if self._draws.pairs else block

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._blocks())


show_options_of(DrawArguments, RegressionSampler)
