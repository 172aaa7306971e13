"""An image with all that has been asked of it, which one call of the kernel can do."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from benchlib.compiled.paired.span import Span
from benchlib.native.given_steps import GivenWindow
from benchlib.native.photo import Photo
from benchlib.native.single_image import Allocate, ImageProgram, MeanStd, Pixels
from benchlib.transforms import geometry
from benchlib.transforms.geometry import Colour
from benchlib.transforms.steps import Step, Steps

Form = Literal["picture", "bytes", "floats"]


@dataclass(frozen=True)
class PendingImage:
    """An image with work still to do, in this order: a crop, the `later` steps, padding, normalisation.

    What cannot be put in that order is done to the result of what came before.
    """

    photo: Photo | None
    pixels: Callable[[], Pixels]  # for an image that is no photo, or is damaged
    channels: int
    down: Span
    across: Span
    form: Form
    interpolation: str = "nearest"
    later: Steps = ()
    is_by_pixel: bool = True  # whether `later` changes each pixel without regard to the others
    fill: Colour = geometry.BLACK
    mean_std: MeanStd | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.down.size, self.across.size

    @property
    def _is_padded(self) -> bool:
        return any((*self.down.padding, *self.across.padding))

    def _steps(self) -> Steps:
        down, across = self.down, self.across
        box = down.start, across.start, down.length, across.length
        resized, skipped = (down.resized, across.resized), (down.low, across.low)
        steps: list[Step] = [
            GivenWindow((down.shown, across.shown), box, resized, skipped, self.interpolation)
        ]
        if across.is_mirrored:
            steps.append(geometry.Flip(1.0))
        if down.is_mirrored:
            steps.append(geometry.RandomVerticalFlip(1.0))
        steps += self.later
        if self._is_padded:
            (top, bottom), (left, right) = down.padding, across.padding
            steps.append(geometry.Pad((left, top, right, bottom), self.fill))
        return tuple(steps)

    def _only_padding(self) -> "PendingImage":
        colour = np.array(self.fill[: self.channels], np.uint8)
        return self._of(np.broadcast_to(colour, (self.down.size, self.across.size, self.channels)))

    def made(self, allocate: Allocate = np.empty, form: Form | None = None) -> np.ndarray:
        """Returns the image: as (H, W, C) for a picture, and otherwise as (C, H, W)."""
        if not (self.down.shown and self.across.shown):
            return self._only_padding().made(allocate, form)
        form, plain = form or self.form, ((0.0,) * self.channels, (1.0,) * self.channels)
        program = ImageProgram(
            self._steps(), self.mean_std or plain, floats=form == "floats", planar=form != "picture"
        )
        out = program.run(self.photo, 0, allocate) if self.photo else None
        out = program.run(self.pixels(), 0, allocate) if out is None else out
        assert out is not None
        return out

    def _of(self, array: np.ndarray) -> "PendingImage":
        """Returns this image with an (H, W, C) array as its stored pixels, and no step left to do."""
        height, width, channels = array.shape
        spans = Span.whole(height), Span.whole(width)
        return PendingImage(
            None, lambda: Pixels.of(array), channels, *spans, self.form, mean_std=self.mean_std
        )

    def _settled(self) -> "PendingImage":
        return self._of(self.made(form="picture"))

    def resized(self, height: int, width: int, interpolation: str) -> "PendingImage":
        if (height, width) == self.shape[1:]:
            return self
        is_mirrored = self.down.is_mirrored or self.across.is_mirrored
        is_changed = self.down.is_resized or self.across.is_resized or self._is_padded or self.later
        image = self._settled() if is_changed or (is_mirrored and interpolation == "nearest") else self
        down, across = image.down.resized_to(height), image.across.resized_to(width)
        return replace(image, down=down, across=across, interpolation=interpolation)

    def window(self, top: int, left: int, height: int, width: int, fill: Colour) -> "PendingImage":
        """Returns a crop, which has the colour `fill` where it reaches past the image."""
        pads = min(top, left) < 0 or top + height > self.down.size or left + width > self.across.size
        image = (
            self._settled()
            if not self.is_by_pixel or (pads and self._is_padded and fill != self.fill)
            else self
        )
        down, across = image.down.window(top, height), image.across.window(left, width)
        return replace(image, down=down, across=across, fill=fill if pads else image.fill)

    def mirrored(self, vertically: bool) -> "PendingImage":
        image = self if self.is_by_pixel else self._settled()
        return (
            replace(image, down=image.down.mirrored())
            if vertically
            else replace(image, across=image.across.mirrored())
        )

    def then(self, step: Step, is_by_pixel: bool) -> "PendingImage":
        """Returns the image after a step that keeps its size and has no chance."""
        image = self._settled() if self._is_padded else self
        return replace(image, later=(*image.later, step), is_by_pixel=image.is_by_pixel and is_by_pixel)

    def permuted(self, order: list[int]) -> "PendingImage":
        return self._of(self.made(form="bytes")[order].transpose(1, 2, 0))
