"""Has OpenCV give stand-ins for the JPEGs that it is asked to decode."""

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from benchlib.compiled.context import Context
from benchlib.compiled.undecoded.arrays import Region, UndecodedArray, call_with_decoded
from benchlib.compiled.undecoded.stand_ins import StandIns
from benchlib.native.photo import Box, Photo
from benchlib.transforms.pipeline_generators import is_users

_BGR, _IGNORE_ORIENTATION, _RGB = 1, 128, 256  # imread's flags
_JPEG_START = b"\xff\xd8\xff"


def _on_real_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return call_with_decoded(function, *arguments, **options)

    return wrapper


def _is_colour(flags: Any) -> bool:
    return type(flags) is int and flags & ~_IGNORE_ORIENTATION in (_BGR, _RGB)


def _jpeg_in(filename: Any) -> bytes:
    """Returns the bytes of a JPEG file, and none for any other or for one that cannot be read."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(filename)).st_mode):
            file = os.open(filename, os.O_RDONLY)
            try:
                if os.read(file, len(_JPEG_START)) == _JPEG_START:
                    return os.pread(file, status.st_size, 0)
            finally:
                os.close(file)
    return b""


def _replace_imported(new_by_id: dict[int, Any]) -> None:
    """Replaces functions in the user's own modules, which may have imported them by name."""
    # A library has thousands of modules, and looking at each would take a tenth of a second for each worker.
    libraries = {name for name in list(sys.modules) if "." not in name and not is_users(name)} | {"benchlib"}
    for name in [name for name in list(sys.modules) if name.partition(".")[0] not in libraries]:
        if type(module := sys.modules[name]) is ModuleType and is_users(name):
            for key, value in list(vars(module).items()):
                if type(value) is BuiltinFunctionType and id(value) in new_by_id:
                    setattr(module, key, new_by_id[id(value)])


def defer_decoding(context: Context, stand_ins: StandIns) -> None:
    """Changes OpenCV in this process. Its other functions decode any stand-in that they are given."""
    import cv2

    own, own_imdecode = dict(vars(cv2)), cv2.imdecode
    for name, function in own.items():
        if isinstance(function, BuiltinFunctionType):
            setattr(cv2, name, _on_real_arrays(function))
    torch.from_numpy = _on_real_arrays(torch.from_numpy)
    real_imread, real_imdecode, real_cvt_color = cv2.imread, cv2.imdecode, cv2.cvtColor

    def stand_in(data: bytes, flags: int) -> UndecodedArray | None:
        photo, orientation = Photo.checked(data, context.jpeg_index), flags & _IGNORE_ORIENTATION
        if photo and not orientation:
            photo = photo.as_exif_says()
        if photo is None:
            return None
        decode_whole = partial(own_imdecode, np.frombuffer(data, np.uint8), _BGR | orientation)
        whole = Box(0, 0, photo.height, photo.width)
        return UndecodedArray(Region(photo, whole, not flags & _RGB, decode_whole), stand_ins)

    def watched(image: Any, flags: Any) -> Any:
        return stand_ins.watch(image) if _is_colour(flags) else image

    def imread(filename: Any, *arguments: Any, **options: Any) -> Any:
        flags = options.get("flags", arguments[0] if arguments else _BGR)
        is_plain = len(arguments) + len(options) <= 1 and "dst" not in options and _is_colour(flags)
        is_plain = is_plain and isinstance(filename, str | Path) and os.name == "posix"
        if is_plain and stand_ins.are_allowed and (image := stand_in(_jpeg_in(filename), flags)) is not None:
            return image
        return watched(real_imread(filename, *arguments, **options), flags)

    def imdecode(buf: Any, flags: Any) -> Any:
        is_plain = type(buf) is np.ndarray and buf.dtype == np.uint8 and buf.ndim == 1 and _is_colour(flags)
        if is_plain and stand_ins.are_allowed and (image := stand_in(buf.tobytes(), flags)) is not None:
            return image
        return watched(real_imdecode(buf, flags), flags)

    def cvt_color(src: Any, code: Any, *arguments: Any, **options: Any) -> Any:
        if code != cv2.COLOR_BGR2RGB or arguments or options:  # which is also RGB2BGR
            return real_cvt_color(src, code, *arguments, **options)
        if type(src) is UndecodedArray and src.is_undecoded:
            return src.with_colours_reversed()
        return stand_ins.watch(real_cvt_color(src, code))

    vars(cv2).update(imread=imread, imdecode=imdecode, cvtColor=cvt_color)
    _replace_imported(
        {id(own[name]): now for name, now in vars(cv2).items() if now is not own.get(name, now)}
    )
