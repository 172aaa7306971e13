"""Objects as an albumentations pipeline takes them, and in what that returns."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from benchlib.base.errors import BenchlibError
from benchlib.loading.annotated.example import Example, as_planes


def _parameters(pipeline: Any, what: str, needed: str) -> Any:
    if what not in getattr(pipeline, "processors", {}):
        raise BenchlibError(
            f"This pipeline would leave the {what} where they were. Give its Compose {needed}."
        )
    return pipeline.processors[what].params


def _boxes_converted(boxes: np.ndarray, formats: tuple[str, str], size: Sequence[int]) -> np.ndarray:
    from albumentations.core import bbox_utils

    if len(boxes) and formats[0] != "albumentations":
        boxes = bbox_utils.convert_bboxes_to_albumentations(boxes, formats[0], size)
    if len(boxes) and formats[1] != "albumentations":
        boxes = bbox_utils.convert_bboxes_from_albumentations(boxes, formats[1], size)
    return boxes


def _keypoints_in(pipeline: Any, points: np.ndarray) -> np.ndarray:
    """Returns a row for each keypoint: x, y and its number. Three more show whether the image is mirrored."""
    parameters = _parameters(
        pipeline, "keypoints", "keypoint_params=A.KeypointParams('xy', remove_invisible=False)"
    )
    if parameters.format != "xy" or parameters.remove_invisible or parameters.label_fields:
        raise BenchlibError(
            "For keypoints, give the pipeline A.KeypointParams('xy', remove_invisible=False)."
        )
    places = np.concatenate([points[..., :2].reshape(-1, 2), [(0, 0), (8, 0), (0, 8)]])
    return np.column_stack([places, np.arange(len(places))]).astype(np.float32)


def _keypoints_out(moved: np.ndarray, points: np.ndarray, mirrored: Sequence[int]) -> np.ndarray:
    places = np.full((points[..., 0].size + 3, 2), np.nan, np.float32)
    for x, y, number in np.asarray(moved).reshape(-1, 3)[::-1]:  # a reflecting border adds copies at the end
        places[int(number)] = x, y
    result = np.concatenate([places[:-3].reshape(*points.shape[:2], 2), points[..., 2:]], axis=2)
    return result[:, list(mirrored)] if np.linalg.det(np.nan_to_num(places[-2:] - places[-3])) < 0 else result


def through_pipeline(
    pipeline: Any, call: Callable[[dict[str, Any]], Any], example: Example, mirrored: Sequence[int]
) -> tuple[torch.Tensor, Any]:
    """Returns the image as (C, H, W), and its objects. `call` adds the image, and runs the steps."""
    objects = example.objects
    assert objects
    parameters = _parameters(pipeline, "bboxes", "bbox_params=A.BboxParams('pascal_voc')")
    numbered = np.column_stack([objects.boxes, np.arange(len(objects.boxes))]).astype(np.float32)
    data: dict[str, Any] = {
        "bboxes": _boxes_converted(numbered, ("pascal_voc", parameters.format), example.size)
    }
    data |= dict.fromkeys(parameters.label_fields or (), objects.labels.tolist())
    if objects.masks is not None and len(objects.masks):
        data["masks"] = np.ascontiguousarray(objects.masks)
    if objects.keypoints is not None:
        data["keypoints"] = _keypoints_in(pipeline, objects.keypoints)
    result = call(data)
    image, boxes = as_planes(result["image"]), np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
    boxes = _boxes_converted(boxes, (parameters.format, "pascal_voc"), image.shape[1:])
    rows = boxes[:, 4].astype(np.int64)
    target = {"boxes": boxes[:, :4].astype(np.float32), "labels": objects.labels[rows]}
    if objects.masks is not None:
        target["masks"] = np.asarray(result.get("masks", np.zeros((0, *image.shape[1:]), np.uint8)))[rows]
    if objects.keypoints is not None:
        target["keypoints"] = _keypoints_out(result["keypoints"], objects.keypoints, mirrored)[rows]
    tensors = {name: torch.from_numpy(values) for name, values in target.items()}
    return image, tensors | {"image_id": example.image_id}
