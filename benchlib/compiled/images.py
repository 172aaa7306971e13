"""The kinds of image that compiled steps take, and where their pixels are."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from benchlib.compiled.context import Context
from benchlib.compiled.undecoded import pictures
from benchlib.compiled.undecoded.tensors import UndecodedTensor
from benchlib.data.decoding.decode import to_array
from benchlib.native.photo import Box, Photo
from benchlib.native.single_image import Pixels

_CHANNELS_OF_MODE = {"L": 1, "RGB": 3}


class Kind(NamedTuple):
    """What a transform can tell about an image that the kernel takes."""

    channels: int
    is_picture: bool
    is_tv_image: bool = False


def kind_of(image: Any) -> Kind | None:
    if isinstance(image, Image.Image):
        return Kind(_CHANNELS_OF_MODE[image.mode], True) if image.mode in _CHANNELS_OF_MODE else None
    if type(image) not in (torch.Tensor, tv_tensors.Image, UndecodedTensor):
        return None
    if image.dtype != torch.uint8 or image.ndim != 3 or image.shape[0] not in (1, 3) or not image.is_cpu:
        return None
    return Kind(image.shape[0], False, type(image) is tv_tensors.Image)


def takes_image(image: Any) -> bool:
    """Returns True for an image that the kernel takes."""
    return kind_of(image) is not None


def photo_in(image: Any, context: Context) -> Photo | None:
    if isinstance(image, Image.Image):
        return pictures.photo_in(image, context)
    return image.photo if type(image) is UndecodedTensor else None


def pixels_of(image: Any) -> Pixels:
    if not isinstance(image, Image.Image):
        return Pixels.of(image.as_subclass(torch.Tensor).numpy().transpose(1, 2, 0))

    def read(box: Box) -> np.ndarray:
        if (box.width, box.height) == image.size:
            return to_array(image)
        return to_array(image.crop((box.left, box.top, box.left + box.width, box.top + box.height)))

    return Pixels(image.height, image.width, read)
