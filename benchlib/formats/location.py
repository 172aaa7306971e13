"""What kind of thing a user calls a source, and where it is."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from benchlib.cache import cache_dir
from benchlib.errors import BenchlibError
from benchlib.formats.files import FILES
from benchlib.formats.format import Format
from benchlib.formats.litdata import LITDATA
from benchlib.formats.parquet import PARQUET, holds_images
from benchlib.formats.table import FORMATS, format_by_suffix, known_suffixes
from benchlib.sources import tables
from benchlib.sources.catalogue import DATASETS, dataset_info
from benchlib.sources.datasets import OPAQUE, image_folder_in, is_dataset
from benchlib.sources.demo import demo_folder
from benchlib.sources.folder import has_image_extension, visible_entries
from benchlib.sources.local_files import open_bytes
from benchlib.sources.options import SPLIT_NAMES
from benchlib.sources.remote.address import is_url
from benchlib.sources.remote.path import RemotePath, is_remote
from benchlib.sources.samples import ARRAYS

Source = str | os.PathLike[str]
_MOST_IN_BRACES = 1_000_000


@dataclass(frozen=True)
class Location:
    path: Path  # for a named dataset, its root
    format: str  # a key of FORMATS, or ARRAYS
    name: str  # what results call it
    dataset: str | None = None  # a key of DATASETS
    given: Any = field(default=None, compare=False)  # the user's own Dataset
    given_id: int = 0
    files: tuple[Path, ...] = ()  # where it is a pattern, a list, or a folder of shards
    table: Any = field(default=None, compare=False)  # a file or DataFrame that names the images
    table_id: object = None
    root: Path | None = None  # of those images, if it was given

    @property
    def is_remote(self) -> bool:
        """Whether its images are, which its table need not be."""
        return any(map(is_remote, [self.root or self.path, *self.files]))


def as_path(name: str, value: object) -> Path:
    if is_remote(value):
        return cast(Path, value)
    if is_url(value):
        raise BenchlibError(f"{name} cannot be a URL. Give a path on this machine.")
    if not isinstance(value, str | os.PathLike) or value == "":
        raise BenchlibError(f"{name}={value!r} is not valid. Give a path.")
    return Path(value).expanduser().absolute()


def is_plain_source(source: object) -> bool:
    """Not a Dataset or a loader."""
    paths = source if isinstance(source, list | tuple) and source else [source]
    return tables.is_frame(source) or all(isinstance(path, str | os.PathLike | RemotePath) for path in paths)


def _without_braces(pattern: str) -> Iterator[str]:
    """WebDataset's `{000..012}`."""
    if not (found := re.search(r"\{(\d+)\.\.(\d+)\}", pattern)):
        yield pattern
        return
    for number in range(int(found[1]), min(int(found[2]) + 1, int(found[1]) + _MOST_IN_BRACES)):
        yield from _without_braces(
            f"{pattern[: found.start()]}{number:0{len(found[1])}}{pattern[found.end() :]}"
        )


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda p: [int(s) if s.isdecimal() else s for s in re.split(r"(\d+)", str(p))])


def _exists(path: Path) -> bool:
    return path.exists() if is_remote(path) else os.path.lexists(path)


def _glob(pattern: Any) -> Iterable[Path]:
    if not re.search(r"[*?[]", str(pattern)) or _exists(pattern):
        return ()
    return pattern.matches() if is_remote(pattern) else map(Path, glob.glob(str(pattern), recursive=True))


def _files_matching(path: Path) -> Iterator[Path]:
    for pattern in [path] if _exists(path) else [path / name for name in _without_braces(str(path))]:
        for file in _in_natural_order(_glob(pattern)) or [pattern]:
            try:
                open_bytes(file).close()
            except OSError as error:
                raise BenchlibError(
                    f"Cannot open the source {file}: {error.strerror}. Give a folder of class folders, a "
                    "table, "
                    f"a file ({known_suffixes()}), 'demo' or one of: {', '.join(DATASETS)}."
                ) from error
            yield file


