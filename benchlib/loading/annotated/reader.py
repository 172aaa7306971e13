"""Reads one image with its mask or its objects, and checks that they fit each other."""

from dataclasses import dataclass
from typing import Any

import msgspec
from PIL import ExifTags

from benchlib.base.errors import BadImage, BenchlibError
from benchlib.data import mask_files
from benchlib.data.annotations.cells import MASK_FILES, Annotations
from benchlib.data.annotations.objects import Scene, decode_scene
from benchlib.data.decoding.decode import decode, naming_errors, open_image
from benchlib.data.samples import Samples
from benchlib.loading.annotated.example import Example, Stored, geometric_target

_FIRST_SIDEWAYS = 5  # of EXIF's orientations


def header_of(data: bytes, name: str) -> Stored:
    with naming_errors(name, data):
        image = open_image(data)
        may_turn = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if may_turn else 1
    return Stored(data, image.height, image.width, orientation if orientation in range(2, 9) else 1)


@dataclass(frozen=True)
class Reader:
    samples: Samples
    exif: bool | None  # as the user gave it

    @property
    def annotations(self) -> Annotations:
        assert self.samples.targets.annotations
        return self.samples.targets.annotations

    def _is_turned(self, stored: Stored, annotated: tuple[int, int] | None, name: str) -> bool:
        if stored.orientation == 1:
            return False
        if self.exif is not None:
            return self.exif
        if annotated and stored.orientation >= _FIRST_SIDEWAYS and stored.height != stored.width:
            return annotated != (stored.height, stored.width)
        raise BenchlibError(
            f"{name} has an EXIF tag that turns it, and nothing tells whether its annotations are for the "
            "turned image. Give exif=True if they are, and exif=False if they are for the stored pixels."
        )

    def scene(self, index: int) -> Scene:
        try:
            return decode_scene(self.annotations.cells[int(self.samples.labels[index])])
        except msgspec.MsgspecError as error:
            raise BadImage(f"Cannot read the objects of {self.samples.name(index)}: {error}.") from error

    def example(self, index: int, stored: Stored) -> Example:
        samples, name, row = self.samples, self.samples.name(index), int(self.samples.labels[index])
        cells, mask, scene = self.annotations.cells, None, None
        what = cells.name(row) or f"the annotation of {name}"
        if self.annotations.holds == MASK_FILES:
            mask = mask_files.classes_in(cells[row], what, self.annotations.palette)
            annotated: Any = mask.shape
        else:
            scene = self.scene(index)
            annotated = (scene.height, scene.width) if scene.height and scene.width else None
        is_turned = self._is_turned(stored, annotated, name)
        is_sideways = is_turned and stored.orientation >= _FIRST_SIDEWAYS
        size = (stored.width, stored.height) if is_sideways else (stored.height, stored.width)
        if annotated not in (None, size):
            raise BadImage(
                f"{name} is {size[1]} x {size[0]}, but {what} is for {annotated[1]} x {annotated[0]}. "
                "Give both one size."
            )

        def picture() -> Any:
            # As a plain Image, since a transform's `fill` goes by the exact type.
            return decode(stored.data, name, exif=is_turned, bits=samples.bits).copy()

        if scene is None:
            return Example(stored, is_turned, size, picture, mask, None, row, name)
        try:
            geometry = geometric_target(samples.targets).read(scene, size)
            return Example(stored, is_turned, size, picture, *geometry, scene.image_id, name)
        except (ValueError, TypeError, KeyError, msgspec.MsgspecError) as error:
            raise BadImage(f"Cannot read the outlines or keypoints of {name}: {error}.") from error
