"""From what a user calls a source to its samples."""

import os
from dataclasses import dataclass
from pathlib import Path

import h5py

from benchlib.errors import BenchlibError, check_bool, check_choice
from benchlib.formats.beton import Beton
from benchlib.formats.hdf5.read import Hdf5Images
from benchlib.sources.bad_files import without_bad_files
from benchlib.sources.catalogue import DATASETS, dataset_info
from benchlib.sources.demo import demo_folder
from benchlib.sources.folder import SPLIT_FOLDERS, scan, scan_unlabelled
from benchlib.sources.misreads import check_brightness, check_class_folders, check_labels
from benchlib.sources.samples import Samples
from benchlib.system import cache_dir

Source = str | os.PathLike[str]

SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".beton": "beton"}


@dataclass(frozen=True)
class Location:
    path: Path  # for a named dataset, its root
    format: str
    name: str  # what results call it
    dataset: str | None = None  # a key of DATASETS


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise BenchlibError(f"{name}={value!r} is not valid. Give a path.")
    return Path(value).expanduser().absolute()


def locate(source: Source | Location, root: Source | None = None) -> Location:
    """Without `root`, a file or folder that has a dataset's name is taken for itself."""
    if isinstance(source, Location):
        return source
    named = isinstance(source, str) and source.lower() in DATASETS and not os.path.lexists(source)
    if named or root is not None:
        name = dataset_info(str(source)).name.lower()
        folder = cache_dir("datasets") if root is None else as_path("root", root).resolve()
        return Location(folder, "files" if name == "imagenet" else "arrays", name, name)
    if source == "demo":
        return Location(demo_folder(), "files", "demo")
    path = as_path("source", source).resolve()
    try:
        if path.is_dir():
            return Location(path, "files", path.name)
        path.open("rb").close()
    except OSError as error:
        raise BenchlibError(
            f"Cannot open the source {path}: {error.strerror}. Give a folder of class folders, an HDF5 file, "
            f"a .beton file, 'demo' or one of: {', '.join(DATASETS)}."
        ) from error
    format = SUFFIXES.get(Path(source).suffix.lower()) or ("hdf5" if h5py.is_hdf5(path) else None)
    if format is None:
        raise BenchlibError(
            f"{path} is neither HDF5 nor a .beton file. For images, give their dataset's folder."
        )
    return Location(path, format, path.name)


def _ready_made_beton(root: Path, name: str, train: bool) -> Path | None:
    wanted = f"{name}_{'train' if train else 'test'}_ffcv.beton"
    beside = list(root.iterdir()) if root.is_dir() else []
    below = [
        p for folder in beside if folder.name.lower() == name and folder.is_dir() for p in folder.iterdir()
    ]
    return next((path for path in (*beside, *below) if path.name.lower() == wanted), None)


def _open_named(root: Path, name: str, split: str, exif: bool, prefer_beton: bool) -> Samples:
    from benchlib.sources import imagenet, named  # these import torch

    train = split == "train"

    def originals() -> Samples:
        if name == "imagenet":
            return scan(imagenet.imagenet_folder(root, train), "train" if train else "val", exif=exif)
        return named.open_small(name, root, train)

    present = imagenet.on_disk(root, train) if name == "imagenet" else named.on_disk(name, root, train)
    path = _ready_made_beton(root, name, train)
    if path is None or (present and not prefer_beton):
        return originals()
    beton = Beton(path)
    beton.channels = DATASETS[name].channels
    if not beton.record:
        beton.classes = originals().classes if present else named.known_classes(name)
    if beton.labels.max() >= len(beton.classes):
        raise BenchlibError(
            f"{path} has more than {len(beton.classes)} classes, so it is not {name}. Rename it."
        )
    return beton


def open_source(
    source: Source | Location,
    split: str = "train",
    *,
    root: Source | None = None,
    exif: bool = True,
    on_error: str = "raise",
    x: str | None = None,
    y: str | None = None,
    unlabelled: bool = False,
    swmr: bool = False,
    prefer_beton: bool = False,
) -> Samples:
    """A named dataset's ready-made beton is taken if preferred, or if the dataset's own files are absent."""
    check_choice("split", split, SPLIT_FOLDERS)
    check_choice("on_error", on_error, ("raise", "skip"))
    check_bool("exif", exif)
    check_bool("unlabelled", unlabelled)
    where = locate(source, root)
    if unlabelled and (where.format != "files" or where.dataset):
        raise BenchlibError(f"unlabelled=True is for folders, and {where.name} is none. Leave it out.")
    samples: Samples
    if where.format in ("beton", "hdf5"):
        samples = (
            Beton(where.path, x, y)
            if where.format == "beton"
            else Hdf5Images(where.path, x, y, exif=exif, swmr=swmr)
        )
        check_labels(samples)
        return samples
    if x is not None or y is not None:
        raise BenchlibError(
            f"x= and y= choose data inside a file, but {where.path} is a folder. Leave them out."
        )
    if where.dataset:
        samples = _open_named(where.path, where.dataset, split, exif, prefer_beton)
    else:
        samples = (scan_unlabelled if unlabelled else scan)(where.path, split, exif=exif)
        check_brightness(samples)
        if not unlabelled:
            check_class_folders(samples, where.path)
    return without_bad_files(samples) if on_error == "skip" else samples