def _shards_in(folder: Path, depth: int = 2) -> list[Path] | None:
    """None if it has images, or folders that are not for shards."""
    shards = []
    for entry in visible_entries(folder):
        if entry.is_dir():
            below = (
                _shards_in(folder / entry.name, depth - 1)
                if depth and entry.name.lower() in ("data", *SPLIT_NAMES)
                else None
            )
            if below is None:
                return None
            shards += below
        elif has_image_extension(entry.name):
            return None
        elif (format := format_by_suffix(Path(entry.name))) and format.open_shards:
            shards.append(folder / entry.name)
    return _in_natural_order(shards)


def _format_of(path: Path) -> Format | None:
    """None for a table that names image files."""
    recognised = (format for format in FORMATS.values() if format.recognises and format.recognises(path))
    format = format_by_suffix(path) or next(recognised, None)
    if (format is None and path.suffix.lower() in tables.SUFFIXES) or (
        format is PARQUET and not holds_images(path)
    ):
        return None
    if format is None:
        raise BenchlibError(
            f"{path} is in none of the formats that benchlib reads ({known_suffixes()}, netCDF-4, or a table "
            "in "
            f"{', '.join(tables.SUFFIXES)}). For images, give their dataset's folder."
        )
    return format


def _of_files(path: Path, files: Sequence[Path], root: Path | None) -> Location:
    if len(set(files)) < len(files) or len({file.suffix.lower() for file in files}) > 1:
        raise BenchlibError(f"The files of {path} are of several kinds, or one comes twice. Name others.")
    format, whole = _format_of(files[0]), files[0].resolve() if list(files) == [path] else None
    if format is None:
        if len(files) > 1:
            raise BenchlibError(f"{path} is several tables. Give one, or join them with pandas.concat.")
        return Location(files[0], FILES.name, files[0].name, table=files[0], root=root)
    if root is not None:
        raise BenchlibError(
            f"root= is for a dataset's name or a table, and {path} holds its images. Leave it out."
        )
    return (
        Location(whole, format.name, whole.name)
        if whole
        else Location(path, format.name, path.name, files=tuple(files))
    )


def _of_dataset(dataset: Any, root: Source | None) -> Location:
    if root is not None:
        raise BenchlibError("root= is for a dataset's name, and a Dataset knows where it is. Leave it out.")
    inner, kind = image_folder_in(dataset), type(dataset).__name__
    path = Path(kind) if inner is None else Path(inner.root).absolute()
    return Location(path, OPAQUE if inner is None else FILES.name, path.name, None, dataset, id(dataset))


def locate(source: Any, root: Source | None = None) -> Location:
    """Without `root`, a file or folder that has a dataset's name is taken for itself."""
    if isinstance(source, Location):
        return source
    if is_dataset(source):
        return _of_dataset(source, root)
    folder = None if root is None else as_path("root", root).resolve()
    if tables.is_frame(source):
        return Location(
            folder or Path.cwd(), FILES.name, "DataFrame", table=source, table_id=id(source), root=folder
        )
    if isinstance(source, list | tuple) and source:
        paths = [as_path("source", one) for one in source]
        return _of_files(paths[0], [file for path in paths for file in _files_matching(path)], folder)
    named = isinstance(source, str) and source.lower() in DATASETS and not os.path.lexists(source)
    if named or (folder and not as_path("source", source).suffix):
        if is_remote(folder) or is_remote(source):
            raise BenchlibError("With a URL, root= is for a table. Give the URL of the data as the source.")
        name = dataset_info(str(source)).name.lower()
        return Location(
            folder or cache_dir("datasets"), FILES.name if name == "imagenet" else ARRAYS, name, name
        )
    if source == "demo":
        return Location(demo_folder(), FILES.name, "demo")
    path = as_path("source", source)
    if not (path.is_dir() if is_remote(path) else os.path.isdir(path)):
        return _of_files(path, list(_files_matching(path)), folder)
    if (path := path.resolve()).suffix in LITDATA.suffixes:
        return Location(path, LITDATA.name, path.name, files=(path,))
    if (shards := _shards_in(path)) and _format_of(shards[0]):
        return _of_files(path, shards, folder)
    return Location(path, FILES.name, path.name)
