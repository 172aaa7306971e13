"""Runs a v2 transform's parts on a sample in which placeholders stand for the image and the masks.

A placeholder has the type and shape of the real thing, and no pixels. Only parts that are known to reach
pixels through `_call_kernel` ever see one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchlib.compiled.context import Context
from benchlib.compiled.images import kind_of, photo_in, pixels_of
from benchlib.compiled.paired.functionals import GEOMETRIC, OF_COLOURS, Pending
from benchlib.compiled.paired.iou_crop import draw_crop
from benchlib.compiled.paired.pending_image import PendingImage
from benchlib.compiled.paired.pending_mask import PendingMask
from benchlib.compiled.paired.span import Span
from benchlib.compiled.undecoded.tensors import UndecodedTensor
from benchlib.data.decoding.decode import from_array
from benchlib.native.photo import Photo
from benchlib.native.single_image import Allocate, Pixels
from benchlib.transforms.paired_recipes import OwnStep
from benchlib.transforms.reading.of_torchvision import Unknown
from benchlib.transforms.reading.own_code import name_of
from benchlib.transforms.reading.parts import flattened, is_altered

_PENDING = "_benchlib_pending"
_THROUGH_KERNELS = {
    "CenterCrop", "ColorJitter", "GaussianBlur", "Normalize", "Pad", "RandomAffine", "RandomCrop",
    "RandomGrayscale", "RandomHorizontalFlip", "RandomIoUCrop", "RandomPhotometricDistort", "RandomResize",
    "RandomResizedCrop", "RandomRotation", "RandomShortestSize", "RandomVerticalFlip", "RandomZoomOut",
    "Resize", "ScaleJitter", "ToDtype",
}  # fmt: skip
_OF_BOXES = {"ClampBoundingBoxes", "ClampKeyPoints", "ConvertBoundingBoxFormat", "Identity"}
_TYPE_AFTER = {"ToImage": tv_tensors.Image, "PILToTensor": torch.Tensor, "ToTensor": torch.Tensor}
_CHOOSING = {"RandomApply", "RandomChoice"}


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    """Returns the sample with each part changed. Containers of other types are parts themselves."""
    if type(value) in (tuple, list):
        return type(value)([_each(change, part) for part in value])
    if type(value) is dict:
        return {key: _each(change, part) for key, part in value.items()}
    return change(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _each(found.append, value)
    return found


def _pending_in(value: Any) -> Pending | None:
    return vars(value).get(_PENDING) if isinstance(value, torch.Tensor | Image.Image) else None


def _placeholder(pending: Pending, kind: type, info: Any = None) -> Any:
    placeholder: Any
    if isinstance(pending, PendingImage) and pending.form == "picture":
        placeholder = Image.Image()
        placeholder.__class__ = kind
        vars(placeholder).update(
            _mode="RGB" if pending.channels == 3 else "L", _size=pending.shape[:0:-1], info=info
        )
    else:
        is_float = isinstance(pending, PendingImage) and pending.form == "floats"
        placeholder = torch.empty(
            pending.shape, dtype=torch.float32 if is_float else torch.uint8, device="meta"
        )
        placeholder = placeholder if kind is torch.Tensor else placeholder.as_subclass(kind)
    setattr(placeholder, _PENDING, pending)
    return placeholder


def placeholder_of(photo: Photo, decode: Callable[[], np.ndarray]) -> Image.Image:
    """Returns a placeholder for a photo's RGB picture. `decode` gives its pixels, should it be damaged."""
    spans = Span.whole(photo.height), Span.whole(photo.width)
    return _placeholder(
        PendingImage(photo, lambda: Pixels.of(decode()), 3, *spans, "picture"), Image.Image, {}
    )


def _real(value: Any, allocate: Allocate = np.empty) -> Any:
    """Returns what a placeholder stands for, and any other value as it is."""
    if (pending := _pending_in(value)) is None:
        return value.decoded() if type(value) is UndecodedTensor else value
    if isinstance(value, Image.Image):
        picture = from_array(pending.made())
        picture.info = dict(value.info)
        return picture
    tensor = torch.from_numpy(pending.made(allocate))
    return tensor if type(value) is torch.Tensor else tensor.as_subclass(type(value))


def _image_in(leaves: Sequence[Any]) -> Any:
    """Returns what v2 takes for the image: the first that says so, or else the first plain tensor."""
    images = [leaf for leaf in leaves if isinstance(leaf, Image.Image | tv_tensors.Image | tv_tensors.Video)]
    plain = (leaf for leaf in leaves if type(leaf) in (torch.Tensor, UndecodedTensor))
    return images[0] if images else next(plain, None)


def _with_placeholders(sample: Any, context: Context) -> Any:
    leaves = _leaves(sample)
    if any(isinstance(leaf, dict | list | tuple) for leaf in leaves):  # a subclass, which v2 may look into
        return sample
    image = _image_in(leaves)

    def stand_for(value: Any) -> Any:
        if (pending := _pending_in(value)) is not None:
            if isinstance(pending, PendingImage) and pending.photo:
                context.note("Decoding: compiled, and only as far as the steps need")
            return value
        if type(value) is tv_tensors.Mask and value.ndim >= 2 and value.is_cpu and min(value.shape[-2:]) > 0:
            return _placeholder(PendingMask.of(value.as_subclass(torch.Tensor).numpy()), tv_tensors.Mask)
        if value is not image or (kind := kind_of(value)) is None:
            return _real(value)
        height, width = value.size[::-1] if kind.is_picture else value.shape[1:]
        if photo := photo_in(value, context):
            context.note("Decoding: compiled, and only as far as the steps need")
        spans = Span.whole(height), Span.whole(width)
        pending = PendingImage(
            photo, partial(pixels_of, value), kind.channels, *spans, "picture" if kind.is_picture else "bytes"
        )
        shown = torch.Tensor if type(value) is UndecodedTensor else type(value)
        return _placeholder(pending, shown, getattr(value, "info", None))

    return _each(stand_for, sample)


