"""Where a source's samples lie, so that a backend can read it well without knowing its format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

# How a sample's bytes are to be read: as an image file, or as uint8 pixels in one of three layouts.
ENCODED, RGB, PLANAR, GRAY = range(4)


def coding_of(row_shape: tuple[int, ...], planar: bool) -> tuple[int, int, int]:
    """Returns the coding, height and width of pixels: (W,), (H, W), (H, W, C) or, if planar, (C, H, W)."""
    if len(row_shape) == 1:
        return GRAY, 1, row_shape[0]
    height, width = row_shape[1:] if planar else row_shape[:2]
    return GRAY if math.prod(row_shape) == height * width else PLANAR if planar else RGB, height, width


@dataclass(frozen=True)
class Extents:
    """Each sample's bytes, in an open `file` that its taker closes, or else in `memory`.

    With a `folder`, those bytes are the name of a file below it: the sample's own, or one that it lies
    `within`. An offset of -1 says that a sample does not lie there in one piece.
    """

    offsets: np.ndarray
    sizes: np.ndarray | int
    shapes: tuple[Any, Any, Any] = (ENCODED, 0, 0)  # coding, height and width: each for all, or per sample
    file: BinaryIO | None = None
    memory: np.ndarray | None = None
    folder: Path | None = None
    # Fills an array with consecutive stored rows of one block, from any thread.
    read_rows: Callable[[int, np.ndarray], None] | None = None
    within: tuple[np.ndarray, np.ndarray] | None = None  # each sample's start and length in its named file
    on_close: Callable[[], None] | None = None

    @classmethod
    def nowhere(cls, count: int, read_rows: Callable[[int, np.ndarray], None] | None = None) -> "Extents":
        """Returns the extents of encoded images that only their source can fetch."""
        return cls(np.broadcast_to(-1, count), 0, read_rows=read_rows)

    def close(self) -> None:
        if self.file:
            self.file.close()
        if self.on_close:
            self.on_close()


@dataclass(frozen=True)
class Blocks:
    """Runs of at most `rows` consecutive samples that are cheap to read together.

    With the dtype `object`, a row is an array with the bytes of an encoded image.
    """

    rows: int
    row_shape: tuple[int, ...]
    planar: bool
    costly: bool  # whether reading one sample costs as much as reading its whole block
    dtype: np.dtype = field(default_factory=lambda: np.dtype(np.uint8))
    starts: np.ndarray | None = None  # of each block, unless all are `rows` long
    encoded_bytes: int = 0  # of an image, on average

    @property
    def row_bytes(self) -> int:
        return self.encoded_bytes or math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def cuts(self) -> int | np.ndarray:
        return self.rows if self.starts is None else self.starts
