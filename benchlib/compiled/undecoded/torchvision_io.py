"""Has `torchvision.io` give stand-ins for the JPEGs that it is asked to decode."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from benchlib.compiled.context import Context
from benchlib.compiled.undecoded.stand_ins import StandIns
from benchlib.compiled.undecoded.tensors import UndecodedTensor
from benchlib.native.photo import Photo

_UNCHANGED, _GRAY, _RGB = 0, 1, 3  # ImageReadMode


def _decode_bytes(decode: Callable[..., Any], data: bytes, mode: int, turns: bool) -> torch.Tensor:
    return decode(torch.frombuffer(bytearray(data), dtype=torch.uint8), mode, turns)


def _deferring(decode: Callable[..., Any], context: Context, stand_ins: StandIns) -> Callable[..., Any]:
    def stand_in(encoded: Any, mode: int, turns: bool) -> UndecodedTensor | None:
        if encoded.dtype != torch.uint8 or encoded.ndim != 1 or not encoded.is_cpu:
            return None
        photo = Photo.checked(encoded.numpy().tobytes(), context.jpeg_index)
        if photo and turns:
            photo = photo.as_exif_says()
        if photo is None or not (mode in (_UNCHANGED, _RGB) or (mode, photo.channels) == (_GRAY, 1)):
            return None
        channels = 3 if mode == _RGB else photo.channels
        return UndecodedTensor(
            photo, channels, partial(_decode_bytes, decode, photo.data, mode, turns), stand_ins
        )

    def deferring(encoded: Any, mode: int, apply_exif_orientation: bool = False) -> Any:
        if stand_ins.are_allowed and (image := stand_in(encoded, mode, apply_exif_orientation)) is not None:
            return image
        image = decode(encoded, mode, apply_exif_orientation)
        return stand_ins.watch(image) if bytes(encoded[:2].tolist()) == b"\xff\xd8" else image

    return deferring


def defer_decoding(context: Context, stand_ins: StandIns) -> None:
    """Changes the operators behind `decode_image`, `read_image` and `decode_jpeg`, in this process."""
    for name in ("decode_image", "decode_jpeg"):
        with suppress(AttributeError):  # a build of torchvision without its decoders
            setattr(torch.ops.image, name, _deferring(getattr(torch.ops.image, name), context, stand_ins))
