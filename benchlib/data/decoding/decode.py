"""The reference decoder: encoded bytes to an upright 8-bit picture, with Pillow."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from benchlib.base.errors import BadImage, BenchlibError
from benchlib.data.decoding import tiff
from benchlib.data.decoding.cut_jpeg import is_cut, may_be_cut
from benchlib.data.decoding.depth import AS_PILLOW, is_deep, levels_of, to_8_bits
from benchlib.data.decoding.turbojpeg import damage_in
from benchlib.data.limits import MOST_PIXELS

HEIF_EXTENSIONS = (".heic", ".heif", ".hif")


def reads_heif() -> bool:
    return find_spec("pillow_heif") is not None


def webp_sides(data: bytes) -> tuple[int, int]:
    """Returns the width and height in a WebP's header. Decoders reserve their memory before they tell."""
    if data[12:16] == b"VP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if data[12:16] == b"VP8L":
        sides = int.from_bytes(data[21:25], "little")
        return (sides & 0x3FFF) + 1, (sides >> 14 & 0x3FFF) + 1
    return int.from_bytes(data[26:28], "little") & 0x3FFF, int.from_bytes(data[28:30], "little") & 0x3FFF


def open_image(data: bytes) -> Image.Image:
    """Returns the image with only its header read. It raises what Pillow does."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP" and math.prod(webp_sides(data)) > MOST_PIXELS:
        raise Image.DecompressionBombError
    image: Image.Image
    try:
        image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        if data[4:8] != b"ftyp":
            raise
        if not reads_heif():
            raise ValueError("HEIC needs another package. To get it: pip install pillow-heif") from None
        from pillow_heif import HeifImageFile

        image = HeifImageFile(io.BytesIO(data))
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    return image


@contextmanager
def naming_errors(name: str, data: bytes) -> Iterator[None]:
    """Turns any failure to decode into a `BadImage`."""
    try:
        yield
    except BenchlibError:
        raise
    except Exception as error:  # Pillow's plugins raise many kinds on damaged input
        cause = str(error)
        if isinstance(error, Image.DecompressionBombError):
            cause = f"it is over the limit of {MOST_PIXELS // 10**6} megapixels"
        elif isinstance(error, UnidentifiedImageError):
            cause = "it is not a kind of image that Pillow reads" if data else "it is empty"
        raise BadImage(f"Cannot decode {name}: {cause}. Replace or remove it.") from error


def _from_deep(data: bytes, image: Image.Image, name: str, bits: int | None) -> Image.Image:
    levels = levels_of(data, image)
    if levels.values.min() < 0 or levels.values.max() > 65535:
        raise BadImage(
            f"Cannot decode {name}: it has values below 0 or above 65,535, so their range is unknown. "
            "Save it as unsigned 8-bit or 16-bit."
        )
    picture = to_8_bits(levels, bits, name)
    picture.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return picture


def decode(
    data: bytes, name: str, *, exif: bool = True, channels: int = 3, bits: int | None = None
) -> Image.Image:
    """Returns the picture in an image file's bytes. `name` is what errors call it."""
    with naming_errors(name, data):
        image = open_image(data)
        if image.format == "TIFF" and bits != AS_PILLOW:
            tiff.check_one_picture(image)
            exif = True  # Pillow turns any TIFF upright
        if is_deep(image) and bits != AS_PILLOW:
            image = _from_deep(data, image, name, bits)
        image.load()
        if image.format in ("JPEG", "MPO") and is_cut(data, image):
            raise ValueError("part of its data is missing")
        if exif:
            ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" and bits != AS_PILLOW:
        raise BadImage(f"Cannot decode {name}: its pixels are floats of unknown range. Save it as 8-bit.")
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # going straight to RGB warns
    return with_channels(image, channels)


def decode_if_plain(data: bytes | None, *, exif: bool) -> np.ndarray | None:
    """Returns Pillow's RGB pixels of a whole, plain JPEG, sooner and without the GIL.

    None for anything else.
    """
    import imagecodecs

    with suppress(Exception):  # `decode` will say what is wrong
        if data and data.endswith(b"\xff\xd9") and is_plain_jpeg(data, exif=exif):
            pixels = imagecodecs.jpeg8_decode(data, outcolorspace="RGB")
            return None if may_be_cut(data, pixels[-1, -1]) else pixels
    return None


def check_intact(data: bytes | None, name: str) -> None:
    """Refuses a JPEG with a damaged bit stream, which `decode` lets through. It needs libjpeg-turbo 3."""
    if data and (damage := damage_in(data)):
        raise BadImage(f"Cannot decode {name}: {damage}. Replace or remove it.")


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def to_array(image: Image.Image) -> np.ndarray:
    """Returns the pixels as (H, W, C), also for gray."""
    return np.asarray(image).reshape(image.height, image.width, -1)


def from_array(pixels: np.ndarray) -> Image.Image:
    """Returns the picture that has these (H, W, C) pixels."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def is_plain_jpeg(data: bytes, *, exif: bool) -> bool:
    """Returns whether a bare JPEG decoder, which knows neither CMYK nor EXIF, gives the right picture."""
    with open_image(data) as image:
        upright = not exif or image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        return image.format == "JPEG" and image.mode in ("RGB", "L") and upright
