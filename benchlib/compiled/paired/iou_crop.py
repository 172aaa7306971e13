"""`RandomIoUCrop`'s search for a crop, without its dozens of tensor operations for each attempt."""

from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2


def _two_draws() -> np.ndarray:
    return torch.rand(2).numpy()


def draw_crop(step: Any, flat_inputs: list[Any]) -> dict[str, Any]:
    """Takes the place of the step's `make_params`. It draws the same numbers, and so finds the same crop."""
    given, sides = v2.get_bounding_boxes(flat_inputs), np.array(v2.query_size(flat_inputs)[::-1], np.float32)
    boxes = v2.functional.convert_bounding_box_format(given.as_subclass(torch.Tensor), given.format, "XYXY")
    objects = [(*box, (box[0] + box[2]) / 2, (box[1] + box[3]) / 2) for box in boxes.tolist()]
    least, spread = np.float32(step.min_scale), np.float32(step.max_scale - step.min_scale)
    while (needed := step.options[int(torch.randint(len(step.options), (1,)))]) < 1:
        for _ in range(step.trials):
            width, height = map(int, sides * (least + spread * _two_draws()))
            if not step.min_aspect_ratio <= width / height <= step.max_aspect_ratio:
                continue
            left, top = map(int, (sides - np.array([width, height], np.float32)) * _two_draws())
            right, bottom, best, inside = left + width, top + height, -1.0, []
            for x0, y0, x1, y1, x, y in objects:
                inside.append(left < x < right and top < y < bottom)
                if inside[-1]:
                    shared = (min(x1, right) - max(x0, left)) * (min(y1, bottom) - max(y0, top))
                    best = max(best, shared / ((x1 - x0) * (y1 - y0) + width * height - shared))
            if best >= needed:
                box = {"top": top, "left": left, "height": height, "width": width}
                return box | {"is_within_crop_area": torch.tensor(inside)}
    return {}
