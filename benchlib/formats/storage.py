"""How a converted file stores its images, and the work that this takes per image."""

import io
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
from PIL import Image

from benchlib.errors import BenchlibError, check_bool, check_choice, check_int, check_names
from benchlib.formats.hdf5.codecs import parse_codec
from benchlib.order.epoch import shuffled
from benchlib.sources.decode import is_plain_jpeg, with_channels
from benchlib.sources.samples import Samples

RESIZERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


@dataclass(frozen=True)
class Storage:
    """The options of `convert`, checked. See docs/api.md for their meanings."""

    size: int | None = 256
    fit: str = "crop"
    resizer: str = "bilinear"
    encoding: str = "raw"
    quality: int = 90
    channels: int = 3
    preshuffle: bool = False
    preshuffle_seed: int = 0
    layout: str = "nhwc"
    chunk: int | None = 1
    compression: str | None = None

    def __post_init__(self) -> None:
        check_choice("fit", self.fit, ("crop", "stretch", "short", "long"))
        check_choice("resizer", self.resizer, RESIZERS)
        check_choice("encoding", self.encoding, ("raw", "jpeg"))
        check_choice("layout", self.layout, ("nhwc", "nchw"))
        check_bool("preshuffle", self.preshuffle)
        checked = {
            "size": None if self.size is None else check_int("size", self.size, 1, 65500),
            "quality": check_int("quality", self.quality, 1, 100),
            "channels": check_int("channels", self.channels, 1, 3),
            "preshuffle_seed": check_int("seed", self.preshuffle_seed, 0),
            "chunk": None if self.chunk is None else check_int("chunk", self.chunk, 1),
            "compression": parse_codec(self.compression),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.channels == 2:
            raise BenchlibError("channels=2 is not valid. Choices: 1, 3.")
        if self.compression and self.encoding == "jpeg":
            raise BenchlibError(f"JPEG is compressed already. Leave out compression={self.compression!r}.")
        if self.chunk is None and self.compression:
            raise BenchlibError(
                f"HDF5 cannot compress contiguous data. Give a chunk for compression={self.compression!r}."
            )

    def record(self, format: str) -> dict[str, Any]:
        """The options that apply to `format`, as files and the cache record them."""
        return {name: value for name, value in asdict(self).items() if name in STORAGE_OPTIONS[format]}

    def rows(self, count: int) -> np.ndarray:
        """Which sample of the source each row of the file holds."""
        return shuffled(np.arange(count), self.preshuffle_seed, 0) if self.preshuffle else np.arange(count)

    def fitted(self, image: Image.Image) -> Image.Image:
        image = with_channels(image, self.channels)
        size, resizer = self.size, RESIZERS[self.resizer]
        if size is None:
            return image
        if self.fit == "stretch":
            return image.resize((size, size), resizer)
        side = max(image.size) if self.fit == "long" else min(image.size)
        if self.fit != "crop":
            width, height = (max(1, round(length * size / side)) for length in image.size)
            return image.resize((width, height), resizer) if side > size else image
        # Rounded as torchvision's Resize and CenterCrop round, so that the pixels are theirs.
        width, height = (length * size // side for length in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        return image.resize((width, height), resizer).crop((left, top, left + size, top + size))

    def jpeg(self, samples: Samples, index: int, *, plain: bool) -> tuple[bytes, Image.Image]:
        """A sample's encoded bytes and its picture. With `size=None` these are the original bytes.

        With `plain`, original bytes are kept only if a bare JPEG decoder reads them rightly.
        """
        image = self.fitted(samples.image(index))
        unchanged = self.size is None and self.channels == samples.channels
        original = samples.encoded(index) if unchanged else None
        if original and (not plain or is_plain_jpeg(original, exif=samples.exif)):
            return original, image
        buffer = io.BytesIO()
        try:
            image.save(buffer, "JPEG", quality=self.quality)
        except OSError as error:
            raise BenchlibError(
                f"Cannot store {samples.name(index)} as JPEG: {error}. Give a size."
            ) from error
        return buffer.getvalue(), image


_ALL = tuple(field.name for field in fields(Storage))
STORAGE_OPTIONS: dict[str, tuple[str, ...]] = {
    "files": (),
    "beton": tuple(name for name in _ALL if name not in ("layout", "chunk", "compression")),
    "hdf5": _ALL,
}


def storage_for(format: str, samples: Samples, options: Mapping[str, Any], size: int | None = 256) -> Storage:
    """Fills in the defaults that depend on the format and the source. `size` is the default for folders."""
    check_names(f"{format} option", options, STORAGE_OPTIONS[format])
    needs_one_shape = format == "hdf5" and options.get("encoding", "raw") == "raw"
    defaults: dict[str, Any] = {
        "size": size if samples.format == "files" or (needs_one_shape and samples.shapes_differ) else None,
        "fit": "long" if format == "beton" else "crop",
        "channels": samples.channels,
    }
    return Storage(**{**defaults, **options})


def describe(size: int | None, encoding: str) -> str:
    """What a loader reads from such a file: "256-px JPEG"."""
    return f"{f'{size}-px' if size else 'full-size'} {'JPEG' if encoding == 'jpeg' else encoding}"
