"""What compiled transforms need from the process that runs them."""

import linecache
import os
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch

from benchlib.native.jpeg_index import JpegIndex
from benchlib.transforms.pipeline_generators import is_users

T = TypeVar("T")

# Reading a transform takes as long as a few images. One that changes with every call is not worth it.
_FREE_READINGS, _CALLS_PER_READING, _MOST_KEPT = 32, 1000, 256


def users_line() -> str:
    """Returns the innermost line of the user's own code that is running, with its file and number."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if is_users(module) and module.partition(".")[0] != "benchlib":
            file, number = frame.f_code.co_filename, frame.f_lineno
            text = linecache.getline(file, number).strip()
            return f"line {number} of {os.path.basename(file)}" + (f" (`{text}`)" if text else "")
        frame = frame.f_back
    return "the library's own code"


class Context:
    """The plain context: results get fresh memory, and every step may draw its own random numbers."""

    def __init__(self, jpeg_index: JpegIndex | None = None) -> None:
        self.jpeg_index = jpeg_index
        self.notes: dict[str, None] | None = None  # the lines of `loader.steps`, if they are wanted
        # The libraries whose random steps must run as they are, each with the reason.
        self.draws_itself: dict[str, str] = {}
        self._readings: dict[Hashable, Any] = {}
        self._calls = self._misses = 0

    def allocate(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """Returns memory for a tensor that a transform gives."""
        return np.empty(shape, dtype)

    def start_batch(self, count: int) -> None:
        """Says that the next results are for a batch of that many samples."""

    def start_sample(self) -> None:
        """Says that the next results are the parts of one sample."""

    def allocate_batch(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """Returns memory for a whole tensor of a batch."""
        return np.empty(shape, dtype)

    def stacking(self, *, by_default_collate: bool) -> AbstractContextManager[None]:
        """Marks where samples are collated."""
        return nullcontext()

    def finished(self, batch: T) -> T:
        """Returns the batch as it may be handed on, once its samples have been dropped."""
        return batch

    def draws(self) -> int:
        """Returns the 63 random bits from which a compiled call takes all its draws."""
        return int(torch.empty((), dtype=torch.int64).random_())

    def note(self, line: str) -> None:
        if self.notes is not None:
            self.notes[line] = None

    def note_decoded(self, opener: str) -> None:
        """Notes that the running code needs all the pixels of an image."""
        if self.notes is not None:
            self.note(f"Decoding: in full by {opener}, since {users_line()} needs the pixels")

    def reading(self, key: Hashable, read: Callable[[], T]) -> T | None:
        """Returns what `read` gave for that key, or None if there have been too many new keys."""
        self._calls += 1
        if (found := self._readings.get(key)) is None:
            if self._misses > _FREE_READINGS + self._calls // _CALLS_PER_READING:
                return None
            if len(self._readings) >= _MOST_KEPT:
                self._readings.clear()
            self._misses += 1
            found = self._readings[key] = read()
        return found
