"""Runs the parts of a torchvision or timm transform: stretches of them compiled, and the rest as they are."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from benchlib.compiled.albumentations_pipeline import is_pipeline, run_pipeline
from benchlib.compiled.context import Context
from benchlib.compiled.stretch import Stretch, read_stretch, settings_of
from benchlib.compiled.undecoded import pictures
from benchlib.compiled.undecoded.arrays import UndecodedArray
from benchlib.compiled.undecoded.tensors import UndecodedTensor
from benchlib.data.decoding.decode import from_array, to_array
from benchlib.native.photo import Box, Photo
from benchlib.native.single_image import Pixels
from benchlib.transforms.reading.own_code import OnPictures, name_of
from benchlib.transforms.reading.parts import SoFar, flattened, known_name

_CHANNELS_OF_MODE = {"L": 1, "RGB": 3}


class _Kind(NamedTuple):
    """What a transform can tell about an image that the kernel takes."""

    channels: int
    is_picture: bool
    is_tv_image: bool = False


def _kind_of(image: Any) -> _Kind | None:
    if isinstance(image, Image.Image):
        return _Kind(_CHANNELS_OF_MODE[image.mode], True) if image.mode in _CHANNELS_OF_MODE else None
    if type(image) not in (torch.Tensor, tv_tensors.Image, UndecodedTensor):
        return None
    if image.dtype != torch.uint8 or image.ndim != 3 or image.shape[0] not in (1, 3) or not image.is_cpu:
        return None
    return _Kind(image.shape[0], False, type(image) is tv_tensors.Image)


def takes_image(image: Any) -> bool:
    """Returns True for an image that the kernel takes."""
    return _kind_of(image) is not None


def _photo_in(image: Any, context: Context) -> Photo | None:
    if isinstance(image, Image.Image):
        return pictures.photo_in(image, context)
    return image.photo if type(image) is UndecodedTensor else None


def _pixels_of(image: Any) -> Pixels:
    if not isinstance(image, Image.Image):
        return Pixels.of(image.as_subclass(torch.Tensor).numpy().transpose(1, 2, 0))

    def read(box: Box) -> np.ndarray:
        if (box.width, box.height) == image.size:
            return to_array(image)
        return to_array(image.crop((box.left, box.top, box.left + box.width, box.top + box.height)))

    return Pixels(image.height, image.width, read)


def _run_stretch(stretch: Stretch, image: Any, context: Context) -> Any:
    """Returns what the stretch's parts would, or None for an image that only they can deal with."""
    assert stretch.program
    draws = context.draws() if stretch.has_chance else 0
    gives_picture = stretch.result.form == "picture"
    allocate = context.allocate if stretch.is_all and not gives_picture else np.empty
    out = None
    if photo := _photo_in(image, context):
        out = stretch.program.run(photo, draws, allocate)
        context.note("Decoding: compiled, and only as far as the steps need")
    if out is None:
        out = stretch.program.run(_pixels_of(image), draws, allocate)
    if out is None:
        return None
    if gives_picture:
        picture = from_array(out)
        picture.info = image.info.copy()
        return picture
    tensor = torch.from_numpy(out)
    return tensor.as_subclass(tv_tensors.Image) if stretch.gives_tv_image else tensor


def _each_part(transforms: Sequence[Any]) -> list[Any]:
    return [part for transform in transforms for part in flattened(transform)]


def _run_as_it_is(part: Any, image: Any, context: Context, reason: str) -> Any:
    is_stand_in = type(image) in (UndecodedArray, UndecodedTensor)
    if is_stand_in and known_name(part) == "ToPILImage" and part.mode is None:
        photo = image.whole_rgb_photo if type(image) is UndecodedArray else image.photo
        if photo:
            is_gray = type(image) is UndecodedTensor and len(image) == 1
            return pictures.undecoded_picture(photo, "L" if is_gray else "RGB")
    if isinstance(part, OnPictures) and is_pipeline(part.pipeline):
        return part.call_with(
            partial(run_pipeline, part.pipeline, type(part.pipeline).__call__, context=context), image
        )
    context.note(f"{name_of(part)}: your code" + (f", since {reason}" if reason else ""))
    return part(image.decoded() if is_stand_in else image)


def run_parts(transforms: Sequence[Any], image: Any, context: Context) -> Any:
    """Returns what the transforms, one after another, make of the image."""
    settings, done = settings_of(list(transforms)), 0
    parts: list[Any] | None = None  # the usual call, which is compiled whole, does without them
    while parts is None or done < len(parts):
        stretch, reason = None, ""
        if kind := _kind_of(image):
            stretch = _stretch_at(done, transforms, settings, kind, context)
            reason = stretch.stopped_by if stretch else "the transform's settings keep changing"
        if stretch and stretch.program and (result := _run_stretch(stretch, image, context)) is not None:
            if context.notes is not None:
                for part in _each_part(transforms)[done : done + stretch.parts]:
                    context.note(f"{name_of(part)}: compiled")
            if stretch.is_all:
                return result
            image, done = result, done + stretch.parts
        parts = parts or _each_part(transforms)
        if done < len(parts):
            if not kind and known_name(parts[done]) not in ("", "Lambda", "ToPILImage"):
                reason = "what it gets is no 8-bit RGB or gray image"
            image, done = _run_as_it_is(parts[done], image, context, reason), done + 1
    return image


def _stretch_at(
    first: int, transforms: Sequence[Any], settings: object, kind: _Kind, context: Context
) -> Stretch | None:
    def read() -> Stretch:
        start = SoFar(kind.channels, form="picture" if kind.is_picture else "bytes")
        return read_stretch(_each_part(transforms)[first:], start, kind.is_tv_image, context.draws_itself)

    return context.reading((settings, first, kind, *context.draws_itself), read)
