"""Runs the parts of a torchvision or timm transform: stretches of them compiled, and the rest as they are."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from benchlib.compiled.albumentations_pipeline import is_pipeline, run_pipeline
from benchlib.compiled.context import Context
from benchlib.compiled.images import Kind, kind_of, photo_in, pixels_of
from benchlib.compiled.stretch import Stretch, read_stretch, settings_of
from benchlib.compiled.undecoded import pictures
from benchlib.compiled.undecoded.arrays import UndecodedArray
from benchlib.compiled.undecoded.tensors import UndecodedTensor
from benchlib.data.decoding.decode import from_array
from benchlib.transforms.reading.own_code import OnPictures, name_of
from benchlib.transforms.reading.parts import SoFar, flattened, known_name


def _run_stretch(stretch: Stretch, image: Any, context: Context) -> Any:
    """Returns what the stretch's parts would, or None for an image that only they can deal with."""
    assert stretch.program
    draws = context.draws() if stretch.has_chance else 0
    gives_picture = stretch.result.form == "picture"
    allocate = context.allocate if stretch.is_all and not gives_picture else np.empty
    out = None
    if photo := photo_in(image, context):
        out = stretch.program.run(photo, draws, allocate)
        context.note("Decoding: compiled, and only as far as the steps need")
    if out is None:
        out = stretch.program.run(pixels_of(image), draws, allocate)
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
        if kind := kind_of(image):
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
    first: int, transforms: Sequence[Any], settings: object, kind: Kind, context: Context
) -> Stretch | None:
    def read() -> Stretch:
        start = SoFar(kind.channels, form="picture" if kind.is_picture else "bytes")
        return read_stretch(_each_part(transforms)[first:], start, kind.is_tv_image, context.draws_itself)

    return context.reading((settings, first, kind, *context.draws_itself), read)
