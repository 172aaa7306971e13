"""The reference decoder: encoded bytes to an upright 8-bit picture, with Pillow."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from benchlib.errors import BenchlibError
from benchlib.sources import tiff
from benchlib.sources.local_files import open_bytes
from benchlib.sources.turbojpeg import damage_in

MOST_PIXELS = 175_000_000


class BadImage(BenchlibError):
    """One sample cannot be read. `on_error="skip"` leaves out the files that raise this."""


def decode(data: bytes, name: str, *, exif: bool = True, channels: int = 3) -> Image.Image:
    try:
        image: Image.Image = Image.open(io.BytesIO(data))
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if image.format == "TIFF":
            tiff.check_one_picture(image)
            image = tiff.read_levels(data, image) if tiff.needs_own_reader(image) else image
        image.load()
        if exif:
            ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:  # Pillow's plugins raise many kinds on damaged input
        cause = str(error)
        if isinstance(error, Image.DecompressionBombError):
            cause = f"it is over the limit of {MOST_PIXELS // 10**6} megapixels"
        elif isinstance(error, UnidentifiedImageError):
            cause = "it is not a kind of image that Pillow reads" if data else "it is empty"
        raise BadImage(f"Cannot decode {name}: {cause}. Replace or remove it.") from error
    if image.mode.startswith("I"):  # `convert` would clip 16-bit gray instead of scaling it
        levels = np.asarray(image)
        if levels.min() < 0 or levels.max() > 65535:
            raise BadImage(
                f"Cannot decode {name}: it has values below 0 or above 65,535, so their range is unknown. "
                "Save it as unsigned 8-bit or 16-bit."
            )
        image = Image.fromarray(np.rint(levels / 257).astype(np.uint8))
    elif image.mode == "F":
        raise BadImage(f"Cannot decode {name}: its pixels are floats of unknown range. Save it as 8-bit.")
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # going straight to RGB warns
    return with_channels(image, channels)


def decode_if_plain(data: bytes | None, *, exif: bool) -> np.ndarray | None:
    """Pillow's RGB pixels for a whole, plain JPEG, sooner and without the GIL. None for anything else."""
    import imagecodecs

    with suppress(Exception):  # `decode` will say what is wrong
        if data and data.endswith(b"\xff\xd9") and is_plain_jpeg(data, exif=exif):
            return imagecodecs.jpeg8_decode(data, outcolorspace="RGB")
    return None


def check_intact(data: bytes | None, name: str) -> None:
    """Refuses a JPEG with a damaged bit stream, which `decode` lets through. It needs libjpeg-turbo 3."""
    if data and (damage := damage_in(data)):
        raise BadImage(f"Cannot decode {name}: {damage}. Replace or remove it.")


def has_16_bits(path: str) -> bool:
    """By its header. Pillow calls 16-bit colour RGB, and only the way that it unpacks it tells."""
    with open_bytes(path) as file, Image.open(file) as image:
        return image.mode.startswith("I") or any(";16" in str(tile.args) for tile in image.tile)


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def to_array(image: Image.Image) -> np.ndarray:
    """The pixels as (H, W, C), also for gray."""
    return np.asarray(image).reshape(image.height, image.width, -1)


def from_array(pixels: np.ndarray) -> Image.Image:
    """The inverse of `to_array`."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def is_plain_jpeg(data: bytes, *, exif: bool) -> bool:
    """Whether a bare JPEG decoder, which knows neither CMYK nor EXIF, gives the right picture."""
    with Image.open(io.BytesIO(data)) as image:
        upright = not exif or image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        small = image.width * image.height <= MOST_PIXELS
        return image.format == "JPEG" and image.mode in ("RGB", "L") and upright and small
