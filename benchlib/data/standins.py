"""Keeps files that DALI mishandles away from it.

DALI can crash the process on a file that it cannot decode, and delivers a truncated JPEG padded with gray.
So each file's header and end are checked once. A bad file is refused by name, and a good one of a kind that
DALI lacks, such as GIF, gets a PNG to stand in for it.
"""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock
from PIL import ExifTags, Image

from benchlib.data.decode import MOST_PIXELS
from benchlib.data.folder import ImageFiles
from benchlib.parallel import ordered_map, spans
from benchlib.progress import Bar
from benchlib.system import atomic, cache_dir, usable_cores

_FILES_PER_TASK = 1024
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_OTHER_KINDS = ("BMP", "TIFF", "WEBP", "PPM")


def _look(name: str, exif: bool) -> tuple[bool, bool]:
    """Whether DALI gives the right picture for this kind of file, and whether the file ends as it should."""
    with suppress(Exception), open(name, "rb") as file:  # whatever is wrong, a full decode will name it
        name.encode()  # DALI takes only names that are valid UTF-8
        image = Image.open(file)
        if image.width * image.height > MOST_PIXELS:
            return False, False
        kind = image.format or ""
        if kind in ("JPEG", "MPO"):
            suits = True
        else:
            # Pillow decodes a whole PNG to look for a late EXIF tag, unless asked through the base class.
            turned = exif and Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) != 1
            suits = not turned and (kind == "PNG" or (kind in _OTHER_KINDS and image.mode in ("RGB", "L")))
        file.seek(-8, os.SEEK_END)
        return suits, kind in _ENDINGS and file.read().endswith(_ENDINGS[kind])
    return False, False


def _check_some(files: ImageFiles, folder: Path, indices: range) -> int:
    for index in indices:
        suits, complete = _look(files.name(index), files.exif)
        if not (suits and complete):
            image = files.image(index)
            if not suits:
                image.info.clear()
                image.save(folder / f"{index}.png", compress_level=1)
    return len(indices)


def standins(files: ImageFiles) -> dict[int, str]:
    """The path to read instead, for each sample that needs one."""
    folder = cache_dir("standins") / files.stamp
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            tasks = spans(len(files), _FILES_PER_TASK)
            with atomic(folder) as unfinished, Bar("Checking files", len(files)) as bar:
                unfinished.mkdir()
                work = partial(_check_some, files, unfinished)
                for count in ordered_map(work, tasks, min(usable_cores(), len(tasks))):
                    bar.update(count)
    return {int(path.stem): str(path) for path in folder.iterdir()}
