"""The objects in an image. Every format's are kept as COCO describes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

IGNORE = 255  # in a mask of classes: a crowd, or where objects overlap
_NOTHING = msgspec.Raw(b"[]")


class Object(msgspec.Struct, omit_defaults=True, gc=False):
    category_id: int
    bbox: tuple[float, float, float, float]  # left, top, width and height
    iscrowd: int | bool = 0
    segmentation: msgspec.Raw = _NOTHING  # polygons or a run-length mask, which is parsed only if needed
    keypoints: msgspec.Raw = _NOTHING  # x, y and visibility for each


class Scene(msgspec.Struct, omit_defaults=True, gc=False):
    """One image's cell. Without a size, coordinates are pixels of whatever size the image has."""

    image_id: int | str
    objects: list[Object]
    height: int = 0
    width: int = 0
    is_relative: bool = False  # whether coordinates run from 0 to 1, as YOLO's do


encode_scene, decode_scene = msgspec.json.Encoder().encode, msgspec.json.Decoder(Scene).decode


class Objects(NamedTuple):
    """The objects of one image as arrays, without crowds and without boxes that have no area."""

    boxes: np.ndarray  # float32 (k, 4) as left, top, right and bottom
    labels: np.ndarray
    masks: np.ndarray | None  # uint8 (k, H, W)
    keypoints: np.ndarray | None  # float32 (k, n, 3)


def _outline_mask(one: Object, scale: np.ndarray, height: int, width: int) -> np.ndarray:
    from pycocotools import mask

    outline: Any = msgspec.json.decode(one.segmentation)
    if isinstance(outline, dict):
        if outline["size"] != [height, width]:
            raise ValueError(f"a run-length mask is {outline['size']}, and the image [{height}, {width}]")
        runs = mask.frPyObjects(outline, height, width) if isinstance(outline["counts"], list) else outline
        return np.asarray(mask.decode(runs))
    polygons = [(np.reshape(one, (-1, 2)) * scale).ravel().tolist() for one in outline or () if len(one) >= 6]
    if not polygons:
        return np.zeros((height, width), np.uint8)
    return np.asarray(mask.decode(mask.merge(mask.frPyObjects(polygons, height, width))))


def _scale_of(scene: Scene, height: int, width: int) -> np.ndarray:
    return np.array([width, height] if scene.is_relative else [1, 1], np.float64)


def _keypoints_of(objects: Sequence[Object], scale: np.ndarray, count: int) -> np.ndarray:
    points = np.zeros((len(objects), count, 3), np.float32)
    for row, one in zip(points, objects, strict=True):
        if given := msgspec.json.decode(one.keypoints):
            row[:] = np.reshape(given, (count, 3)) * (*scale, 1)
    return points


def objects_in(scene: Scene, height: int, width: int, *, with_masks: bool, keypoints: int) -> Objects:
    """Returns the objects in pixels, with their boxes cut off at the image's edges."""
    scale, single = _scale_of(scene, height, width), [one for one in scene.objects if not one.iscrowd]
    boxes = np.array([one.bbox for one in single], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes = (boxes * np.tile(scale, 2)).clip(0, (width, height, width, height)).astype(np.float32)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    kept = [one for one, keeps in zip(single, has_area.tolist(), strict=True) if keeps]
    masks = None
    if with_masks:
        # pycocotools gives columns in turn, and this takes them as they are.
        masks = np.empty((len(kept), width, height), np.uint8).transpose(0, 2, 1)
        for plane, one in zip(masks, kept, strict=True):
            plane[:] = _outline_mask(one, scale, height, width)
    labels = np.array([one.category_id for one in kept], np.int64)
    return Objects(
        boxes[has_area], labels, masks, _keypoints_of(kept, scale, keypoints) if keypoints else None
    )


def mask_of_classes(scene: Scene, height: int, width: int) -> np.ndarray:
    """Returns each pixel's class: 0 for none, and `IGNORE` for a crowd or where objects overlap."""
    most = max((one.category_id for one in scene.objects), default=0)
    classes = np.zeros((width, height), np.uint8 if most <= IGNORE else np.int32).T
    for one in scene.objects:
        inside = _outline_mask(one, _scale_of(scene, height, width), height, width).view(bool)
        classes[inside] = IGNORE if one.iscrowd else np.where(classes[inside], IGNORE, one.category_id)
    return np.ascontiguousarray(classes)
