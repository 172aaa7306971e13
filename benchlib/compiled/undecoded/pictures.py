"""Pillow's images, left undecoded.

Such an image is a real one of Pillow's, which holds a `Photo` in place of its pixels. All of Pillow reaches
pixels through the property `im`, so that is where they are decoded.
"""

import itertools
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from benchlib.compiled.context import Context
from benchlib.compiled.undecoded.arrays import UndecodedArray
from benchlib.native.photo import UPRIGHT, Box, Photo

_PHOTO, _CROPS = "_benchlib_photo", "_benchlib_crops"
_MOST_CROPS = 4  # of one image. For more, decoding all of it once is quicker
_TURN_OF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ORIENTATION_OF_TURN = {turn: orientation for orientation, turn in _TURN_OF_ORIENTATION.items()}


def _held_photo(image: Any) -> Photo | None:
    return vars(image).get(_PHOTO) if image._im is None else None


def _photo_in_file(image: Any, context: Context) -> Photo | None:
    """Returns the photo in the file of a JPEG that is open and not yet loaded."""
    is_unloaded = type(image) is JpegImageFile and image.tile and image.fp
    if not is_unloaded or image.decoderconfig or image.mode not in ("RGB", "L"):  # `draft` sets the first
        return None
    image.fp.seek(0)
    photo = Photo.checked(image.fp.read(), context.jpeg_index)
    return photo if photo and (photo.width, photo.height) == image.size else None


def photo_in(image: Image.Image, context: Context) -> Photo | None:
    """Returns the photo of an image whose pixels have not been decoded, and otherwise None."""
    return _held_photo(image) or _photo_in_file(image, context)


def undecoded_picture(photo: Photo, mode: str, info: dict[Any, Any] | None = None) -> Image.Image:
    """Returns an image of the photo. It works only once `defer_decoding` has been called."""
    picture = Image.Image()
    vars(picture).update({_PHOTO: photo, "_mode": mode, "_size": (photo.width, photo.height)})
    picture.info = dict(info or {})
    return picture


def _decoded(photo: Photo, mode: str) -> Image.Image:
    turn, stored_mode = _TURN_OF_ORIENTATION.get(photo.orientation), "L" if photo.channels == 1 else "RGB"
    stored = photo.turned(photo.orientation)  # which swaps the sides back
    picture = Image.frombytes(stored_mode, (stored.width, stored.height), photo.data, "jpeg", stored_mode, "")
    picture = picture if mode == stored_mode else picture.convert(mode)
    return picture if turn is None else picture.transpose(turn)


class _PixelAccess:
    """What `load` returns for an image that stays undecoded."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    def __getattr__(self, name: str) -> Any:
        return getattr(self._image.im.pixel_access(0), name)

    def __getitem__(self, place: Any) -> Any:
        return self._image.im.pixel_access(0)[place]

    def __setitem__(self, place: Any, colour: Any) -> None:
        self._image.im.pixel_access(0)[place] = colour


def defer_decoding(context: Context) -> None:
    """Changes Pillow, in this process, so that a JPEG is decoded only when its pixels are needed."""
    own: dict[str, Any] = dict(vars(Image.Image))
    own_load_jpeg, own_fromarray = JpegImageFile.load, Image.fromarray

    def im(image: Any) -> Any:
        if photo := _held_photo(image):
            context.note_decoded("Pillow")
            image._im = _decoded(photo, image.mode).im
            vars(image).pop(_PHOTO, None)
        return own["im"].fget(image)

    def load(image: Any) -> Any:
        return _PixelAccess(image) if _held_photo(image) else own["load"](image)

    def load_jpeg(image: Any) -> Any:
        if photo := _photo_in_file(image, context):
            if image._exclusive_fp:
                image.fp.close()
            image.fp, image.tile, image.readonly, image.map = None, [], 0, None  # as loading leaves them
            setattr(image, _PHOTO, photo)
        return _PixelAccess(image) if _held_photo(image) else own_load_jpeg(image)

    def loaded_photo(image: Any) -> Photo | None:
        if type(image) is JpegImageFile:
            image.load()
        return _held_photo(image)

    def copy(image: Any) -> Any:
        photo = loaded_photo(image)
        return undecoded_picture(photo, image.mode, image.info) if photo else own["copy"](image)

    def convert(image: Any, *arguments: Any, **options: Any) -> Any:
        if (*arguments, *options.values()) == ("RGB",) and (photo := loaded_photo(image)):
            return undecoded_picture(photo, "RGB", image.info)
        return own["convert"](image, *arguments, **options)

    def transpose(image: Any, method: Any) -> Any:
        photo = loaded_photo(image)
        if photo and photo.orientation == UPRIGHT and method in _ORIENTATION_OF_TURN:
            return undecoded_picture(photo.turned(_ORIENTATION_OF_TURN[method]), image.mode, image.info)
        return own["transpose"](image, method)

    def crop(image: Any, box: Any = None) -> Any:
        photo = loaded_photo(image)
        if (
            photo
            and box is not None
            and next(vars(image).setdefault(_CROPS, itertools.count())) < _MOST_CROPS
        ):
            left, top, right, bottom = (int(round(side)) for side in box)  # noqa: RUF046 - as Pillow does it
            wanted = Box(top, left, bottom - top, right - left)
            if photo.has(wanted) and (pixels := photo.crop(wanted)) is not None:
                context.note("Decoding: compiled, and only for the crop")
                picture = own_fromarray(np.array(pixels if image.mode == "RGB" else pixels[..., 0]))
                return image._new(picture.im.copy() if picture.readonly else picture.im)
        return own["crop"](image, box)

    def fromarray(obj: Any, mode: Any = None) -> Any:
        if type(obj) is UndecodedArray and mode in (None, "RGB") and (photo := obj.whole_rgb_photo):
            return undecoded_picture(photo, "RGB")
        return own_fromarray(obj, mode)

    for method in (load, copy, convert, transpose, crop):
        setattr(Image.Image, method.__name__, method)
    Image.Image.im = property(im, own["im"].fset)  # type: ignore[assignment, method-assign]
    JpegImageFile.load, Image.fromarray = load_jpeg, fromarray  # type: ignore[assignment, method-assign]
