"""How a converted file stores its images, and the work that this takes per image."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from benchlib.base.errors import BenchlibError, check_bool, check_choice, check_int
from benchlib.data.decoding.decode import is_plain_jpeg, with_channels
from benchlib.data.samples import Samples
from benchlib.order.shuffle import listed_permutation

RESIZERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


@dataclass(frozen=True)
class Storage:
    """The options of a format, as fields. With none, a copy holds the samples as they are."""

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls))

    @classmethod
    def without_effect(cls, given: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns the options that change nothing, given these others."""
        return ()

    @classmethod
    def for_source(cls, samples: Samples, given: Mapping[str, Any], **preferred: Any) -> Self:
        """Returns the options with the source's defaults. `preferred` has a `size`, and may have a `fit`."""
        return cls(**given)

    @property
    def takes_bands(self) -> bool:
        """Whether it can hold values that are not 8-bit pictures."""
        return False

    def reads(self, samples: Samples) -> str:
        """Returns what a loader reads from such a copy, as tables show it."""
        return samples.reads

    def rows(self, count: int) -> np.ndarray:
        """Returns which sample of the source each row of the copy holds."""
        return np.arange(count)

    def fitted(self, image: Image.Image) -> Image.Image:
        """Returns a picture as the copy holds it, before any lossy encoding."""
        return image

    def loses(self, samples: Samples, image: Image.Image) -> list[str]:
        """Returns what the copy lacks of that picture from `samples`."""
        return []


@dataclass(frozen=True)
class ImageStorage(Storage):
    """The options of `convert` for formats that resize and encode images. docs/api.md has their meanings."""

    size: int | None = 256
    fit: str = "crop"
    resizer: str = "bilinear"
    encoding: str = "raw"
    quality: int = 90
    channels: int = 3
    preshuffle: bool = False
    preshuffle_seed: int = 0

    def __post_init__(self) -> None:
        check_choice("fit", self.fit, ("crop", "stretch", "short", "long"))
        check_choice("resizer", self.resizer, RESIZERS)
        check_choice("encoding", self.encoding, ("raw", "jpeg"))
        check_bool("preshuffle", self.preshuffle)
        checked = {
            "size": None if self.size is None else check_int("size", self.size, 1, 65500),
            "quality": check_int("quality", self.quality, 1, 100),
            "channels": check_int("channels", self.channels, 1, 3),
            "preshuffle_seed": check_int("seed", self.preshuffle_seed, 0),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.channels == 2:
            raise BenchlibError("channels=2 is not valid. Choices: 1, 3.")

    @property
    def needs_one_shape(self) -> bool:
        return False

    @classmethod
    def without_effect(cls, given: Mapping[str, Any]) -> tuple[str, ...]:
        return () if given.get("encoding") == "jpeg" else ("quality",)

    @classmethod
    def for_source(cls, samples: Samples, given: Mapping[str, Any], **preferred: Any) -> Self:
        if not samples.are_pictures:
            storage = cls(**{"size": None, **given})
            if storage.size or "channels" in given:
                raise BenchlibError(
                    f"The values of {samples.path} are kept bit for bit. Leave out size and channels."
                )
            return storage
        storage = cls(**{"channels": samples.channels, **preferred, **given})
        resizes = (
            "size" in given or samples.are_originals or (storage.needs_one_shape and samples.shapes_differ)
        )
        return storage if resizes else replace(storage, size=None)

    def reads(self, samples: Samples) -> str:
        return describe(self.size, self.encoding) if samples.are_pictures else samples.reads

    def rows(self, count: int) -> np.ndarray:
        return listed_permutation(count, self.preshuffle_seed, 0) if self.preshuffle else np.arange(count)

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

    def loses(self, samples: Samples, image: Image.Image) -> list[str]:
        size, short, long = self.size, min(image.size), max(image.size)
        resized = {
            "crop": short != size,
            "stretch": (short, long) != (size, size),
            "short": short > (size or 0),
            "long": long > (size or 0),
        }
        keeps_bytes = size is None and self.channels == samples.channels and samples.encoded(0) is not None
        losses = {
            "resolution": size and resized[self.fit],
            "edges": size and self.fit == "crop" and short != long,
            "colour": self.channels < samples.channels,
            "JPEG detail": self.encoding == "jpeg" and not keeps_bytes,
        }
        return [name for name, lost in losses.items() if lost]

    def picture_and_original(self, samples: Samples, index: int) -> tuple[Image.Image, bytes | None]:
        """Returns a sample's fitted picture, and its stored bytes if they still give that picture."""
        if self.size is None and self.channels == samples.channels:
            return samples.item_and_bytes(index)
        return self.fitted(samples.image(index)), None

    def jpeg(self, samples: Samples, index: int, *, plain: bool) -> tuple[bytes, Image.Image]:
        """Returns a sample's encoded bytes and its picture. With `size=None` these are the original bytes.

        With `plain`, original bytes are kept only if a bare JPEG decoder reads them rightly.
        """
        image, original = self.picture_and_original(samples, index)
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


def describe(size: int | None, encoding: str) -> str:
    """Returns what a loader reads from such a file: "256-px JPEG"."""
    return f"{f'{size}-px' if size else 'full-size'} {'JPEG' if encoding == 'jpeg' else encoding}"
