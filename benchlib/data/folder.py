"""Lists the image files in a tree of folders."""

import os
import warnings
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchlib.base.errors import BenchlibError, listed
from benchlib.base.progress import Bar
from benchlib.data.columns import Columns
from benchlib.data.decoding import decode
from benchlib.data.decoding.decode import HEIF_EXTENSIONS
from benchlib.data.image_files import ImageFiles
from benchlib.data.listing import Folder, Folders, Listing
from benchlib.data.local_files import open_bytes
from benchlib.data.options import SourceOptions
from benchlib.data.remote.path import RemotePath

_USUAL_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")
_NEWER_EXTENSIONS = (*HEIF_EXTENSIONS, ".avif", ".jxl")  # images, whether or not Pillow can decode them here
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_USUAL_COMPANIONS = (".txt", ".json", ".xml", ".md", ".npy", ".h5")
_FILES_SNIFFED = 50  # of each extension that says no image
# Pillow recognises these, but has no decoder of its own for them.
_UNREADABLE_KINDS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
_TABLES = (".csv", ".tsv", ".parquet", ".jsonl", ".xlsx")


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def visible_entries(folder: Any) -> list[Any]:
    """Returns a folder's entries by name. Each has a `name` and `is_dir()`."""
    try:
        with nullcontext(folder.iterdir()) if isinstance(folder, RemotePath) else os.scandir(folder) as found:
            visible: list[Any] = [entry for entry in found if is_visible(entry.name)]
    except OSError as error:
        raise BenchlibError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


@cache
def _pillow_extensions() -> tuple[str, ...]:
    """Leaves out those of other packages' plugins, which a worker process might not have imported."""
    return tuple(
        extension
        for extension, kind in Image.registered_extensions().items()
        if kind == "MPO"
        or (
            kind in Image.OPEN
            and Image.OPEN[kind][0].__module__.startswith("PIL.")
            and kind not in _UNREADABLE_KINDS
        )
    )


def has_image_extension(name: str) -> bool:
    name = name.lower()
    return name.endswith(_USUAL_EXTENSIONS) or name.endswith((*_NEWER_EXTENSIONS, *_pillow_extensions()))


@dataclass(frozen=True)
class Contents:
    """The names in one folder, sorted."""

    folders: list[str]
    images: list[str]
    others: list[str]

    @property
    def tables(self) -> list[str]:
        return [name for name in self.others if name.lower().endswith(_TABLES)]


def contents_of(folder: Path) -> Contents:
    contents = Contents([], [], [])
    for entry in visible_entries(folder):
        if _is_folder(entry):
            contents.folders.append(entry.name)
        else:
            (contents.images if has_image_extension(entry.name) else contents.others).append(entry.name)
    return contents


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in visible_entries(folder) if _is_folder(entry)]


def walk(root: Path) -> Iterator[tuple[Folder, Contents]]:
    """Yields `root` and each folder below it. A link back to a folder above is not followed."""
    waiting: list[tuple[Folder, frozenset[Path]]] = [((), frozenset(root.resolve().parents))]
    while waiting:
        path, above = waiting.pop()
        folder = root / "/".join(path)
        if (real := folder.resolve()) not in above:
            contents = contents_of(folder)
            yield path, contents
            waiting += [((*path, name), above | {real}) for name in reversed(contents.folders)]


def has_images(folder: Path) -> bool:
    return any(contents.images for _, contents in walk(folder))


def _files_text(counts: Counter[str]) -> str:
    kinds = ", ".join(f"{count:,} with {extension}" for extension, count in counts.most_common(5))
    return f"{counts.total():,} other file{'s' * (counts.total() > 1)} ({kinds})"


def _tables_nearby(folder: Path, contents: Contents, source: Path) -> str:
    tables = [str(folder / name) for name in contents.tables]
    if source != folder:
        tables += [str(source / name) for name in contents_of(source).tables]
    return f" The labels may be in {listed(tables, 3)}. If so, give that as the source." if tables else ""


def _is_an_image(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with open_bytes(path) as file:
                start = file.read(12)
            return start.startswith(_IMAGE_SIGNATURES) or start[8:] == b"WEBP"
    return False


def _count_others(folder: Path, contents: Contents, counts: Counter[str], on_error: str) -> None:
    """Counts the files that are passed over. Refuses an image, unless it shares a listed one's name."""
    stems = {name.partition(".")[0] for name in contents.images} if contents.others else set()
    for name in contents.others:
        extension = os.path.splitext(name)[1].lower() or "no extension"
        counts[extension] += 1
        is_sniffed = counts[extension] <= _FILES_SNIFFED and name.partition(".")[0] not in stems
        is_sniffed = is_sniffed and not extension.endswith((*_TABLES, *_USUAL_COMPANIONS))
        if on_error == "raise" and is_sniffed and _is_an_image(folder / name):
            raise BenchlibError(
                f"{folder / name} is an image, but its name does not say so. Give it an extension such as "
                ".jpg, or leave out such files with on_error='skip'."
            )


def _refuse_heif(folder: Path, contents: Contents) -> None:
    for name in contents.images:
        if name.lower().endswith(HEIF_EXTENSIONS):
            raise BenchlibError(
                f"{folder / name} needs another package. To get it: pip install pillow-heif. Or leave out "
                "such files with on_error='skip'."
            )


def list_folder(root: Path, options: SourceOptions, source: Path) -> Listing:
    """Lists every image below `root`, which is the user's `source` or one of its splits."""
    if isinstance(root, RemotePath):
        root.list_all()
    paths: list[Folder] = []
    reads_heif = decode.reads_heif()
    counts, others, advice = array("q"), Counter[str](), ""

    def names() -> Iterator[str]:
        nonlocal advice
        with Bar("Scanning", None, " files") as bar:
            for path, contents in walk(root):
                paths.append(path)
                counts.append(len(contents.images))
                if not path:
                    advice = _tables_nearby(root, contents, source)
                if path or options.unlabelled:
                    _count_others(root / "/".join(path), contents, others, options.on_error)
                if options.on_error == "raise" and not reads_heif:
                    _refuse_heif(root / "/".join(path), contents)
                bar.update(len(contents.images))
                prefix = "".join(name + "/" for name in path)
                yield from (prefix + name for name in contents.images)

    files = ImageFiles(root, names(), exif=options.exif, bits=options.bits)
    if not len(files):
        passed_over = f", only {_files_text(others)}" if others else ""
        raise BenchlibError(
            f"Cannot load {root}: it holds no images{passed_over}.{advice} Put images in one folder per "
            f"class, as in {root.name}/cat/1.jpg."
        )
    if others:
        warnings.warn(f"Taking the images in {root}, and passing over {_files_text(others)}.", stacklevel=2)
    folders = Folders(paths, np.repeat(np.arange(len(paths)), counts), is_tree=True)
    return Listing(files, Columns(str(root), advice=advice), options.y, folders)


def list_class_folders(root: Path) -> Listing:
    """Lists only the folders of `root`, down to the first level that has several. It reads few of them."""
    paths: list[Folder] = []
    path: Folder = ()
    while True:
        contents = contents_of(root / "/".join(path))
        below = [(*path, name) for name in contents.folders]
        used = (one for one in below if has_images(root / "/".join(one)))
        first, second = next(used, None), next(used, None)
        if first is None or second is not None or (path and contents.images):
            holding = below if second and not (path and contents.images) else [path]
            folders = Folders([*holding, *paths], np.arange(len(holding)), is_tree=True)
            return Listing(None, Columns(str(root)), folders=folders)
        paths, path = [*paths, *below], first
