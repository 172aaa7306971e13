"""A sample with its annotations before any step, and what each kind of those must be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import torch

from benchlib.data.annotations.cells import Annotations
from benchlib.data.annotations.kinds import ANNOTATED_KINDS
from benchlib.data.annotations.objects import Objects, Scene
from benchlib.data.targets import Targets

Size = tuple[int, int]  # height and width
Geometry = tuple[np.ndarray | None, Objects | None]  # a mask, or objects


class Stored(NamedTuple):
    """An image's file, whose header has been read."""

    data: bytes
    height: int  # this and the width as they are stored
    width: int
    orientation: int
    photo: Any = None  # a backend's own form of it


class Example(NamedTuple):
    """A sample before any step. It has a mask or objects."""

    stored: Stored
    is_turned: bool  # whether the annotations are for the upright image
    size: tuple[int, int]  # of the image that they are for
    decode: Callable[[], Any]  # gives that image, as Pillow's
    mask: np.ndarray | None
    objects: Objects | None
    image_id: int | str
    name: str = ""


class GeometricTarget(ABC):
    """A kind of target that is cropped and flipped with its image. It may differ in length among samples."""

    usual_recipe: str

    def __init__(self, annotations: Annotations) -> None:
        self.annotations = annotations

    @abstractmethod
    def read(self, scene: Scene, size: Size) -> Geometry:
        """Returns the mask or the objects for a scene."""

    @abstractmethod
    def blank(self, size: Size, boxes: Sequence[Sequence[float]]) -> Geometry:
        """Returns annotations for finding out what a transform does."""

    @abstractmethod
    def through_torchvision(self, transform: Any, call: Callable[[Any, Any], Any], example: Example) -> Any:
        """Returns the image and the target after a v2 transform. `call` takes that and the target."""

    @abstractmethod
    def through_albumentations(
        self, pipeline: Any, call: Callable[[dict[str, Any]], Any], example: Example
    ) -> Any:
        """Returns the image and the target after a pipeline. `call` takes its keywords without the image."""

    def delivered(self, target: Any, size: Size) -> Any:
        """Returns a sample's target as the user gets it, for a transformed image of that size."""
        return target

    def collated(self, targets: list[Any], hook: Callable[[Any], Any] | None, stack: "Stack | None") -> Any:
        """Returns a batch's targets after the user's `hook`. `stack` is given if the images have one size."""
        return [*map(hook, targets)] if hook else targets


Stack = Callable[[list[torch.Tensor]], torch.Tensor]  # makes one int64 tensor of several


def geometric_target(targets: Targets) -> GeometricTarget:
    """Returns what handles a source's masks or objects."""
    name = ANNOTATED_KINDS[targets.kind].follows_with
    assert name
    assert targets.annotations
    return resolve_name(name)(targets.annotations)


def plain(value: Any) -> Any:
    """Returns one of torchvision's `tv_tensors` as a plain tensor, and anything else as it is."""
    is_subclass = isinstance(value, torch.Tensor) and type(value) is not torch.Tensor
    return value.as_subclass(torch.Tensor) if is_subclass else value


def as_planes(image: Any) -> torch.Tensor:
    """Returns what an albumentations pipeline gave as (C, H, W)."""
    return (
        image if isinstance(image, torch.Tensor) else torch.from_numpy(np.atleast_3d(image)).permute(2, 0, 1)
    )
