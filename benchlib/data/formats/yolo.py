"""YOLO's layout: a `data.yaml` with the classes and each split's images, and a text file for each image."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import msgspec
import numpy as np

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.data.annotated_files import listing_of_files, stamp_of_files
from benchlib.data.annotations.cells import OBJECTS, Annotations, CachedCells
from benchlib.data.annotations.objects import Object, Scene, encode_scene
from benchlib.data.folder import walk
from benchlib.data.limits import MOST_CLASSES
from benchlib.data.listing import Listing
from benchlib.data.meaning.other_splits import SourceParts
from benchlib.data.meaning.parts import Part
from benchlib.data.options import SourceOptions
from benchlib.data.split_words import SPLITS

YOLO, USUAL_NAME = "yolo", "data.yaml"
_MOST_OVERSHOOT = 0.1  # past 0 or 1. Beyond it, numbers are in another unit


def is_yolo(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _settings(path: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = dict(
            yaml.load(path.read_bytes(), yaml.BaseLoader)
        )  # in which a class called no stays text
        names = settings["names"]
        numbered = {
            int(n): name for n, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }
        if not 0 <= min(numbered) <= max(numbered) <= MOST_CLASSES or isinstance(names, str):
            raise ValueError("names must list the classes")
        points, values = map(int, settings.get("kpt_shape", (0, 3)))
        mirrored = [*map(int, settings.get("flip_idx") or range(points))]
    except (yaml.YAMLError, KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise BenchlibError(f"Cannot read {path} as YOLO's data.yaml: {cause}. Mend that.") from error
    classes = [str(numbered.get(number, "")) for number in range(max(numbered) + 1)]
    return settings | {"names": classes, "flip_idx": mirrored, "kpt_shape": (points, values)}


def _place_of(entry: str, homes: Sequence[Path], path: Path) -> Path:
    """Returns the path that an entry of data.yaml means.

    Roboflow writes ../train/images for a folder that lies beside the file.
    """
    places = [home / name for name in (entry, entry.removeprefix("../")) for home in homes]
    if found := next((place for place in places if place.exists()), None):
        return Path(os.path.normpath(found))
    raise BenchlibError(
        f"{path} names {entry}, which is not in {homes[0]}. Give the dataset's folder as root=."
    )


def _images_in(place: Path) -> list[str]:
    if place.is_dir():
        return [
            os.path.join(place, *path, name) for path, contents in walk(place) for name in contents.images
        ]
    lines = os.fsdecode(place.read_bytes()).lstrip("\ufeff").replace("\\", "/").splitlines()
    return [os.path.normpath(place.parent / line.strip()) for line in lines if line.strip()]


def _label_file(image: str) -> str:
    """Returns the path of an image's .txt file: under `labels` in place of `images`, or else beside it."""
    before, found, after = image.rpartition(f"{os.sep}images{os.sep}")
    return os.path.splitext(f"{before}{os.sep}labels{os.sep}{after}" if found else image)[0] + ".txt"


def _object(words: Sequence[bytes], settings: dict[str, Any]) -> Object:
    number, values = float(words[0]), np.array([*map(float, words[1:])])
    points, per_point = settings["kpt_shape"]
    if not (number.is_integer() and 0 <= number < len(settings["names"])):
        raise ValueError(f"has the class {number:g}, and there are {len(settings['names'])} names")
    is_box = len(values) == 4 + points * per_point
    if not is_box and (points or len(values) < 6 or len(values) % 2):
        raise ValueError(f"has {len(words)} numbers, which make neither a box nor a polygon")
    places = values[:4] if is_box else values
    if not (np.abs(places - 0.5) <= 0.5 + _MOST_OVERSHOOT).all():
        raise ValueError("has numbers outside 0 to 1. Divide pixels by the image's width and height")
    if not is_box:
        low, high = values.reshape(-1, 2).min(0), values.reshape(-1, 2).max(0)
        outline = msgspec.Raw(msgspec.json.encode([values.tolist()]))
        return Object(int(number), (*low.tolist(), *(high - low).tolist()), segmentation=outline)
    box = Object(int(number), (*(values[:2] - values[2:4] / 2).tolist(), *values[2:4].tolist()))
    if points:
        given = values[4:].reshape(points, per_point)
        seen = given[:, 2] if per_point == 3 else 2 * (given > 0).any(1)
        box.keypoints = msgspec.Raw(
            msgspec.json.encode(np.column_stack([given[:, :2], seen]).ravel().tolist())
        )
    return box


def _objects_in(file: str, settings: dict[str, Any]) -> Iterator[Object]:
    data = Path(file).read_bytes().removeprefix(b"\xef\xbb\xbf") if os.path.exists(file) else b""
    for number, line in enumerate(data.splitlines(), 1):
        try:
            yield from [_object(words, settings)] if (words := line.split()) else ()
        except ValueError as error:
            cause = str(error) if str(error).startswith("has ") else "has something that is no number"
            raise BenchlibError(f"Line {number} of {file} {cause}.") from error


def _read(
    images: Sequence[str], labels: Sequence[str], settings: dict[str, Any]
) -> tuple[list[bytes], dict[str, Any]]:
    if not any(map(os.path.exists, labels)):
        raise BenchlibError(f"None of the images has labels, which would be in files such as {labels[0]}.")
    stems = [PurePath(image).stem for image in images]
    are_ids = all(stem.isdecimal() and len(stem) < 19 for stem in stems) and len({*map(int, stems)}) == len(
        stems
    )
    cells, outlines = [], False
    for place, (stem, file) in enumerate(zip(stems, labels, strict=True)):
        objects = list(_objects_in(file, settings))
        outlines |= any(len(one.segmentation) > len("[]") for one in objects)
        cells.append(encode_scene(Scene(int(stem) if are_ids else place, objects, is_relative=True)))
    return cells, {"outlines": outlines}


def yolo_parts(path: Path, root: Path | None) -> SourceParts:
    settings = _settings(path)
    homes = [root] if root else [path.parent / str(settings.get("path") or ""), path.parent]
    parts = [Part(path / split, split) for split in SPLITS if settings.get(split)]
    if not parts:
        raise BenchlibError(f"{path} names no images. Give it a line such as train: images/train.")

    def list_one(paths: Sequence[Path], options: SourceOptions) -> Listing:
        def places(split: str) -> list[Path]:
            entries = settings[split] if isinstance(settings[split], list) else [settings[split]]
            return [_place_of(str(entry).replace("\\", "/"), homes, path) for entry in entries]

        split = paths[0].name
        if split != "train" and settings[split] == settings.get("train"):
            raise BenchlibError(
                f"{path} names the training images for {split} too. Hold some out with val_fraction, or "
                "evaluate on them with split='train' and an evaluation transform."
            )
        if not (images := [image for place in places(split) for image in _images_in(place)]):
            raise BenchlibError(f"{path} has no images for {split}.")
        labels, shared = [*map(_label_file, images)], os.path.commonpath([*map(os.path.dirname, images)])
        stamp = digest(stamp_of_files(labels), len(settings["names"]), settings["kpt_shape"])
        cells = CachedCells(path, stamp, lambda: _read(images, labels, settings))
        outlines, names = cells.about()["outlines"], [os.path.relpath(image, shared) for image in images]
        annotations = Annotations(OBJECTS, cells, settings["names"], None, settings["flip_idx"], outlines)
        return listing_of_files(path, Path(shared), names, annotations, options)

    return SourceParts(path, parts, (), list_one, list_one, is_named_split=False)
