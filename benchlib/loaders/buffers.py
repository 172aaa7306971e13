"""Memory for batches that is used again, but only once the caller has let go of it."""

import weakref
from collections import deque

import numpy as np

from benchlib.kernels.layout import new_scratch


class Buffers:
    """Fresh memory costs a page fault for every page, which takes longer than making the batch."""

    def __init__(self, most_kept: int) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=most_kept)

    def take(self, size: int) -> np.ndarray:
        block = self._free.pop() if self._free else None
        if block is None or len(block) < size:
            block = new_scratch(size)
        # Through a memoryview, so that every NumPy view and every tensor of it keeps this very array alive.
        lent = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lent, self._free.append, block)
        return lent

    def close(self) -> None:
        self._free.clear()
        self._free = deque(maxlen=0)
