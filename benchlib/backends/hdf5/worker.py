"""What the `hdf5` backend's workers do."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from benchlib.base.parallel import SharedArray
from benchlib.base.system import keep_freed_memory
from benchlib.data.rows import Rows
from benchlib.loading.workers.assemble import Assembler, new_batch
from benchlib.loading.workers.loader import Worker
from benchlib.order.chunked import Read


class Hdf5Worker(Worker):
    """Each opens the file for itself (see `Handle`), whether it was forked or spawned."""

    def __init__(
        self, assembler: Assembler, samples: Rows, ring: SharedArray | None, untouched: bool
    ) -> None:
        """Sets the worker up. `untouched` says that batches are the stored pixels, with no recipe or hook."""
        super().__init__(assembler)
        self._samples, self._ring, self._untouched = samples, ring, untouched

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Any, Any]:
        if self._samples.are_encoded:
            return super().batch(indices, seeds)
        return self._assemble(indices, seeds, map(self._samples.read, indices.tolist()))

    def fill(self, reads: list[Read]) -> None:
        """Puts the samples of each read into the ring."""
        assert self._ring is not None
        if get_worker_info() is not None:
            keep_freed_memory()  # HDF5 allocates twice the size of a chunk to decompress one
        for read in reads:
            read.into_ring(self._ring.array, self._samples.read_into)

    def batch_from_ring(
        self, indices: np.ndarray, seeds: np.ndarray, positions: np.ndarray
    ) -> tuple[Any, Any]:
        assert self._ring is not None
        ring = self._ring.array
        if self._samples.are_features and self._untouched:  # too small to copy one by one
            floats = self._samples.as_floats(ring[positions % len(ring)])
            return torch.from_numpy(floats)[:, None, None], self._samples.labels[indices]
        return self._assemble(indices, seeds, (ring[position % len(ring)] for position in positions.tolist()))

    def _assemble(
        self, indices: np.ndarray, seeds: np.ndarray, rows: Iterable[np.ndarray]
    ) -> tuple[Any, Any]:
        samples = self._samples
        if not self._untouched:
            return self.assembler.batch(indices, seeds, map(samples.item_of, rows))
        images = new_batch((len(indices), *samples.row_shape), floats=not samples.are_pictures)
        for slot, row in zip(images.numpy(), rows, strict=True):
            slot[...] = row if samples.are_pictures else samples.as_floats(row)
        if samples.are_features:
            images = images[:, None, None]
        elif samples.layout != "nchw":
            images = images.view(*images.shape[:3], -1).permute(0, 3, 1, 2)
        return images, samples.labels[indices]
