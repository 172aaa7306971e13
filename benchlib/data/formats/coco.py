"""COCO's JSON files: boxes, polygons, run-length masks, keypoints and captions."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchlib.base.errors import BenchlibError, counted, excerpt, listed
from benchlib.data.annotated_files import listing_of_files
from benchlib.data.annotations.cells import CAPTIONS, OBJECTS, Annotations, CachedCells, captions_cell
from benchlib.data.annotations.objects import Object, Scene, encode_scene
from benchlib.data.limits import MOST_CLASSES
from benchlib.data.listing import Listing
from benchlib.data.meaning.other_splits import SourceParts
from benchlib.data.meaning.parts import parts_and_siblings
from benchlib.data.options import SourceOptions
from benchlib.data.samples import file_stamp

COCO = "coco"
_SIGNS = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_NOTHING = msgspec.Raw(b"[]")
_OVERSHOOT, _MOST_OVERSHOOTING = 1.1, 0.05  # of an image's side, and the share of boxes that may pass that


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str = ""  # LVIS has only this
    height: int = 0
    width: int = 0


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int = -1
    bbox: list[float] = []
    iscrowd: int | bool | None = 0
    segmentation: msgspec.Raw = _NOTHING
    keypoints: msgspec.Raw = _NOTHING
    caption: str | None = None


class _Category(msgspec.Struct):
    id: int
    name: str
    keypoints: list[str] = []


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def is_coco(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    with path.open("rb") as file:
        return bool(_SIGNS.search(file.read(1 << 20)))


def _parsed(path: Path) -> _File:
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=_File, strict=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise BenchlibError(f"Cannot read {path} as COCO's annotations: {error}. Mend that.") from error


def _check_boxes(path: Path, content: _File, images: dict[int | str, _Image]) -> int:
    """Refuses boxes in another unit or order than COCO's. Returns how many have no area."""
    if bad := next((one for one in content.annotations if len(one.bbox) != 4), None):
        raise BenchlibError(f"In {path}, an object of the image {bad.image_id} has no bbox of four numbers.")
    boxes = np.array([one.bbox for one in content.annotations]).reshape(-1, 4)
    owners = [images[one.image_id] for one in content.annotations]
    sides = np.array([(image.width or np.inf, image.height or np.inf) for image in owners]).reshape(-1, 2)
    if len(boxes) and 0 < boxes.max() <= 1:
        raise BenchlibError(
            f"The boxes in {path} run from 0 to 1. COCO's are in pixels: multiply them by the size."
        )
    if len(boxes) and (boxes[:, :2] + boxes[:, 2:] > _OVERSHOOT * sides).any(1).mean() > _MOST_OVERSHOOTING:
        raise BenchlibError(
            f"Many boxes in {path} reach far past their images. COCO's are left, top, width and height, in "
            "the pixels of the size that the file states."
        )
    return int(np.count_nonzero((boxes[:, 2:] <= 0).any(1)))


def _classes(path: Path, content: _File) -> list[str]:
    """Returns each name at the place of its id."""
    names = {category.id: category.name for category in content.categories}
    if unknown := {one.category_id for one in content.annotations} - names.keys():
        raise BenchlibError(f"{path} has objects of the category {min(unknown)}, which it does not list.")
    if names and not 0 <= min(names) <= max(names) <= MOST_CLASSES:
        raise BenchlibError(f"The ids of the categories in {path} must be from 0 to {MOST_CLASSES:,}.")
    return [names.get(number, "") for number in range(max(names, default=-1) + 1)]


def _mirrored(names: Sequence[str]) -> list[int]:
    others = [
        re.sub("left|right", lambda found: {"left": "right", "right": "left"}[found[0]], n) for n in names
    ]
    return [names.index(other) if other in names else place for place, other in enumerate(others)]


def _read(path: Path) -> tuple[Iterator[bytes], dict[str, Any]]:
    content, own = _parsed(path), defaultdict[int | str, list[_Annotation]](list)
    images = {image.id: image for image in content.images}
    for one in content.annotations:
        own[one.image_id].append(one)
    if len(images) < len(content.images):
        raise BenchlibError(f"Two images in {path} have the same id. Give each its own.")
    if strays := own.keys() - images.keys():
        raise BenchlibError(f"{path} annotates the image {excerpt(strays.pop())}, which it does not list.")
    names = [image.file_name or "/".join(image.coco_url.split("/")[-2:]) for image in content.images]
    if content.annotations and content.annotations[0].caption is not None:
        cells = [captions_cell(one.caption or "" for one in own[image]) for image in images]
        return iter(cells), {"holds": CAPTIONS, "names": names}
    points = max((category.keypoints for category in content.categories), key=len, default=[])
    about = {"holds": OBJECTS, "names": names, "flat": _check_boxes(path, content, images)}
    about |= {"classes": _classes(path, content), "mirrored": _mirrored([name.lower() for name in points])}
    about["outlines"] = any(len(one.segmentation) > len("null") for one in content.annotations)

    def cell(image: _Image) -> bytes:
        objects = [
            Object(one.category_id, one.bbox, one.iscrowd or 0, one.segmentation, one.keypoints)  # type: ignore[arg-type]
            for one in own[image.id]
        ]
        return encode_scene(Scene(image.id, objects, image.height, image.width))

    return map(cell, content.images), about


def _folder_of_images(path: Path, names: Sequence[str]) -> Path:
    """Returns the folder near the file that has its images: train2017 for instances_train2017.json."""
    homes, ending = (path.parent, path.parent.parent), path.stem.rpartition("_")[2]
    near = [home / inner / last for home in homes for inner in ("", "images") for last in (ending, "")]
    found = [f for f in dict.fromkeys(near) if any(os.path.isfile(f / name) for name in names[:20])]
    found = [folder for folder in found if folder.name == ending] or found
    if len(found) != 1:
        where = f"could be in {listed(found)}" if found else "are not beside it"
        raise BenchlibError(f"The images of {path} {where}. Give their folder as root=.")
    return found[0]


def _listing(path: Path, root: Path | None, options: SourceOptions) -> Listing:
    cells = CachedCells(path, file_stamp(path), lambda: _read(path))
    about = cells.about()
    if not (names := [name.replace("\\", "/") for name in about["names"]]):
        raise BenchlibError(f"{path} lists no images.")
    if about["holds"] == CAPTIONS:
        annotations = Annotations(CAPTIONS, cells, is_missing=cells.are_empty())
    else:
        annotations = Annotations(
            OBJECTS, cells, about["classes"], None, about["mirrored"], about["outlines"]
        )
        if about["flat"]:
            warnings.warn(
                f"Leaving out {counted(about['flat'], 'box')} without area in {path}.", stacklevel=2
            )
    return listing_of_files(path, root or _folder_of_images(path, names), names, annotations, options)


def coco_parts(path: Path, root: Path | None) -> SourceParts:
    def list_one(paths: Sequence[Path], options: SourceOptions) -> Listing:
        return _listing(paths[0], root, options)

    return SourceParts(path, parts_and_siblings([path], path, are_files=True)[0], (), list_one, list_one)
