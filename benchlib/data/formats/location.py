"""What kind of thing a user calls a source, and where it is."""

import glob
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, cast

from benchlib.base.cache import cache_dir
from benchlib.base.errors import BenchlibError, listed
from benchlib.data import tables
from benchlib.data.datasets import OPAQUE, image_folder_in, is_dataset
from benchlib.data.folder import walk
from benchlib.data.formats.coco import COCO, is_coco
from benchlib.data.formats.files import FILES
from benchlib.data.formats.format import Format
from benchlib.data.formats.hugging_face import ARROW, is_plain_dataset, is_saved_dataset
from benchlib.data.formats.litdata import LITDATA
from benchlib.data.formats.outputs import restore_earlier_shards
from benchlib.data.formats.parquet import PARQUET
from benchlib.data.formats.parquet_file import holds_images
from benchlib.data.formats.table import FORMATS, format_by_suffix, known_suffixes
from benchlib.data.formats.tar import TAR
from benchlib.data.formats.voc import VOC, is_voc
from benchlib.data.formats.yolo import USUAL_NAME, YOLO, is_yolo
from benchlib.data.limits import MOST_FILES_IN_BRACES
from benchlib.data.local_files import open_bytes
from benchlib.data.meaning.parts import with_sides
from benchlib.data.named.catalogue import DATASETS, dataset_info
from benchlib.data.named.demo import demo_folder
from benchlib.data.remote.address import NUMBER_RANGE, is_url
from benchlib.data.remote.path import RemotePath, is_remote, look_up_together
from benchlib.data.samples import ARRAYS
from benchlib.data.split_words import sides_in

Source = str | os.PathLike[str]
# A repository of shards may have a few pictures for its readme, at its top or in such a folder.
_FOR_ILLUSTRATIONS = ("assets", "docs", "figures", "figs", "media", "static")
_MOST_ILLUSTRATIONS = 8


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
    is_list: bool = False  # of files, each of which the user named
    layout: str = ""  # COCO, YOLO or VOC, whose annotations name the images

    @property
    def is_frame(self) -> bool:
        """Whether it is a table in memory without named splits, whose rows the user chose."""
        return self.table_id is not None and not isinstance(self.table, dict)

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


def is_in_memory(source: object) -> bool:
    """Returns True for a DataFrame, and for a Hugging Face dataset that is read like a table."""
    return tables.is_frame(source) or is_plain_dataset(source)


def is_plain_source(source: object) -> bool:
    """Returns True for paths and tables, and False for a Dataset or a loader."""
    paths = source if isinstance(source, list | tuple) and source else [source]
    return is_in_memory(source) or all(isinstance(path, str | os.PathLike | RemotePath) for path in paths)


def runs_as_dataset(source: Any, options: Mapping[str, Any]) -> bool:
    """Returns True for a PyTorch Dataset. Hugging Face's plain one needs a `collate_fn` to be one."""
    if is_plain_dataset(source):
        return is_dataset(source) and (
            options.get("collate_fn") is not None or options.get("batch_size", 1) is None
        )
    return is_dataset(source)


def _without_braces(pattern: str) -> Iterator[str]:
    """Yields the names that WebDataset's `{000..012}` stands for."""
    texts, ranges = NUMBER_RANGE.split(pattern)[::3], NUMBER_RANGE.findall(pattern)
    if not 0 < (count := math.prod(max(0, int(b) - int(a) + 1) for a, b in ranges)) <= MOST_FILES_IN_BRACES:
        raise BenchlibError(
            f"{pattern} stands for {count:,} files. Give ranges for 1 to {MOST_FILES_IN_BRACES:,}."
        )
    for numbers in product(*([f"{n:0{len(a)}}" for n in range(int(a), int(b) + 1)] for a, b in ranges)):
        yield "".join(text + number for text, number in zip(texts, (*numbers, ""), strict=True))


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda p: [int(s) if s.isdecimal() else s for s in re.split(r"(\d+)", str(p))])


def _exists(path: Path) -> bool:
    """Returns False for a remote range of names, which a server without listings would refuse."""
    if is_remote(path):
        return not NUMBER_RANGE.search(str(path)) and path.exists()
    return os.path.lexists(path)


def _check_opens(file: Path) -> None:
    try:
        open_bytes(file).close()
    except OSError as error:
        raise BenchlibError(
            f"Cannot open the source {file}: {error.strerror}. Give a folder of class folders, a table, "
            f"a file ({known_suffixes()}), 'demo' or one of: {', '.join(DATASETS)}."
        ) from error


def _glob(pattern: Any) -> Iterable[Path]:
    if not re.search(r"[*?[]", str(pattern)) or _exists(pattern):
        return ()
    return pattern.matches() if is_remote(pattern) else map(Path, glob.glob(str(pattern), recursive=True))


def _files_matching(path: Path) -> list[Path]:
    """Returns the files that a path or a pattern stands for. Of remote ones, only the first is looked up."""
    if not is_remote(path) and path.suffix.lower() in (*TAR.suffixes, *PARQUET.suffixes):
        for folder in [path.parent, *_glob(path.parent)]:
            restore_earlier_shards(folder)
    patterns = [path] if _exists(path) else [path / name for name in _without_braces(str(path))]
    files = [file for pattern in patterns for file in _in_natural_order(_glob(pattern)) or [pattern]]
    for file in files[:1] if is_remote(path) else files:
        _check_opens(file)
    return files


