"""A JPEG that is known to be whole, and of which any part can be decoded later."""

from functools import cache
from typing import NamedTuple

import numpy as np

from benchlib.data.extents import ENCODED
from benchlib.native.caller import Caller, caller
from benchlib.native.jobs import shared_fields
from benchlib.native.jpeg_index import JpegIndex
from benchlib.native.kernels import layout

UPRIGHT, _FIRST_SIDEWAYS = 1, 5  # by EXIF's numbers
_LEAST_BYTES = 4096  # a smaller file takes less time to decode than to put off


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


@cache
def _job_until(stage: int) -> np.ndarray:
    job = np.zeros((), layout.JOB)
    box = {"opening": layout.GIVEN_BOX, "interpolation": layout.NEAREST}
    for name, value in (shared_fields() | box | {"views": 1, "stops_after": stage}).items():
        job[name] = value
    return job


class Photo(NamedTuple):
    """A baseline JPEG with sound tables and all its markers, on which no decoder raises an error."""

    data: bytes
    address: int  # of `data`
    height: int  # this and the width once it is turned
    width: int
    channels: int
    exif_orientation: int  # below 1 where libraries may read the tag differently
    jpeg_index: JpegIndex | None
    orientation: int = UPRIGHT  # how it is to be turned

    @classmethod
    def checked(cls, data: bytes, index: JpegIndex | None) -> "Photo | None":
        """Returns the photo in a file's bytes, or None for a small, damaged or other kind of file."""
        if len(data) < _LEAST_BYTES or not data.startswith(b"\xff\xd8\xff"):
            return None
        kernel, address = caller(), np.frombuffer(data, np.uint8).ctypes.data
        kernel.job[...] = _job_until(layout.CHECKING)
        if kernel.call((layout.IN_MEMORY, address, len(data), ENCODED, 0, 0)) != layout.DONE:
            return None
        height, width, channels, orientation = kernel.found
        return cls(data, address, height, width, channels, orientation, index)

    def turned(self, orientation: int) -> "Photo":
        """Returns this photo, which must be as stored, turned as that EXIF orientation asks."""
        if orientation >= _FIRST_SIDEWAYS:
            return self._replace(orientation=orientation, height=self.width, width=self.height)
        return self._replace(orientation=orientation)

    def as_exif_says(self) -> "Photo | None":
        """Returns this photo turned by its EXIF tag, or None if the tag is unclear."""
        return self.turned(self.exif_orientation) if self.exif_orientation >= UPRIGHT else None

    def has(self, box: Box) -> bool:
        """Returns True for a box that lies inside the photo and is not empty."""
        fits_down = 0 <= box.top < box.top + box.height <= self.height
        return fits_down and 0 <= box.left < box.left + box.width <= self.width

    def run(self, kernel: Caller, dest: int = 0, draws: int = 0) -> int:
        """Runs the caller's job on this photo, and returns the outcome."""
        kernel.job["orientation"] = self.orientation
        place = layout.IN_MEMORY, self.address, len(self.data), ENCODED, 0, 0
        return kernel.call(place, dest, draws, self.jpeg_index)

    def crop(self, box: Box) -> np.ndarray | None:
        """Returns libjpeg's RGB pixels of a box, or None where the data is damaged.

        They last until this thread's next call of a kernel.
        """
        assert self.has(box)
        kernel = caller()
        job = kernel.job
        job[...] = _job_until(layout.CROPPING)
        job["top"], job["left"], job["rows"], job["columns"] = box
        return kernel.cropped(box.height, box.width) if self.run(kernel) == layout.DONE else None
