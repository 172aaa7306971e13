"""A mask with the stored pixel that each of its own comes from."""

from dataclasses import dataclass, replace

import numpy as np

from benchlib.native.single_image import Allocate

_PADDING = -1


def _window(places: np.ndarray, offset: int, size: int) -> np.ndarray:
    wanted = np.arange(offset, offset + size)
    return np.where((wanted >= 0) & (wanted < len(places)), places[wanted.clip(0, len(places) - 1)], _PADDING)


def _resized(places: np.ndarray, size: int) -> np.ndarray:
    """Takes the pixels that torch's "nearest" does."""
    taken = np.arange(size, dtype=np.float32) * (np.float32(len(places)) / np.float32(size))
    return places[np.minimum(taken.astype(np.int64), len(places) - 1)]


def _shown(places: np.ndarray) -> slice:
    (inside,) = np.nonzero(places != _PADDING)
    return slice(inside[0], inside[-1] + 1) if len(inside) else slice(0, 0)


@dataclass(frozen=True)
class PendingMask:
    stored: np.ndarray  # (..., H, W)
    rows: np.ndarray
    columns: np.ndarray
    fill: int = 0

    @classmethod
    def of(cls, stored: np.ndarray) -> "PendingMask":
        return cls(stored, np.arange(stored.shape[-2]), np.arange(stored.shape[-1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[:-2], len(self.rows), len(self.columns))

    def made(self, allocate: Allocate = np.empty) -> np.ndarray:
        out, down, across = (
            allocate(self.shape, self.stored.dtype.type),
            _shown(self.rows),
            _shown(self.columns),
        )
        rows, columns = self.rows[down], self.columns[across]
        if (len(rows), len(columns)) != self.shape[-2:]:
            out.fill(self.fill)
        if len(rows) and len(columns):
            # Taking columns is the slow part, so it is done to each stored row once.
            needed, places = np.unique(rows, return_inverse=True)
            out[..., down, across] = self.stored.take(needed, -2).take(columns, -1).take(places, -2)
        return out

    def resized(self, height: int, width: int, interpolation: str) -> "PendingMask":
        return replace(self, rows=_resized(self.rows, height), columns=_resized(self.columns, width))

    def window(self, top: int, left: int, height: int, width: int, fill: int) -> "PendingMask":
        """Returns a crop, which has the value `fill` where it reaches past the mask."""
        pads = min(top, left) < 0 or top + height > len(self.rows) or left + width > len(self.columns)
        is_padded = min(self.rows.min(), self.columns.min()) == _PADDING
        mask = PendingMask.of(self.made()) if pads and is_padded and fill != self.fill else self
        rows, columns = _window(mask.rows, top, height), _window(mask.columns, left, width)
        return PendingMask(mask.stored, rows, columns, fill if pads else mask.fill)

    def mirrored(self, vertically: bool) -> "PendingMask":
        return (
            replace(self, rows=self.rows[::-1]) if vertically else replace(self, columns=self.columns[::-1])
        )
