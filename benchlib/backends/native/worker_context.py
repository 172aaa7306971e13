"""The context in which a worker process runs a user's code: compiled steps write straight into its batch."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from benchlib.backends.native.shared_batches import SharedBatches
from benchlib.base.randomness import scrambled
from benchlib.base.system import swapped
from benchlib.compiled.context import Context
from benchlib.loading.transfer import each_array
from benchlib.native.jpeg_index import JpegIndex


class WorkerContext(Context):
    """Call `start_batch`, make the samples, collate within `stacking`, drop them, and call `finished`."""

    def __init__(self, jpeg_index: JpegIndex | None) -> None:
        super().__init__(jpeg_index)
        self._shared, self._thread = SharedBatches(), threading.get_ident()
        self._knows_samples = False
        self.seed(torch.initial_seed() % 2**32)

    def start_batch(self, count: int) -> None:
        self._shared.start_batch(count)
        self._knows_samples = False

    def start_sample(self) -> None:
        """Says that the next images are the views of one sample. Otherwise each is taken as a sample."""
        self._shared.start_sample()
        self._knows_samples = True

    def seed(self, seed: int) -> None:
        self._numbers = itertools.count(seed << 32)

    def draws(self) -> int:
        return scrambled(next(self._numbers))  # asking torch would take 2% of a sample's time

    def allocate(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        if threading.get_ident() != self._thread:
            return np.empty(shape, dtype)
        return self._shared.row(shape, dtype, self._knows_samples)

    def allocate_batch(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        return self._shared.whole(shape, dtype)

    @contextmanager
    def stacking(self, *, by_default_collate: bool) -> Iterator[None]:
        """Has tensors stacked in shared memory. A user's own `collate_fn` gets a copy, as it would expect."""
        own_collate, own_stack = default_collate_fn_map[torch.Tensor], torch.stack

        def collate(tensors: Any, **options: Any) -> Any:
            batch = self._shared.stacked(tensors, may_share=by_default_collate)
            return own_collate(tensors, **options) if batch is None else batch

        def stack(tensors: Any, *arguments: Any, **options: Any) -> Any:
            along_first = "out" not in options and (*arguments, *options.values()) in ((), (0,))
            is_plain = isinstance(tensors, list | tuple) and tensors and along_first
            batch = self._shared.stacked(tensors, may_share=False) if is_plain else None
            return own_stack(tensors, *arguments, **options) if batch is None else batch

        default_collate_fn_map[torch.Tensor] = collate
        try:
            with swapped(torch, "stack", stack):
                yield
        finally:
            default_collate_fn_map[torch.Tensor] = own_collate

    def finished(self, batch: Any) -> Any:
        """Returns the batch, or a copy of it if it shares memory with samples that were kept."""
        return each_array(torch.clone, batch) if self._shared.end_batch() else batch
