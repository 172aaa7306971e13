"""Memory for batches that is used again, but only once the caller has let go of it."""

import threading
import time
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue

import numpy as np

from benchlib.native.kernels.layout import new_scratch

_PATIENCE_S, _UNHURRIED_S = 0.002, 0.02
_WORTH_WAITING_BYTES = 16 << 20


class Buffers:
    """Fresh memory costs a page fault for every page, which takes longer than making the batch."""

    def __init__(self, most_kept: int) -> None:
        self._free, self._most_kept = SimpleQueue[np.ndarray](), most_kept
        self._taken_at = 0.0

    def take(self, size: int) -> np.ndarray:
        # A loop lets go of one batch just after it gets the next, and waiting that moment saves a buffer.
        # It is worth that only for large batches that do not come in quick succession.
        earlier, self._taken_at, block = self._taken_at, time.monotonic(), None
        patient = size >= _WORTH_WAITING_BYTES and self._taken_at - earlier > _UNHURRIED_S
        with suppress(Empty):
            block = self._free.get(timeout=_PATIENCE_S if patient else 0)
        if block is None or len(block) < size:
            block = new_scratch(size)
        # Through a memoryview, so that every NumPy view and every tensor of it keeps this very array alive.
        lent = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lent, self._give_back, block)
        return lent

    def _give_back(self, block: np.ndarray) -> None:
        if self._free.qsize() < self._most_kept:
            self._free.put(block)  # which, in a SimpleQueue, is safe even in a finaliser

    def close(self) -> None:
        self._most_kept = 0
        with suppress(Empty):
            while True:
                self._free.get_nowait()


class BatchMemory:
    """The memory of one batch, taken by whichever thread first needs it."""

    def __init__(self, buffers: Buffers, rows: int, row_bytes: int) -> None:
        self._buffers, self._shape, self._lock = buffers, (rows, row_bytes), threading.Lock()
        self._memory: np.ndarray | None = None

    def memory(self) -> np.ndarray:
        with self._lock:
            if self._memory is None:
                self._memory = self._buffers.take(self._shape[0] * self._shape[1]).reshape(self._shape)
            return self._memory

    def hand_over(self) -> np.ndarray:
        memory, self._memory = self.memory(), None
        return memory
