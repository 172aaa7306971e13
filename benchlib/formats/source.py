"""From what a user calls a source to its samples."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchlib.cache import cache_dir
from benchlib.errors import BenchlibError
from benchlib.formats.beton import Beton
from benchlib.formats.files import FILES
from benchlib.formats.format import SourceOptions
from benchlib.formats.table import FORMATS, format_by_suffix, known_suffixes
from benchlib.sources.bad_files import without_bad_files
from benchlib.sources.catalogue import DATASETS, dataset_info
from benchlib.sources.datasets import OPAQUE, Opaque, files_of, image_folder_in, is_dataset
from benchlib.sources.demo import demo_folder
from benchlib.sources.folder import scan
from benchlib.sources.local_files import open_bytes
from benchlib.sources.misreads import check_labels
from benchlib.sources.samples import ARRAYS, Samples
from benchlib.sources.targets import Targets

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    path: Path  # for a named dataset, its root
    format: str  # a key of FORMATS, or ARRAYS
    name: str  # what results call it
    dataset: str | None = None  # a key of DATASETS
    given: Any = field(default=None, compare=False)  # the user's own Dataset
    given_id: int = 0


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise BenchlibError(f"{name}={value!r} is not valid. Give a path.")
    return Path(value).expanduser().absolute()


def locate(source: Source | Location, root: Source | None = None) -> Location:
    """Without `root`, a file or folder that has a dataset's name is taken for itself."""
    if isinstance(source, Location):
        return source
    if is_dataset(source):
        if root is not None:
            raise BenchlibError(
                "root= is for a dataset's name, and a Dataset knows where it is. Leave it out."
            )
        inner, kind = image_folder_in(source), type(source).__name__
        path = Path(kind) if inner is None else Path(inner.root).absolute()
        return Location(path, OPAQUE if inner is None else FILES.name, path.name, None, source, id(source))
    named = isinstance(source, str) and source.lower() in DATASETS and not os.path.lexists(source)
    if named or root is not None:
        name = dataset_info(str(source)).name.lower()
        folder = cache_dir("datasets") if root is None else as_path("root", root).resolve()
        return Location(folder, FILES.name if name == "imagenet" else ARRAYS, name, name)
    if source == "demo":
        return Location(demo_folder(), FILES.name, "demo")
    path = as_path("source", source).resolve()
    try:
        if path.is_dir():
            return Location(path, FILES.name, path.name)
        open_bytes(path).close()
    except OSError as error:
        raise BenchlibError(
            f"Cannot open the source {path}: {error.strerror}. Give a folder of class folders, an HDF5 file, "
            f"a .beton file, 'demo' or one of: {', '.join(DATASETS)}."
        ) from error
    recognised = (format for format in FORMATS.values() if format.recognises and format.recognises(path))
    if not (format := format_by_suffix(Path(source)) or next(recognised, None)):
        raise BenchlibError(
            f"{path} is in none of the formats that benchlib reads ({known_suffixes()}). For images, give "
            "their dataset's folder."
        )
    return Location(path, format.name, path.name)


def _ready_made_beton(root: Path, name: str, train: bool) -> Path | None:
    wanted = f"{name}_{'train' if train else 'test'}_ffcv.beton"
    beside = list(root.iterdir()) if root.is_dir() else []
    below = [
        p for folder in beside if folder.name.lower() == name and folder.is_dir() for p in folder.iterdir()
    ]
    return next((path for path in (*beside, *below) if path.name.lower() == wanted), None)


def _open_named(root: Path, name: str, options: SourceOptions) -> Samples:
    from benchlib.sources import imagenet, named  # these import torch

    train = options.split == "train"

    def originals() -> Samples:
        if name == "imagenet":
            return scan(imagenet.imagenet_folder(root, train), "train" if train else "val", exif=options.exif)
        return named.open_small(name, root, train)

    present = imagenet.on_disk(root, train) if name == "imagenet" else named.on_disk(name, root, train)
    path = _ready_made_beton(root, name, train)
    if path is None or (present and not options.prefer_beton):
        return originals()
    beton = Beton(path)
    beton.channels = DATASETS[name].channels
    if not beton.record:
        beton.targets = Targets(beton.labels, originals().classes if present else named.known_classes(name))
    if beton.labels.max() >= len(beton.classes):
        raise BenchlibError(
            f"{path} has more than {len(beton.classes)} classes, so it is not {name}. Rename it."
        )
    return beton


def open_source(
    source: Source | Location, split: str = "train", *, root: Source | None = None, **given: Any
) -> Samples:
    """`given` has fields of `SourceOptions`."""
    options, where = SourceOptions(split, **given), locate(source, root)
    if where.format == OPAQUE:
        return Opaque(where.given)
    is_file = not where.dataset and bool(FORMATS[where.format].suffixes)
    if options.unlabelled and (is_file or where.dataset or where.given_id):
        raise BenchlibError(f"unlabelled=True is for folders, and {where.name} is none. Leave it out.")
    if not is_file and (options.x is not None or options.y is not None):
        raise BenchlibError(
            f"x= and y= choose data inside a file, but {where.path} is a folder. Leave them out."
        )
    if where.dataset:
        samples = _open_named(where.path, where.dataset, options)
    elif where.given_id:
        samples = files_of(where.given, options.exif)
    else:
        samples = FORMATS[where.format].open(where.path, options)
    if is_file:
        check_labels(samples)
    return without_bad_files(samples) if options.on_error == "skip" else samples
