"""Runs an albumentations pipeline with only its first crop decoded, and with a compiled normalisation.

The pipeline still draws its own parameters, and OpenCV still resamples. So images, masks and boxes are what
it gives by itself. The user's objects are never changed: each call works on a shallow copy.
"""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from benchlib.compiled.context import Context
from benchlib.compiled.undecoded.arrays import UndecodedArray, decoded
from benchlib.native.photo import Box
from benchlib.native.single_image import ImageProgram, Pixels

Data = dict[str, Any]  # the keywords of a pipeline, and what it returns

# Each takes `crop_coords` from the image's shape and its annotations alone, and reads no other pixels.
_CROPS = {
    "AtLeastOneBBoxRandomCrop", "BBoxSafeRandomCrop", "CenterCrop", "Crop", "CropNonEmptyMaskIfExists",
    "RandomCrop", "RandomCropFromBorders", "RandomResizedCrop", "RandomSizedBBoxSafeCrop", "RandomSizedCrop",
}  # fmt: skip


def _name_of(step: Any) -> str:
    """Returns the name of one of albumentations' own classes, and nothing for a subclass."""
    return type(step).__name__ if type(step).__module__.startswith("albumentations.") else ""


def is_pipeline(transform: Any) -> bool:
    return "albumentations" in sys.modules and _name_of(transform) == "Compose"


def _copy_with(original: Any, **changes: Any) -> Any:
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin


def _apply_to_crop(step: Any, context: Context, params: Data, **data: Any) -> Data:
    """Takes the place of the step's `apply_with_params`."""
    image, (left, top, right, bottom) = data["image"], map(int, params["crop_coords"])
    box = Box(top, left, bottom - top, right - left)
    crop = None if params.get("pad_params") else image.borrow_crop(box)
    if crop is None:
        return step.apply_with_params(params, **data | {"image": decoded(image)})
    context.note("Decoding: compiled, and only as far as the steps need")
    result = step.apply(crop, **params | {"crop_coords": (0, 0, box.width, box.height)})
    result = result.copy() if np.may_share_memory(result, crop) else np.ascontiguousarray(result)
    return step.apply_with_params(params, **data | {"image": None}) | {"image": result}


def _crop_first(step: Any, context: Context, **data: Any) -> Data:
    data = _copy_with(step, apply_with_params=partial(_apply_to_crop, step, context))(**data)
    return data | {"image": decoded(data["image"])}  # for a step that has not applied


@lru_cache(32)
def _normalising(mean: bytes, factor: bytes, planar: bool) -> ImageProgram:
    levels, factors = (np.resize(np.frombuffer(terms), 3) for terms in (mean, factor))
    return ImageProgram((), (tuple(levels / 255), tuple(1 / (255 * factors))), floats=True, planar=planar)


def _finish(steps: list[Any], context: Context, **data: Any) -> Data:
    """Takes the place of a last Normalize, and of a ToTensorV2 after it."""
    image, normalize, result = data["image"], steps[0], None
    if type(image) is np.ndarray and image.dtype == np.uint8 and image.shape[2:] == (3,):
        terms = (
            np.asarray(part, np.float64).tobytes() for part in (normalize.mean_np, normalize.denominator)
        )
        result = _normalising(*terms, len(steps) > 1).run(Pixels.of(image), 0, context.allocate)
    if result is not None:
        data["image"] = image[:1, :1]  # for the steps to take a shape from
    if result is None or len(data) > 1:
        for step in steps:
            data = step(**data)
    if result is None:
        return data
    return data | {"image": torch.from_numpy(result) if len(steps) > 1 else result}


def _count_finishing(steps: list[Any]) -> int:
    """Returns how many of the last steps `_finish` can do."""
    count = 2 if steps and _name_of(steps[-1]) == "ToTensorV2" else 1
    last = steps[-count:]
    if len(last) < count or _name_of(last[0]) != "Normalize" or any(step.p < 1 for step in last):
        return 0
    is_plain = last[0].normalization == "standard" and not any(step.replay_mode for step in last)
    return count if is_plain and {np.size(last[0].mean_np), np.size(last[0].denominator)} <= {1, 3} else 0


def run_pipeline(pipeline: Any, call: Callable[..., Data], data: Data, context: Context) -> Data:
    """Returns what `call(pipeline, **data)` does. `call` is Compose's own `__call__`."""
    steps, image = list(pipeline.transforms), data["image"]
    is_watched = pipeline.save_applied_params or any(getattr(step, "deterministic", False) for step in steps)
    finishing = 0 if is_watched else _count_finishing(steps)
    starts_with_crop = bool(steps) and _name_of(steps[0]) in _CROPS and not is_watched
    crops = starts_with_crop and type(image) is UndecodedArray and image.is_undecoded
    if type(image) is UndecodedArray and image.is_undecoded and not crops:
        context.note("Decoding: in full, since the pipeline does not start with a crop")
        image.decode_for_transform()
    if context.notes is not None:
        for place, step in enumerate(steps):
            how = "albumentations' own OpenCV code" if _name_of(step) else "your code"
            context.note(f"{type(step).__name__}: {'compiled' if place >= len(steps) - finishing else how}")
    if finishing:
        steps[-finishing:] = [partial(_finish, steps[-finishing:], context)]
    if crops:
        steps[0] = partial(_crop_first, steps[0], context)
    data = {name: value if name == "image" and crops else decoded(value) for name, value in data.items()}
    result = call(_copy_with(pipeline, transforms=steps), **data)
    return result | {"image": decoded(result["image"])}  # for a pipeline that has not applied
