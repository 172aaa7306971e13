"""Samples of one shape that are the rows of an array in a file."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
from PIL import Image

from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import SharedArray
from benchlib.data.decoding.decode import from_array
from benchlib.data.limits import MOST_SAMPLE_BYTES
from benchlib.data.not_pictures import no_pictures
from benchlib.data.samples import Samples


def _layouts_that_fit(shape: tuple[int, ...], dtype: np.dtype) -> list[str]:
    _, first, middle, last = shape
    ends = {"nchw": first, "nhwc": last}
    pictures = [layout for layout, channels in ends.items() if channels in (1, 3)]
    squares = ["nchw"] * (first != middle == last) + ["nhwc"] * (first == middle != last)
    few = ["nchw"] * (2 * first <= min(middle, last)) + ["nhwc"] * (2 * last <= min(first, middle))
    return (pictures or squares or few) if dtype == np.uint8 else (squares or pictures or few)


class Rows(Samples):
    row_shape: tuple[int, ...]
    layout: str  # "nhwc", "nchw", "nhw", or "nf" for features
    are_encoded = False  # then the rest of this class is not for them
    memory: SharedArray | None = None  # all rows, once `hold_in_memory` has read them

    def _describe_rows(
        self, shape: tuple[int, ...], dtype: np.dtype, axes: object, what: str, noted: object = None
    ) -> None:
        """Works out the layout of the rows.

        `axes` is the layout that the user gave, and `noted` one that the file names.
        """
        if len(shape) < 4:
            fit = ["nhw" if len(shape) == 3 else "nf"]
        elif axes or noted in ("nchw", "nhwc"):
            fit = [str(axes or noted)]
        else:
            fit = _layouts_that_fit(shape, dtype)
        if len(fit) != 1:
            raise BenchlibError(
                f"Cannot tell the channels of {what}, shaped {shape}. Give axes='nchw' or axes='nhwc', or in "
                "HDF5 set the dataset's attribute 'layout' to that."
            )
        self.row_shape, self.layout, self.dtype = shape[1:], fit[0], dtype
        self.channels = {"nchw": shape[1], "nhwc": shape[-1]}.get(self.layout, 1)
        self.are_features = self.layout == "nf"
        if not 0 < self.row_bytes <= MOST_SAMPLE_BYTES:
            raise BenchlibError(
                f"Each sample of {what} has {self.row_bytes:,} bytes, and the limit is 1 byte to "
                f"{MOST_SAMPLE_BYTES >> 20} MiB. Cut it into tiles."
            )
        if self.are_features:
            self.reads = f"{shape[1]:,} {dtype.name} features"
            return
        side = max(self.row_shape[1:] if self.layout == "nchw" else self.row_shape[:2])
        kind = "raw" if self.are_pictures else f"{self.channels}-band {dtype.name}"
        self.reads = f"{self.record.get('size') or side}-px {kind}"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @abstractmethod
    def read_into(self, start: int, out: np.ndarray) -> None:
        """Fills `out` with the rows from `start` on."""

    def read(self, row: int) -> np.ndarray:
        """Returns a row as it is stored."""
        if self.memory is not None:
            return self.memory.array[row]
        self.read_into(row, out := np.empty((1, *self.row_shape), self.dtype))
        return out[0]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    def hold_in_memory(self, memory: SharedArray) -> None:
        self.read_into(0, memory.array)
        self.check_unchanged()
        self.memory, self.reads = memory, f"{self.reads} in memory"

    def channels_last(self, rows: np.ndarray) -> np.ndarray:
        """Returns stored rows as a view shaped (N, H, W, C)."""
        if self.are_features:
            return rows[:, None, :, None]
        return {"nhwc": rows, "nhw": rows[..., None]}.get(self.layout, np.moveaxis(rows, 1, -1))

    def item_of(self, row: np.ndarray) -> Any:
        """Returns `item`, for a row that has been read."""
        if not self.are_pictures:
            return self.as_floats(self.channels_last(row[None])[0])
        if self.layout == "nchw":
            planes = [Image.fromarray(plane) for plane in row]
            return Image.merge("RGB", planes) if len(planes) == 3 else planes[0]
        return from_array(self.channels_last(row[None])[0])

    def encoded(self, index: int) -> bytes | None:
        return None

    def array(self, index: int) -> np.ndarray:
        return super().array(index) if self.are_encoded else self.channels_last(self.read(index)[None])[0]

    def image(self, index: int) -> Image.Image:
        if not self.are_pictures:
            raise no_pictures(self, "this")
        return self.item_of(self.read(index))
