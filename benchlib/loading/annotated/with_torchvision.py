"""Objects as a v2 transform takes them, and in what that returns."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchlib.base.errors import BenchlibError
from benchlib.loading.annotated.example import Example, plain

# For keypoints, which torchvision neither drops with their boxes nor swaps in a mirror: each object's row
# before any step, and three points that show whether the image has been mirrored.
_ROWS, _CORNER = "object_rows", "corner_points"


def target_of(example: Example) -> Any:
    """Returns a dict of the example's objects, with `tv_tensors`."""
    objects = example.objects
    assert objects
    target = {
        "boxes": tv_tensors.BoundingBoxes(
            torch.from_numpy(objects.boxes), format="XYXY", canvas_size=example.size
        ),
        "labels": torch.from_numpy(objects.labels),
        "image_id": example.image_id,
    }
    if objects.masks is not None:
        target["masks"] = torch.from_numpy(objects.masks).as_subclass(tv_tensors.Mask)
    if objects.keypoints is not None:
        if not hasattr(tv_tensors, "KeyPoints"):
            raise BenchlibError(
                "Keypoints need torchvision 0.23 or later. Upgrade it, or give target='boxes'."
            )
        points = partial(tv_tensors.KeyPoints, canvas_size=example.size)
        target["keypoints"], target[_ROWS] = (
            points(objects.keypoints[..., :2]),
            torch.arange(len(objects.boxes)),
        )
        target[_CORNER] = points([[0.0, 0.0], [8.0, 0.0], [0.0, 8.0]])
    return target


def _with_rows(labels_getter: Any, sample: Any) -> list[torch.Tensor]:
    labels = labels_getter(sample)
    given = [labels] if isinstance(labels, torch.Tensor) else list(labels or ())
    return [*given, sample[1][_ROWS]]


def keeping_track_of_rows(transform: Any) -> Any:
    """Returns the transform with each step that drops objects also dropping their rows."""
    if type(transform) in (v2.Compose, v2.RandomApply, v2.RandomChoice):
        transform = copy.copy(transform)
        transform.transforms = [*map(keeping_track_of_rows, transform.transforms)]
    elif type(transform) is v2.SanitizeBoundingBoxes:
        transform = copy.copy(transform)
        transform._labels_getter = partial(_with_rows, transform._labels_getter)
    return transform


def objects_after(target: dict[str, Any], example: Example, mirrored: Sequence[int]) -> dict[str, Any]:
    """Returns the objects that a transform gave as plain tensors, with keypoints as x, y and visibility."""
    boxes = target["boxes"]
    if isinstance(boxes, tv_tensors.BoundingBoxes) and boxes.format != tv_tensors.BoundingBoxFormat.XYXY:
        boxes = v2.functional.convert_bounding_box_format(boxes, new_format="XYXY")
    found = {name: plain(value) for name, value in target.items()} | {"boxes": plain(boxes)}
    if _ROWS in found and example.objects and example.objects.keypoints is not None:
        rows, (origin, right, below) = found.pop(_ROWS).numpy(), found.pop(_CORNER).numpy()
        points = np.concatenate([found["keypoints"].numpy(), example.objects.keypoints[..., 2:]], axis=2)[
            rows
        ]
        is_mirrored = np.linalg.det([right - origin, below - origin]) < 0
        found["keypoints"] = torch.from_numpy(points[:, list(mirrored)] if is_mirrored else points)
    return found
