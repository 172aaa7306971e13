"""TIFF files that are no pictures: they hold several bands, floats or signed numbers."""

import io
import math
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from benchlib.base.errors import BadImage
from benchlib.data.decoding.decode import decode
from benchlib.data.image_files import ImageFiles
from benchlib.data.limits import MOST_SAMPLE_BYTES
from benchlib.data.not_pictures import no_pictures
from benchlib.order.spread import spread


def _bands_in(data: bytes, name: str) -> np.ndarray:
    """Returns a TIFF as (H, W, C), whether its bands are stored side by side, as planes or as pages."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            whole = [page for page in file.pages if not page.aspage().subfiletype]
            if len({page.shape for page in whole}) > 1:
                raise ValueError("its pages differ in size")
            if len(whole) * math.prod(whole[0].shape) * np.dtype(whole[0].dtype).itemsize > MOST_SAMPLE_BYTES:
                raise ValueError(f"it is over the limit of {MOST_SAMPLE_BYTES >> 20} MiB")
            pages = [
                np.moveaxis(page.asarray(), [page.axes.index(a) for a in "YX"], [0, 1]) for page in whole
            ]
    except Exception as error:  # tifffile and its codecs raise many kinds on damaged input
        raise BadImage(f"Cannot decode {name}: {error}. Replace or remove it.") from error
    return np.concatenate([page.reshape(*page.shape[:2], -1) for page in pages], axis=2)


class BandFiles(ImageFiles):
    @property
    def are_pictures(self) -> bool:
        return False

    def array(self, index: int) -> np.ndarray:
        values = _bands_in(ImageFiles.encoded(self, index), self.name(index))
        if (values.dtype, values.shape[2]) != (self.dtype, self.channels):
            raise BadImage(
                f"{self.name(index)} has {values.shape[2]} bands of {values.dtype}, but others have "
                f"{self.channels} of {self.dtype}. Replace or remove it."
            )
        return values

    def encoded(self, index: int) -> Any:
        return None

    def image(self, index: int) -> NoReturn:
        raise no_pictures(self, "this")

    def extents(self) -> Any:
        return None


def as_bands_if_no_pictures(files: ImageFiles) -> ImageFiles:
    """Returns the files as arrays of bands, if a few spread over the set are all TIFFs but no pictures."""
    found = []
    for index in spread(len(files), 3).tolist():
        if not files.name(index).lower().endswith((".tif", ".tiff")):
            return files
        with suppress(BadImage):
            decode(files.encoded(index), files.name(index), bits=16)
            return files
        with suppress(BadImage):
            found.append(_bands_in(files.encoded(index), files.name(index)))
    if not found or found[0].dtype.kind not in "uif":
        return files
    bands = BandFiles(files.path, ())
    vars(bands).update(vars(files), dtype=found[0].dtype, channels=found[0].shape[2])
    return bands
