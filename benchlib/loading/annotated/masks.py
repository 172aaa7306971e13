"""`target="mask"`: a class for each pixel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torchvision import tv_tensors

from benchlib.data.annotations.objects import Scene, mask_of_classes
from benchlib.loading.annotated.example import (
    Example,
    GeometricTarget,
    Geometry,
    Size,
    Stack,
    as_planes,
    plain,
)


class Mask(GeometricTarget):
    usual_recipe = "segmentation"

    def read(self, scene: Scene, size: Size) -> Geometry:
        return mask_of_classes(scene, *size), None

    def blank(self, size: Size, boxes: Sequence[Sequence[float]]) -> Geometry:
        return np.zeros(size, np.uint8), None

    def through_torchvision(self, transform: Any, call: Callable[[Any, Any], Any], example: Example) -> Any:
        image, mask = call(transform, torch.from_numpy(example.mask).as_subclass(tv_tensors.Mask))
        return image, plain(mask)

    def through_albumentations(
        self, pipeline: Any, call: Callable[[dict[str, Any]], Any], example: Example
    ) -> Any:
        result = call({"mask": example.mask})
        return as_planes(result["image"]), torch.as_tensor(result["mask"])

    def collated(self, targets: list[Any], hook: Callable[[Any], Any] | None, stack: Stack | None) -> Any:
        if stack and not hook:
            return stack(targets)
        masks = super().collated([target.long() for target in targets], hook, stack)
        return default_collate(masks) if stack else masks
