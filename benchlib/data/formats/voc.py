"""Pascal VOC's layout: JPEGImages, an XML file for each in Annotations, and lists of them in ImageSets."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, counted, excerpt
from benchlib.data.annotated_files import listing_of_files, stamp_of_files
from benchlib.data.annotations.cells import (
    MASK_FILES,
    OBJECTS,
    Annotations,
    CachedCells,
    FileCells,
    PackedCells,
)
from benchlib.data.annotations.objects import Object, Scene, encode_scene
from benchlib.data.folder import contents_of
from benchlib.data.image_files import ImageFiles
from benchlib.data.listing import Listing
from benchlib.data.meaning.other_splits import SourceParts
from benchlib.data.meaning.parts import Part
from benchlib.data.options import SourceOptions
from benchlib.data.split_words import SPLITS

VOC = "voc"
_IMAGES, _XML, _MASKS = "JPEGImages", "Annotations", "SegmentationClass"
_BACKGROUND = "background"
_CLASSES = (  # noqa: SIM905
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
).split()
_CORNERS = ("xmin", "ymin", "xmax", "ymax")

_Named = tuple[str, list[float]]  # an object's class and corners


def is_voc(folder: Path) -> bool:
    return (folder / _IMAGES).is_dir() and any((folder / name).is_dir() for name in (_XML, _MASKS))


def _parsed(file: str) -> tuple[int, int, list[_Named]]:
    """Returns the height, the width and the objects. The boxes of an object's parts are not among them."""
    try:
        root = ElementTree.parse(file).getroot()
        height, width = (int(float(root.findtext(f"size/{side}") or 0)) for side in ("height", "width"))
        objects = [
            (
                (one.findtext("name") or "").strip(),
                [float(one.findtext(f"bndbox/{c}") or "") for c in _CORNERS],
            )
            for one in root.findall("object")
        ]
    except (ElementTree.ParseError, ValueError, OverflowError, OSError) as error:
        raise BenchlibError(f"Cannot read {file} as VOC's annotation: {error}. Mend that.") from error
    return height, width, objects


def _read(files: Sequence[str], given: Sequence[str] | None) -> tuple[list[bytes], dict[str, Any]]:
    """Reads all splits' files, since the classes are numbered over all."""
    scenes = [_parsed(file) for file in files]
    names = {name: file for file, (_, _, objects) in zip(files, scenes, strict=True) for name, _ in objects}
    classes = list(given or [_BACKGROUND, *(_CLASSES if names.keys() <= set(_CLASSES) else sorted(names))])
    if unknown := sorted(names.keys() - set(classes)):
        raise BenchlibError(f"{names[unknown[0]]} has the class {excerpt(unknown[0])}, which classes= lacks.")
    corners = [box for _, _, objects in scenes for _, box in objects]
    if corners and max(map(max, corners)) <= 1:
        raise BenchlibError(f"The boxes in {names.popitem()[1]} run from 0 to 1. VOC's are in pixels.")
    first = (
        0 if any(min(box) < 1 for box in corners) else 1
    )  # VOC counts pixels from 1, and some tools from 0
    cells, flat, numbers = [], [], {name: number for number, name in enumerate(classes)}
    for place, (height, width, objects) in enumerate(scenes):
        kept = [
            Object(numbers[name], (left - first, top - first, right - left + first, bottom - top + first))
            for name, (left, top, right, bottom) in objects
            if right > left and bottom > top
        ]
        flat.append(len(objects) - len(kept))
        cells.append(encode_scene(Scene(place, kept, height, width)))
    return cells, {"classes": classes, "flat": flat}


def _by_stem(names: Sequence[str]) -> dict[str, str]:
    return {os.path.splitext(name)[0]: name for name in names}


def _objects(folder: Path, stems: Sequence[str], options: SourceOptions) -> Annotations:
    every = _by_stem(
        [
            name
            for name in sorted(os.listdir(folder / _XML))
            if name.lower().endswith(".xml") and name[0] != "."
        ]
    )
    files = [os.path.join(folder, _XML, name) for name in every.values()]
    cells = CachedCells(
        folder, digest(stamp_of_files(files), options.classes), lambda: _read(files, options.classes)
    )
    about, places = cells.about(), {stem: place for place, stem in enumerate(every)}
    rows = [places.get(stem) for stem in stems]
    if flat := sum(about["flat"][row] for row in rows if row is not None):
        warnings.warn(f"Leaving out {counted(flat, 'box')} without area in {folder}.", stacklevel=2)
    own = PackedCells(b"" if row is None else cells[row] for row in rows)
    return Annotations(OBJECTS, own, about["classes"], is_missing=np.array([row is None for row in rows]))


def _masks(folder: Path, stems: Sequence[str], options: SourceOptions) -> Annotations:
    every = _by_stem(contents_of(folder / _MASKS).images)
    files = ImageFiles(folder / _MASKS, [every.get(stem, f"{stem}.png") for stem in stems])
    is_pascal = (folder / "SegmentationObject").is_dir() and folder.name.upper().startswith("VOC20")
    classes = options.classes or ([_BACKGROUND, *_CLASSES] if is_pascal else ())
    return Annotations(
        MASK_FILES, FileCells(files), classes, is_missing=np.array([s not in every for s in stems])
    )


def voc_parts(folder: Path, options: SourceOptions) -> SourceParts:
    wants_masks = options.target == "mask" or options.masks is not None or not (folder / _XML).is_dir()
    if wants_masks and options.masks is None and not (folder / _MASKS).is_dir():
        raise BenchlibError(f"{folder} has no {_MASKS}. Give the folder of its masks as masks=.")
    lists = folder / "ImageSets" / ("Segmentation" if wants_masks else "Main")
    parts = [Part(lists / f"{split}.txt", split) for split in SPLITS if (lists / f"{split}.txt").is_file()]
    if (lists / "trainval.txt").is_file() and not any(part.side in ("train", "val") for part in parts):
        parts.insert(0, Part(lists / "trainval.txt", "train"))

    def list_one(paths: Sequence[Path], options: SourceOptions) -> Listing:
        images = _by_stem(contents_of(folder / _IMAGES).images)
        stems = list(images)
        if paths[0] != folder:
            lines = os.fsdecode(paths[0].read_bytes()).lstrip("\ufeff").splitlines()
            stems = [line.strip() for line in lines if line.strip()]
        if not stems:
            raise BenchlibError(f"{paths[0]} has no images.")
        annotations = None if options.masks else (_masks if wants_masks else _objects)(folder, stems, options)
        names = [images.get(stem, f"{stem}.jpg") for stem in stems]
        return listing_of_files(paths[0], folder / _IMAGES, names, annotations, options)

    return SourceParts(folder, parts or [Part(folder)], (), list_one, list_one, is_named_split=not parts)