def _data_files_in(folder: Path) -> list[Path]:
    """Returns the shards in a folder, or its HDF5 and beton files for each split."""
    files: list[Path] = []
    pictures = 0
    for path, contents in walk(folder):
        if contents.images:
            pictures += len(contents.images)
            illustrates = not path or path[0].lower() in _FOR_ILLUSTRATIONS
            if pictures > _MOST_ILLUSTRATIONS or not illustrates:
                return []
        files += [
            folder / "/".join((*path, name)) for name in contents.others if format_by_suffix(Path(name))
        ]
    # img2dataset puts a Parquet table beside each tar, and a table may name the images of a folder.
    shards = [file for file in files if file.suffix.lower() in TAR.suffixes]
    shards = shards or [file for file in files if file.suffix.lower() in PARQUET.suffixes]
    homes = {shard.parent for shard in shards if not is_remote(shard)}
    if sum(map(restore_earlier_shards, homes)):
        return _data_files_in(folder)
    if shards and _format_of(shards[0]):
        _refuse_several_datasets(folder, shards)
        return _in_natural_order(shards)
    of_splits = files and not pictures and all(part.side for part in with_sides(files))
    return _in_natural_order(files) if of_splits and _format_of(files[0]) else []


def _refuse_several_datasets(folder: Path, shards: Sequence[Path]) -> None:
    """Refuses a folder that holds several datasets.

    A Hugging Face repository has a folder for each of its configurations, each with its own splits.
    """
    homes = {
        "/".join(name for name in path.parts[:-1] if not sides_in(name))
        for path in (shard.relative_to(folder) for shard in shards)
        if "train" in sides_in(str(path))
    }
    if len(homes) > 1:
        raise BenchlibError(
            f"{folder} has a training split in each of {listed(sorted(homes))}. Give one of them."
        )


def _format_of(path: Path) -> Format | None:
    """Returns a file's format, or None for a table that names image files."""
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
    if len(files) == 1 and not is_remote(files[0]) and (is_coco(files[0]) or is_yolo(files[0])):
        return Location(
            files[0], FILES.name, files[0].name, root=root, layout=YOLO if is_yolo(files[0]) else COCO
        )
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


def locate_dataset(dataset: Any, root: Source | None) -> Location:
    if root is not None:
        raise BenchlibError("root= is for a dataset's name, and a Dataset knows where it is. Leave it out.")
    inner, kind = image_folder_in(dataset), type(dataset).__name__
    path = Path(kind) if inner is None else Path(inner.root).absolute()
    return Location(path, OPAQUE if inner is None else FILES.name, path.name, None, dataset, id(dataset))


def locate(source: Any, root: Source | None = None) -> Location:
    """Finds where a source lies, and its format.

    Without `root`, a file or folder that has a dataset's name is taken for itself.
    """
    if isinstance(source, Location):
        return source
    if is_plain_dataset(source):
        if root is not None:
            raise BenchlibError(
                "root= is for a table, and a Hugging Face dataset holds its images. Leave it out."
            )
        name = type(source).__name__
        return Location(Path(f"the {name}"), ARROW, name, table=source, table_id=id(source))
    if is_dataset(source):
        return locate_dataset(source, root)
    folder = None if root is None else as_path("root", root).resolve()
    if tables.is_frame(source):
        return Location(
            folder or Path.cwd(), FILES.name, "DataFrame", table=source, table_id=id(source), root=folder
        )
    if isinstance(source, list | tuple) and source:
        paths = [as_path("source", one) for one in source]
        look_up_together(paths)
        files = [file for path in paths for file in _files_matching(path)]
        return replace(_of_files(paths[0], files, folder), is_list=True)
    named = isinstance(source, str) and source.lower() in DATASETS and not os.path.lexists(source)
    is_name = folder is not None and not as_path("source", source).suffix
    if named or (is_name and (str(source).lower() in DATASETS or not as_path("source", source).exists())):
        if is_remote(folder) or is_remote(source):
            raise BenchlibError("With a URL, root= is for a table. Give the URL of the data as the source.")
        name = dataset_info(str(source)).name.lower()
        return Location(
            folder or cache_dir("datasets"), FILES.name if name == "imagenet" else ARRAYS, name, name
        )
    if source == "demo":
        return Location(demo_folder(), FILES.name, "demo")
    path = as_path("source", source)
    if not (_exists(path) and path.is_dir() if is_remote(path) else os.path.isdir(path)):
        return _of_files(path, _files_matching(path), folder)
    if (path := path.resolve()).suffix in LITDATA.suffixes:
        return Location(path, LITDATA.name, path.name, files=(path,))
    if not is_remote(path) and (path / USUAL_NAME).is_file():
        return Location(path / USUAL_NAME, FILES.name, path.name, root=folder, layout=YOLO)
    if folder is None and not is_remote(path) and is_voc(path):
        return Location(path, FILES.name, path.name, layout=VOC)
    if folder is None and is_saved_dataset(path):
        return Location(path, ARROW, path.name)
    if shards := _data_files_in(path):
        return _of_files(path, shards, folder)
    if folder is not None:
        raise BenchlibError(
            f"root= is for a table or a dataset's name, and {path} is a folder that holds its own images. "
            "Leave it out."
        )
    return Location(path, FILES.name, path.name)
