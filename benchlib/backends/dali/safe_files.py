"""Gives DALI only the kinds of file that it is known to read as Pillow does.

DALI can crash the process on a file that it cannot decode, and delivers a truncated JPEG padded with gray.
So each file is checked once. A bad file is refused by name, and a good one of any other
kind gets a PNG to stand in for it.
"""

import io
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.parallel import over_spans
from benchlib.data.decoding.cut_jpeg import may_be_cut
from benchlib.data.decoding.decode import open_image
from benchlib.data.decoding.depth import is_deep
from benchlib.data.image_files import ImageFiles

_FILES_PER_TASK = 1024
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_RULES_VERSION = 3  # raise it with any change to what DALI is given: it names the folder in the cache
_TAIL_BYTES = 1 << 14
_KNOWN_FRAMES = {0xC0, 0xC1, 0xC2, 0xC9}  # baseline, extended, progressive, arithmetic
_ORIENTATION_AS_SHORT = (b"\x01\x12\x00\x03", b"\x12\x01\x03\x00")
_LATE_TAGS = (b"eXIf", b"tiff:Orientation", b"Raw profile type exif")


def _jpeg_header_is_tidy(file: BinaryIO) -> bool:
    """Returns whether a JPEG has a known coding, and no stray bytes between its header's segments."""
    file.seek(2)
    markers = set[int]()
    while len(head := file.read(4)) == 4 and head[0] == 0xFF and head[1] != 0xFF:
        if head[1] == 0xDA:
            return bool(markers & _KNOWN_FRAMES)
        markers.add(head[1])
        file.seek(max(0, int.from_bytes(head[2:]) - 2), os.SEEK_CUR)
    return False


def _is_known(image: Any, file: BinaryIO, tail: bytes, exif: bool) -> bool:
    # Pillow decodes a whole PNG to look for a late tag, unless asked through the base class.
    upright = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) == 1
    if image.format in ("JPEG", "MPO"):  # DALI heeds EXIF, but not XMP
        in_exif = any(entry in image.info.get("exif", b"") for entry in _ORIENTATION_AS_SHORT)
        return (upright or in_exif or not exif) and _jpeg_header_is_tidy(file)
    if not upright or is_deep(image):
        return False
    if image.format == "PNG":
        return not any(tag in tail for tag in _LATE_TAGS)
    if image.mode not in ("RGB", "L"):
        return False
    if image.format == "WEBP":
        return not image.is_animated
    tile = image.tile[0]
    bytes_as_they_are = (tile.args if isinstance(tile.args, str) else tile.args[0]) in ("RGB", "BGR", "L")
    if image.format == "TIFF":
        lossless = image.info["compression"] in ("raw", "tiff_lzw", "tiff_adobe_deflate", "packbits")
        return bytes_as_they_are and lossless
    return image.format in ("BMP", "PPM") and tile.codec_name == "raw" and bytes_as_they_are


def _look(files: ImageFiles, index: int) -> tuple[bool, bool]:
    """Returns whether DALI gives the right picture for this kind of file, and whether it looks whole."""
    with suppress(Exception):  # whatever is wrong, a full decode will name it
        files.name(index).encode()  # DALI takes only names that are valid UTF-8
        image = open_image(data := files.encoded(index))
        suits = _is_known(image, io.BytesIO(data), data[-_TAIL_BYTES:], files.exif)
        if image.format not in _ENDINGS or not data.endswith(_ENDINGS[image.format]):
            return suits, False
        if image.format == "PNG":
            return suits, True
        image.draft(None, (1, 1))
        return suits, not may_be_cut(data, np.asarray(image)[-1, -1])
    return False, False


def _check_some(files: ImageFiles, folder: Path, indices: range) -> None:
    for index in indices:
        suits, complete = _look(files, index)
        if not (suits and complete):
            image = files.image(index)
            if not suits:
                image.info.clear()
                image.save(folder / f"{index}.png", compress_level=1)


def standins(files: ImageFiles) -> dict[int, str]:
    """Returns the path of a copy to read, for each sample whose own file DALI might misread."""

    def build(folder: Path) -> None:
        folder.mkdir()
        over_spans(partial(_check_some, files, folder), len(files), _FILES_PER_TASK, "Checking files")

    folder = derived(
        cache_dir("standins") / digest(_RULES_VERSION, files.stamp), build, source=str(files.path)
    ).path
    return {int(path.stem): str(path) for path in folder.iterdir()}


def filler() -> str:
    """Returns the path of an image that costs next to nothing to decode."""
    picture = Image.new("RGB", (8, 8))
    return str(derived(cache_dir("probes") / "filler.bmp", lambda dest: picture.save(dest, "BMP")).path)
