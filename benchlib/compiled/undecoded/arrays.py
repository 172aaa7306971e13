"""A stand-in for the array that OpenCV would decode. `stand_ins` decides when one is safe to hand out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchlib.native.photo import Box, Photo

_ALL, _BACKWARDS = slice(None), slice(None, None, -1)
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_OTHER_OPERATORS = (  # noqa: SIM905
    "lt le gt ge eq ne neg pos abs invert bool int float index iter contains setitem repr str format "
    "copy deepcopy reduce_ex sizeof dlpack dlpack_device"
).split()


class Region(NamedTuple):
    """A box of a photo, with its colours in one order or the other."""

    photo: Photo
    box: Box
    is_bgr: bool
    decode_whole: Callable[[], Any]  # by the library itself, as BGR

    @property
    def is_whole(self) -> bool:
        return (self.box.height, self.box.width) == (self.photo.height, self.photo.width)

    def pixels(self) -> np.ndarray:
        import cv2

        top, left, height, width = self.box
        crop, is_bgr = None if self.is_whole else self.photo.crop(self.box), False
        if crop is None:
            crop, is_bgr = self.decode_whole()[top : top + height, left : left + width], True
        if is_bgr != self.is_bgr:
            return cv2.cvtColor(crop, cv2.COLOR_BGR2RGB)
        return crop if self.is_whole else crop.copy()

    def sliced(self, key: Any) -> "Region | None":
        """Returns the region that NumPy's slices take, or None for any other kind of index."""
        keys = list(key) if type(key) is tuple else [key]
        if len(keys) == 2 and keys[0] is Ellipsis:
            keys = [_ALL, _ALL, keys[1]]
        if len(keys) > 3 or not all(type(part) is slice for part in keys):
            return None
        down, across, colours = [*keys, _ALL, _ALL, _ALL][:3]
        rows, columns = range(self.box.height)[down], range(self.box.width)[across]
        if colours not in (_ALL, _BACKWARDS) or not (rows and columns) or (rows.step, columns.step) != (1, 1):
            return None
        box = Box(self.box.top + rows.start, self.box.left + columns.start, len(rows), len(columns))
        return self._replace(box=box, is_bgr=self.is_bgr != (colours == _BACKWARDS))


def decoded(value: Any) -> Any:
    """Hears that something other than a transform has needed a stand-in's pixels."""
    if type(value) is UndecodedArray:
        return value.decoded()
    if type(value) in (list, tuple) and any(type(part) in (UndecodedArray, list, tuple) for part in value):
        parts = [decoded(part) for part in value]
        if any(new is not old for new, old in zip(parts, value, strict=True)):
            return type(value)(parts)
    return value


def call_with_decoded(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return function(*map(decoded, arguments), **{name: decoded(value) for name, value in options.items()})


class Watcher:
    """Is told what becomes of stand-ins."""

    def made(self, stand_in: Any) -> None:
        """Hears that a stand-in has been made."""

    def decoded(self, opener: str) -> None:
        """Something other than a transform has needed its pixels."""


class UndecodedArray:
    """Acts as an (H, W, 3) uint8 array. Its shape, slices and copies need no pixels; all else decodes it."""

    __slots__ = ("__weakref__", "_array", "_base", "_key", "_region", "_watcher")
    _array: np.ndarray | None
    _base: "UndecodedArray | None"  # what it is a view of, by `_key`
    _key: Any
    _region: Region
    _watcher: Watcher

    def __init__(self, region: Region, watcher: Watcher, base: Any = None, key: Any = None) -> None:
        own = {"_array": None, "_base": base, "_key": key, "_region": region, "_watcher": watcher}
        for name, value in own.items():
            object.__setattr__(self, name, value)
        watcher.made(self)

    @property
    def is_undecoded(self) -> bool:
        return self._array is None and (self._base is None or self._base.is_undecoded)

    def decode_for_transform(self) -> np.ndarray:
        """Returns the real array, which is the same for all later calls."""
        if self._array is None:
            array = (
                self._region.pixels() if self._base is None else self._base.decode_for_transform()[self._key]
            )
            object.__setattr__(self, "_array", array)
        assert self._array is not None
        return self._array

    def decoded(self) -> np.ndarray:
        if self.is_undecoded:
            self._watcher.decoded("OpenCV")
        return self.decode_for_transform()

    @property
    def whole_rgb_photo(self) -> Photo | None:
        region = self._region
        return region.photo if self.is_undecoded and region.is_whole and not region.is_bgr else None

    def borrow_crop(self, box: Box) -> np.ndarray | None:
        """Returns a box's pixels, which last until the next kernel runs. None if they cannot be had alone."""
        own, is_inside = self._region.box, min(box.top, box.left) >= 0 and min(box.height, box.width) > 0
        if not (is_inside and box.top + box.height <= own.height and box.left + box.width <= own.width):
            return None
        region = self._region._replace(box=box._replace(top=own.top + box.top, left=own.left + box.left))
        return region.pixels() if region.is_bgr else region.photo.crop(region.box)

    def with_colours_reversed(self) -> "UndecodedArray":
        return UndecodedArray(self._region._replace(is_bgr=not self._region.is_bgr), self._watcher)

    # From here on it is an array.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray  # for isinstance

    def __getattr__(self, name: str) -> Any:
        if self.is_undecoded:
            _, _, height, width = self._region.box
            known = {
                "shape": (height, width, 3),
                "ndim": 3,
                "size": 3 * height * width,
                "dtype": np.dtype("u1"),
            }
            if name in known:
                return known[name]
        return getattr(self.decoded(), name) if hasattr(np.ndarray, name) else getattr(np.empty(0), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.decoded(), name, value)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        if self.is_undecoded and (region := self._region.sliced(key)):
            return UndecodedArray(region, self._watcher, self, key)
        return self.decoded()[key]

    def copy(self, order: Any = "C") -> Any:
        if self.is_undecoded and order == "C":
            return UndecodedArray(self._region, self._watcher)
        return self.decoded().copy(order)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.decoded(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **options: Any) -> Any:
        return call_with_decoded(getattr(ufunc, method), *arguments, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return call_with_decoded(function._implementation, *arguments, **options)

    __hash__ = None  # type: ignore[assignment]


def _forward(operator: str) -> None:
    def method(*arguments: Any, **options: Any) -> Any:
        return call_with_decoded(getattr(np.ndarray, operator), *arguments, **options)

    setattr(UndecodedArray, operator, method)


for _name in (*_OTHER_OPERATORS, *(side + name for name in _ARITHMETIC for side in ("", "r", "i"))):
    _forward(f"__{_name}__")
