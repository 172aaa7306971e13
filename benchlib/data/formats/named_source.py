"""A named dataset as a source, from its own files or from a ready-made beton."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.arrays import Arrays
from benchlib.data.folder_source import folder_parts
from benchlib.data.formats.beton import BETON
from benchlib.data.formats.file_source import open_whole
from benchlib.data.joined import join
from benchlib.data.meaning.decide import samples_of_split
from benchlib.data.named import imagenet
from benchlib.data.named import small_datasets as named
from benchlib.data.named.catalogue import DATASETS
from benchlib.data.options import SourceOptions
from benchlib.data.samples import Samples
from benchlib.data.targets import Targets


def _ready_made_beton(root: Path, name: str, train: bool) -> Path | None:
    wanted = f"{name}_{'train' if train else 'test'}_ffcv.beton"
    beside = list(root.iterdir()) if root.is_dir() else []
    below = [
        p for folder in beside if folder.name.lower() == name and folder.is_dir() for p in folder.iterdir()
    ]
    return next((path for path in (*beside, *below) if path.name.lower() == wanted), None)


def _originals(root: Path, name: str, train: bool, options: SourceOptions) -> Samples:
    if name != "imagenet":
        return named.open_small(name, root, train)
    plain = SourceOptions(exif=options.exif)
    return samples_of_split(folder_parts(imagenet.imagenet_folder(root, train), plain), plain)


def _open_side(root: Path, name: str, train: bool, options: SourceOptions) -> Samples:
    present = imagenet.on_disk(root, train) if name == "imagenet" else named.on_disk(name, root, train)
    path = _ready_made_beton(root, name, train)
    if path is None or (present and not options.prefer_beton):
        return _originals(root, name, train, options)
    beton = open_whole(BETON, path, target="class")
    beton.channels = DATASETS[name].channels
    if not beton.record:
        classes = _originals(root, name, train, options).classes if present else named.known_classes(name)
        beton.targets = replace(beton.targets, classes=classes)
    if beton.labels.max() >= len(beton.classes):
        raise BenchlibError(
            f"{path} has more than {len(beton.classes)} classes, so it is not {name}. Rename it."
        )
    return beton


def open_named(root: Path, name: str, options: SourceOptions) -> Samples:
    """Opens one split of a named dataset. Its `val` and `test` are the same."""
    split = "train" if options.val_fraction else options.split or "train"
    if split != "all":
        samples = _open_side(root, name, split == "train", options)
    else:
        sides = [_open_side(root, name, train, options) for train in (True, False)]
        arrays = [side for side in sides if isinstance(side, Arrays)]
        if len(arrays) == len(sides):
            targets = Targets.concatenated([side.targets for side in arrays], name)
            samples = Arrays(arrays[0].path, np.concatenate([side.pixels for side in arrays]), targets)
        else:
            samples = join(root, sides)
    samples.split, samples.splits = split, ("test", "train", "val")
    return samples
