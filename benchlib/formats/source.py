"""From what a user calls a source to its samples."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchlib.errors import BenchlibError
from benchlib.formats.beton import Beton
from benchlib.formats.files import finished
from benchlib.formats.label_file import LabelFile
from benchlib.formats.location import Location, Source, locate
from benchlib.formats.table import FORMATS
from benchlib.sources.bad_files import without_bad_files
from benchlib.sources.catalogue import DATASETS
from benchlib.sources.datasets import OPAQUE, Opaque, files_of
from benchlib.sources.folder import scan, warn_if_all_are_training_images
from benchlib.sources.image_table import open_image_table
from benchlib.sources.joined import Joined
from benchlib.sources.left_out import carved
from benchlib.sources.misreads import check_labels
from benchlib.sources.options import SPLIT_FOLDERS, SPLIT_NAMES, SourceOptions
from benchlib.sources.remote.connect import connected
from benchlib.sources.rows import Rows
from benchlib.sources.samples import Samples
from benchlib.sources.targets import Targets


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
    beton = Beton(path, SourceOptions())
    beton.channels = DATASETS[name].channels
    if not beton.record:
        beton.targets = Targets(beton.labels, originals().classes if present else named.known_classes(name))
    if beton.labels.max() >= len(beton.classes):
        raise BenchlibError(
            f"{path} has more than {len(beton.classes)} classes, so it is not {name}. Rename it."
        )
    return beton


def _shards_of_split(where: Location, split: str) -> Sequence[Path]:
    """In a folder, their names say which split they are of."""
    if not where.path.is_dir() or where.files == (where.path,):
        return where.files or [where.path]
    words = {
        file: set(re.split("[^a-z]+", str(file.relative_to(where.path)).lower())) for file in where.files
    }
    if not (present := SPLIT_NAMES & set().union(*words.values())):
        warn_if_all_are_training_images(where.path, split)
        return where.files
    if not (name := next((name for name in SPLIT_FOLDERS[split] if name in present), None)):
        raise BenchlibError(
            f"{where.path} has no shards for split={split!r}, only: {', '.join(sorted(present))}."
        )
    return [file for file in where.files if name in words[file]]


def _open_files(where: Location, options: SourceOptions) -> Samples:
    format, files = FORMATS[where.format], _shards_of_split(where, options.split)
    if format.open_shards:
        return format.open_shards(where.path, files, options)
    if len(files) == 1:
        return format.open(files[0], options)
    if options.swmr or LabelFile.named_by(options.y, files[0]):
        raise BenchlibError(
            f"With mode='swmr' or labels in a second file, give one file and not {where.name}."
        )
    parts = [format.open(file, options) for file in files]
    if len({part.targets.kind for part in parts}) > 1 and not options.target:  # one has only whole numbers
        parts = [format.open(file, replace(options, target="float")) for file in files]
    return Joined(where.path, parts)


def _open(where: Location, options: SourceOptions) -> Samples:
    if where.table is not None:
        return finished(open_image_table(where.table, where.root, options))
    if not (where.dataset or where.given_id):
        if not FORMATS[where.format].suffixes:
            return FORMATS[where.format].open(where.path, options)
        check_labels(samples := _open_files(where, options))
        return samples
    for name in ("x", "y", "target", "group", "unlabelled"):
        if getattr(options, name) not in (None, False):
            raise BenchlibError(
                f"{name}= is for folders, files and tables, and {where.name} is none. Leave it out."
            )
    return (
        _open_named(where.path, where.dataset, options)
        if where.dataset
        else files_of(where.given, options.exif)
    )


def open_source(source: Any, split: str = "train", *, root: Source | None = None, **given: Any) -> Samples:
    """`given` has fields of `SourceOptions`, and perhaps `storage_options`."""
    source, given = connected(source, {**given, "root": root})
    root = given.pop("root")
    options, where = SourceOptions(split, **given), locate(source, root)
    if where.format == OPAQUE:
        return Opaque(where.given)
    samples = _open(where, replace(options, split="train") if options.val_fraction else options)
    if options.axes and not isinstance(samples, Rows):
        raise BenchlibError(f"axes= is for arrays in HDF5 or .npy, and {where.name} has none. Leave it out.")
    if options.group and samples.groups is None:
        raise BenchlibError(f"{where.name} has no column {options.group!r} for group. Leave it out.")
    if options.val_fraction:
        samples = carved(samples, split, options.val_fraction)
    return without_bad_files(samples) if options.on_error == "skip" else samples
