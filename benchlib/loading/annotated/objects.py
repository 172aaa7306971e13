"""`target="boxes"` and `target="instances"`: a dict of each image's objects."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from benchlib.data.annotations.cells import Annotations
from benchlib.data.annotations.objects import Objects, Scene, objects_in
from benchlib.loading.annotated import with_torchvision
from benchlib.loading.annotated.example import Example, GeometricTarget, Geometry, Size
from benchlib.loading.annotated.with_albumentations import through_pipeline


def _within_image(target: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    """Cuts boxes off at the edges, drops objects that have no area left, and hides keypoints outside."""
    boxes = target["boxes"].numpy().clip(0, np.array([width, height] * 2, np.float32))
    target["boxes"] = torch.from_numpy(boxes.astype(np.float32))
    if "keypoints" in target:
        points = target["keypoints"].numpy()
        is_seen = (points[..., 2] > 0) & ((points[..., :2] >= 0) & (points[..., :2] <= (width, height))).all(
            2
        )
        target["keypoints"] = torch.from_numpy(np.where(is_seen[..., None], points, np.float32(0)))
    if (has_area := (boxes[:, 2:] > boxes[:, :2]).all(1)).all():
        return target
    of_each = {
        name for name, value in target.items() if torch.is_tensor(value) and value.shape[:1] == (len(boxes),)
    }
    return {
        name: torch.from_numpy(value.numpy()[has_area]) if name in of_each else value
        for name, value in target.items()
    }


class Boxes(GeometricTarget):
    """Each object's box and label."""

    usual_recipe = "flip"
    has_masks, keypoint_count = False, 0

    def read(self, scene: Scene, size: Size) -> Geometry:
        return None, objects_in(scene, *size, with_masks=self.has_masks, keypoints=self.keypoint_count)

    def blank(self, size: Size, boxes: Sequence[Sequence[float]]) -> Geometry:
        objects = Objects(np.array(boxes, np.float32), np.arange(1, len(boxes) + 1), None, None)
        if self.keypoint_count:
            objects = objects._replace(keypoints=np.zeros((len(boxes), self.keypoint_count, 3), np.float32))
        return None, objects

    def through_torchvision(self, transform: Any, call: Callable[[Any, Any], Any], example: Example) -> Any:
        if example.objects and example.objects.keypoints is not None:
            transform = with_torchvision.keeping_track_of_rows(transform)
        image, target = call(transform, with_torchvision.target_of(example))
        return image, with_torchvision.objects_after(target, example, self.annotations.mirrored_keypoints)

    def through_albumentations(
        self, pipeline: Any, call: Callable[[dict[str, Any]], Any], example: Example
    ) -> Any:
        return through_pipeline(pipeline, call, example, self.annotations.mirrored_keypoints)

    def delivered(self, target: Any, size: Size) -> Any:
        return _within_image(target, *size)


class Instances(Boxes):
    """Boxes with the masks and keypoints that the source has."""

    def __init__(self, annotations: Annotations) -> None:
        super().__init__(annotations)
        self.has_masks, self.keypoint_count = annotations.has_outlines, len(annotations.mirrored_keypoints)
