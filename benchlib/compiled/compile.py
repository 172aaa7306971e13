"""`benchlib.compile`."""

import copy
import io
import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.io import decode_image

from benchlib.base.errors import BenchlibError, check_bool
from benchlib.compiled.albumentations_pipeline import is_pipeline, run_pipeline
from benchlib.compiled.context import Context
from benchlib.compiled.images import photo_in, takes_image
from benchlib.compiled.own_loader_context import OwnLoaderContext
from benchlib.compiled.paired.run import placeholder_of, run_on_sample, takes_sample
from benchlib.compiled.torchvision_parts import run_parts
from benchlib.compiled.undecoded.arrays import Region, UndecodedArray, Watcher
from benchlib.compiled.undecoded.tensors import UndecodedTensor
from benchlib.data.decoding.decode import to_array
from benchlib.native.jpeg_index import JpegIndex
from benchlib.native.kernels.library import compiled_fill
from benchlib.native.photo import Box, Photo
from benchlib.transforms.pipeline_generators import PipelineGenerators
from benchlib.transforms.reading.parts import TO_BYTES, TO_FLOATS, flattened, known_name

_FILE = (str, os.PathLike, bytes, bytearray, memoryview)
_FOR_TENSORS = ("Normalize", "ToDtype", "ConvertImageDtype", "RandomErasing")
_MAY_CONVERT = ("", "Lambda", "ToPILImage", *TO_BYTES, *TO_FLOATS)  # the first stands for the user's own code


def _bytes_of(file: Any) -> bytes:
    return Path(file).read_bytes() if isinstance(file, str | os.PathLike) else bytes(file)


def _as_picture(file: Any) -> Image.Image:
    """Returns the file as torchvision's `pil_loader` would, but not yet loaded where it is RGB already."""
    picture = Image.open(io.BytesIO(_bytes_of(file)))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _takes_tensors(transform: Any) -> bool:
    """Returns True for a transform with a step for tensors, before which nothing could make one."""
    for name in map(known_name, flattened(transform)):
        if name in _FOR_TENSORS:
            return True
        if name in _MAY_CONVERT:
            return False
    return False


def _as_tensor(file: Any, context: Context) -> torch.Tensor:
    """Returns the file as `decode_image` in the mode RGB would, or a stand-in for that."""
    data = _bytes_of(file)
    decode = partial(decode_image, torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB")
    photo = Photo.checked(data, context.jpeg_index)
    return UndecodedTensor(photo, 3, decode, Watcher()) if photo else decode()


def _as_array(file: Any, context: Context) -> Any:
    """Returns the file as `cv2.imread` and `cv2.cvtColor` to RGB would, or a stand-in for that."""
    import cv2

    data = _bytes_of(file)
    decode: Callable[[], Any] = partial(cv2.imdecode, np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    photo = Photo.checked(data, context.jpeg_index)
    if photo := photo and photo.as_exif_says():
        return UndecodedArray(Region(photo, Box(0, 0, photo.height, photo.width), False, decode), Watcher())
    if not data or (pixels := decode()) is None:
        name = file if isinstance(file, str | os.PathLike) else "the image's bytes"
        raise BenchlibError(f"OpenCV cannot decode {name}. Replace or remove it.")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


class CompiledTransform:
    """A transform that is called as the original is, and runs compiled as far as it can."""

    def __init__(self, transform: Callable[..., Any], jpeg_index: bool) -> None:
        self.transform, self._keeps_index = transform, jpeg_index

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledTransform, (self.transform, self._keeps_index)

    def __repr__(self) -> str:
        return f"benchlib.compile({self.transform!r})"

    @cached_property
    def _context(self) -> OwnLoaderContext:
        return OwnLoaderContext(JpegIndex.named("benchlib.compile") if self._keeps_index else None)

    @cached_property
    def _generators(self) -> PipelineGenerators:
        return PipelineGenerators(self.transform)

    def _run_pipeline(self, data: dict[str, Any]) -> Any:
        self._generators.seed(self._context.draws())
        if isinstance(data.get("image"), _FILE):
            data["image"] = _as_array(data["image"], self._context)
        if not isinstance(data.get("image"), np.ndarray):
            return self.transform(**data)
        return run_pipeline(self.transform, type(self.transform).__call__, data, self._context)

    def _opened(self, image: Any) -> Any:
        if not isinstance(image, _FILE):
            return image
        return _as_tensor(image, self._context) if _takes_tensors(self.transform) else _as_picture(image)

    def __call__(self, *inputs: Any, **data: Any) -> Any:
        if is_pipeline(self.transform) and not inputs:
            return self._run_pipeline(data)
        if not inputs:
            return self.transform(**data)
        image = self._opened(inputs[0])
        if takes_sample(self.transform, inputs) and not data:
            if image is not inputs[0] and isinstance(image, Image.Image):  # `fill` goes by the exact type
                photo = photo_in(image, self._context)
                image = placeholder_of(photo, partial(to_array, image)) if photo else image.copy()
            return run_on_sample([self.transform], (image, *inputs[1:]), self._context)
        if len(inputs) > 1 or data:
            return self.transform(
                image.decoded() if type(image) is UndecodedTensor else image, *inputs[1:], **data
            )
        run = partial(run_parts, [self.transform], image, self._context)
        return run() if takes_image(image) else self._context.run_uncompiled(run)


def compile(transform: Callable[..., Any], *, jpeg_index: bool = True) -> Callable[..., Any]:
    """Returns a faster version of a torchvision, timm or albumentations transform, for any loader.

    It is called as the original is, returns what that returns, and can be pickled. In place of an image it
    also takes a path or a file's bytes. Of those, and of an image that Pillow has not yet loaded, it decodes
    only what it needs. It draws from torch's generator, so a DataLoader seeds it.

    Args:
        transform: The transform. Steps that cannot be compiled run as they are.
        jpeg_index: False keeps no index of the JPEGs in the cache, which makes later epochs slower.
    """
    if not callable(transform):
        raise BenchlibError(f"{transform!r} is no transform. Give torchvision's, timm's or albumentations'.")
    check_bool("jpeg_index", jpeg_index)
    compiled_fill()  # once, and not in each worker
    # A pipeline holds its generators, which are set anew for each image.
    return CompiledTransform(copy.deepcopy(transform) if is_pipeline(transform) else transform, jpeg_index)
