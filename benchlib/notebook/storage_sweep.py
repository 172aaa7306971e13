"""The data of chunking.ipynb and compression.ipynb."""

from typing import Any

from benchlib.base.errors import check_int, counted
from benchlib.bench.cases import as_list
from benchlib.data.formats.conversions import converted
from benchlib.data.formats.hdf5.codecs import SHUFFLE, parse_codec
from benchlib.data.formats.hdf5.format import HDF5
from benchlib.data.formats.hdf5.read import Hdf5Images
from benchlib.data.formats.hdf5.write import Hdf5Storage
from benchlib.data.formats.source import open_source
from benchlib.data.options import SOURCE_ARGUMENTS
from benchlib.data.samples import Part
from benchlib.order.chunked import smallest_ring
from benchlib.order.spread import spread

_IMAGES, _ROWS_OF_FEATURES = 4000, 100_000  # that are copied, unless the user says how many
_CHUNKS_OF_FEATURES = {None: None, 1: 32, 32: 1000, 500: 10_000}  # in place of those that suit images


class PlainCopy:
    """Some images of a source, decoded once into an uncompressed HDF5 file at `path`.

    Files that are written from it show the cost of a codec, and not that of decoding the originals.
    """

    def __init__(self, source: Any, max_images: int | None, size: int | None, **given: Any) -> None:
        """Writes the copy. `options` gets the rest of `given`, and what has `run` time storage alone."""
        whole = open_source(
            source, **{name: value for name, value in given.items() if name in SOURCE_ARGUMENTS}
        ).in_use()
        if max_images is None:
            max_images = _ROWS_OF_FEATURES if whole.are_features else _IMAGES
        samples = Part(whole, spread(len(whole), check_int("max_images", max_images, 1)))
        resizing = {"size": size} if samples.are_pictures else {}
        stored = converted(
            samples, HDF5, Hdf5Storage.for_source(samples, {"chunk": None, **resizing})
        ).samples
        assert isinstance(stored, Hdf5Images)
        self._stored, self.path, self.are_pictures = stored, stored.path, stored.are_pictures
        self.has_float_targets = stored.targets.kind == "float"
        self.options: dict[str, Any] = {
            "recipe": "none",
            "dtype": "uint8" if self.are_pictures else "float32",
            **resizing,
        }
        self.options |= {name: value for name, value in given.items() if name not in SOURCE_ARGUMENTS}

    def __repr__(self) -> str:
        stored = self._stored
        kept = f" {stored.dtype.name}. Their values are kept bit for bit, so size and JPEG do not apply"
        count = counted(len(stored), "row" if stored.are_features else "image")
        return f"{count} {stored.targets}, stored as {stored.row_shape}" + kept * (not self.are_pictures)

    def chunks(self, chunk: Any, for_images: list[int | None]) -> Any:
        """Returns the chunk sizes to try. "usual" means `for_images`, or larger ones for rows of features."""
        if chunk != "usual":
            return chunk
        return [_CHUNKS_OF_FEATURES[rows] for rows in for_images] if self._stored.are_features else for_images

    def codecs(self, compression: Any) -> list[Any]:
        """Returns the codecs to try. For values of several bytes, each is also tried with those shuffled."""
        given = as_list("compression", compression)
        names = [
            codec if isinstance(codec, str) else parse_codec(codec) for codec in given if parse_codec(codec)
        ]
        shuffled = [f"{SHUFFLE}{name}" for name in names if SHUFFLE not in str(name).lower()]
        return given + shuffled * (self._stored.dtype.itemsize > 1)

    def small_buffers(self, chunk: int, batch_size: Any) -> list[float]:
        """Values of `buffer_mb`, from the smallest possible up to most of the file."""
        count, row_mb = len(self._stored), self._stored.row_bytes / 1e6
        least = smallest_ring(min(chunk, count), largest(batch_size))
        sizes = (row_mb * max(least, share * count) for share in (0, 0.6, 0.95))
        return sorted({float(f"{1.01 * size:.3g}") for size in sizes})  # never rounded down


def largest(values: Any) -> int:
    return max(value or 1 for value in as_list("a parameter", values))


def first_codec(compression: Any) -> Any:
    return next((codec for codec in as_list("compression", compression) if parse_codec(codec)), None)
