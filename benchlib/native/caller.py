"""Calls the kernel for one image at a time, as a user's own code asks for them."""

import ctypes
import os
import threading
from weakref import WeakKeyDictionary

import numpy as np

from benchlib.native.jpeg_index import JpegIndex
from benchlib.native.kernels import layout
from benchlib.native.kernels.library import compiled_fill

Place = tuple[int, int, int, int, int, int]  # the columns of `layout`

_FIRST_SCRATCH_BYTES = 1 << 20
_SAMPLE, _DRAWS, _DEST, _OUTCOME, _FOUND = range(layout.PLACE_COLUMNS, layout.PLACE_COLUMNS + 5)
_of_thread = threading.local()


class Caller:
    """One thread's memory for the kernel. Fill in `job`, then `call`."""

    def __init__(self) -> None:
        self._fill, self.process = compiled_fill(), os.getpid()
        self.job = np.zeros((), layout.JOB)
        self._words = (ctypes.c_int64 * (_FOUND + 4))()
        self._job_at, self._words_at = self.job.ctypes.data, ctypes.addressof(self._words)
        self._no_index = np.array(layout.NEW_THREAD, np.int64)
        self._indexes = WeakKeyDictionary[JpegIndex, np.ndarray]()
        self._grow(_FIRST_SCRATCH_BYTES)

    def _grow(self, size: int) -> None:
        self._scratch = layout.new_scratch(size)
        self._scratch_at = self._scratch.ctypes.data

    def _files_of(self, index: JpegIndex | None) -> np.ndarray:
        if index is None:
            return self._no_index
        if index not in self._indexes:
            self._indexes[index] = self._no_index.copy()
            index.open_for(self._indexes[index])
        return self._indexes[index]

    def call(self, place: Place, dest: int = 0, draws: int = 0, index: JpegIndex | None = None) -> int:
        """Runs the job, and returns its outcome. Without a `dest`, the kernel writes to `found`."""
        at, files = self._words_at, self._files_of(index).ctypes.data
        self._words[:_OUTCOME] = [*place, layout.BY_CONTENT, draws, dest or at + 8 * _FOUND]
        sample = self._job_at, at, at + 8 * _SAMPLE, at + 8 * _DRAWS
        while True:
            memory = at + 8 * _DEST, self._scratch_at, len(self._scratch), at + 8 * _OUTCOME
            self._fill(*sample, 1, 0, files, *memory)
            outcome = self._words[_OUTCOME]
            if outcome <= 0:
                return outcome
            self._grow(outcome + outcome // 2)

    @property
    def found(self) -> list[int]:
        """The numbers that the last job gave in place of an image."""
        return self._words[_FOUND:]

    def cropped(self, height: int, width: int) -> np.ndarray:
        """Returns the (H, W, 3) pixels that the last job left in its memory. They last until the next."""
        address, row_step, *_ = self.found
        start = address - self._scratch_at
        return np.ndarray((height, width, 3), np.uint8, self._scratch, start, (row_step, 3, 1))


def caller() -> Caller:
    """Returns this thread's caller. A forked process gets its own, since open files share their position."""
    current = getattr(_of_thread, "caller", None)
    if current is None or current.process != os.getpid():
        current = _of_thread.caller = Caller()
    return current
