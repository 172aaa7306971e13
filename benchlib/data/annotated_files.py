"""What the formats share whose annotations name image files."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.data.annotations.cells import Annotations
from benchlib.data.columns import Columns
from benchlib.data.image_files import ImageFiles
from benchlib.data.listing import Listing
from benchlib.data.options import SourceOptions
from benchlib.data.remote.path import is_remote
from benchlib.data.targets import Targets


def stamp_of_files(files: Sequence[str]) -> str:
    """Returns what changes whenever one of the files is written, made or deleted."""
    states = np.zeros((len(files), 3), np.int64)
    for row, file in zip(states, files, strict=True):
        with suppress(OSError):
            status = os.stat(file)
            row[:] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return digest("\0".join(files), states)


def _are_absent(root: Path, names: Sequence[str]) -> np.ndarray:
    @cache
    def names_in(folder: str) -> set[str]:
        with suppress(OSError, ValueError):
            return set(os.listdir(root / folder))
        return set()

    if is_remote(root):  # each is named when it is fetched
        return np.zeros(len(names), bool)
    places = (name.rpartition("/") for name in names)
    return np.array([name not in names_in(folder + slash) for folder, slash, name in places])


def listing_of_files(
    where: Path, root: Path, names: Sequence[str], annotations: Annotations | None, options: SourceOptions
) -> Listing:
    """Lists the images below `root` that the annotations at `where` are for."""
    for name in ("x", "y", "group", "columns"):
        if getattr(options, name) is not None:
            raise BenchlibError(f"{name}= chooses a column, and {where} has none. Leave it out.")
    files = ImageFiles.named(
        root, names, Targets.unlabelled(len(names)), exif=options.exif, bits=options.bits
    )
    return Listing(
        files,
        Columns(str(where), row_name=files.name),
        lacks_image=_are_absent(root, names),
        describe_lack=lambda row: f"{where} names {names[row]}, which is not in {root}",
        annotations=annotations,
    )