def _call_kernel(part: Any, functional: Any, value: Any, *arguments: Any, **options: Any) -> Any:
    """Takes the place of the part's own `_call_kernel`."""
    if (pending := _pending_in(value)) is not None:
        name = functional.__name__
        if isinstance(pending, PendingMask) and name in OF_COLOURS:
            return value
        if change := GEOMETRIC.get(name) or OF_COLOURS.get(name):
            try:
                kind = Image.Image if isinstance(value, Image.Image) else type(value)
                return _placeholder(
                    change(pending, *arguments, **options), kind, getattr(value, "info", None)
                )
            except (Unknown, TypeError, ValueError):  # torchvision will do it, or say what is wrong
                pass
    return part._call_kernel(functional, _real(value), *arguments, **options)


def _twin(part: Any, **changes: Any) -> Any:
    twin = object.__new__(type(part))
    vars(twin).update(vars(part), **changes)
    return twin


def _converted(name: str, value: Any) -> Any:
    """Returns one part of a sample after `ToImage` or its kin."""
    pending = _pending_in(value)
    if not isinstance(pending, PendingImage) or (pending.form != "picture" and name != "ToImage"):
        return value
    form = "floats" if name == "ToTensor" else "bytes" if pending.form == "picture" else pending.form
    return _placeholder(replace(pending, form=form), _TYPE_AFTER[name])


def _purified(value: Any) -> Any:
    if (pending := _pending_in(value)) is not None and isinstance(value, torch.Tensor):
        return _placeholder(pending, torch.Tensor)
    return value.as_subclass(torch.Tensor) if isinstance(value, tv_tensors.TVTensor) else value


def _name_in_v2(part: Any) -> str:
    is_theirs = type(part).__module__.startswith("torchvision.transforms.v2.")
    return type(part).__name__ if is_theirs and not is_altered(part) else ""


def _run_part(part: Any, context: Context, *inputs: Any) -> Any:
    """Returns what the part does for these inputs, which may hold placeholders, as may the result."""
    name, sample = _name_in_v2(part), inputs if len(inputs) > 1 else inputs[0]

    def call(transform: Any, sample: Any) -> Any:
        return transform(*sample) if len(inputs) > 1 else transform(sample)

    if name in _CHOOSING:
        inner = [partial(_run_parts, [one], context) for one in part.transforms]
        return call(_twin(part, transforms=inner), sample)
    if name in _THROUGH_KERNELS or isinstance(part, OwnStep):
        context.note(f"{name_of(part)}: compiled")
        twin = _twin(part, _call_kernel=partial(_call_kernel, part))
        if name == "RandomIoUCrop":
            twin.make_params = partial(draw_crop, part)
        return call(twin.forward, _with_placeholders(sample, context))
    if name in _TYPE_AFTER:
        sample = _with_placeholders(sample, context)
        images = [
            leaf for leaf in _leaves(sample) if isinstance(leaf, Image.Image | np.ndarray | tv_tensors.Image)
        ]
        if isinstance(_pending_in(image := _image_in(_leaves(sample))), PendingImage) and all(
            one is image for one in images
        ):
            context.note(f"{name}: compiled")
            return _each(partial(_converted, name), sample)
    elif name == "ToPureTensor" and all(
        not isinstance(leaf, dict | list | tuple) for leaf in _leaves(sample)
    ):
        return _each(_purified, sample)
    elif name in _OF_BOXES or name == "SanitizeBoundingBoxes":
        if name == "SanitizeBoundingBoxes":  # which takes objects out of the masks
            sample = _each(
                lambda value: _real(value) if isinstance(value, tv_tensors.Mask) else value, sample
            )
        return call(part, sample)
    context.note(f"{name_of(part)}: your code")
    return call(part, _each(_real, sample))


def _run_parts(transforms: Sequence[Any], context: Context, *inputs: Any) -> Any:
    outputs, is_several = inputs if len(inputs) > 1 else inputs[0], len(inputs) > 1
    for part in (part for transform in transforms for part in flattened(transform)):
        outputs = _run_part(part, context, *(outputs if is_several else (outputs,)))
    return outputs


def takes_sample(transform: Any, inputs: Sequence[Any]) -> bool:
    """Returns True for a v2 Compose that is called with more than an image."""
    is_sample = len(inputs) > 1 or (len(inputs) == 1 and type(inputs[0]) in (dict, list, tuple))
    return is_sample and isinstance(transform, v2.Compose) and hasattr(v2.Transform, "_call_kernel")


def run_on_sample(transforms: Sequence[Any], inputs: Sequence[Any], context: Context) -> Any:
    """Returns what the transforms, one after another, make of the inputs."""
    return _each(partial(_real, allocate=context.allocate), _run_parts(transforms, context, *inputs))
