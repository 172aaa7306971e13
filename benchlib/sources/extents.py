"""Where a source's samples lie, so that a backend can read it well without knowing its format."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

# How a sample's bytes are to be read: as an image file, or as uint8 pixels in one of three layouts.
ENCODED, RGB, PLANAR, GRAY = range(4)


def coding_of(row_shape: tuple[int, ...], planar: bool) -> tuple[int, int, int]:
    """Coding, height and width of pixels that are shaped (H, W), (H, W, C) or, if planar, (C, H, W)."""
    height, width = row_shape[1:] if planar else row_shape[:2]
    return GRAY if math.prod(row_shape) == height * width else PLANAR if planar else RGB, height, width


@dataclass(frozen=True)
class Extents:
    """Each sample's bytes, in an open `file` that its taker closes, or else in `memory`.

    With a `folder`, those bytes are the name of the sample's own file below it. An offset of -1 says that
    a sample does not lie there in one piece.
    """

    offsets: np.ndarray
    sizes: np.ndarray | int
    shapes: tuple[Any, Any, Any] = (ENCODED, 0, 0)  # coding, height and width: each for all, or per sample
    file: BinaryIO | None = None
    memory: np.ndarray | None = None
    folder: Path | None = None
    # Fills an array with consecutive stored rows of one block, from any thread.
    read_rows: Callable[[int, np.ndarray], None] | None = None


@dataclass(frozen=True)
class Blocks:
    """Samples of one shape, of which `rows` consecutive ones are cheap to read together."""

    rows: int
    row_shape: tuple[int, ...]
    planar: bool
    costly: bool  # whether reading one sample costs as much as reading its whole block
