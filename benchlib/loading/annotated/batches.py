"""Transforms images together with their masks or objects, and collates them into batches."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms import v2

from benchlib.base.errors import BenchlibError
from benchlib.base.randomness import callers_randomness_kept, seed_all, seeded
from benchlib.data.samples import Samples
from benchlib.loading.annotated.example import Example, Stored, geometric_target, plain
from benchlib.loading.annotated.mosaic import mosaic
from benchlib.loading.annotated.reader import Reader, header_of
from benchlib.loading.finish import AsGiven
from benchlib.loading.settings import Settings
from benchlib.transforms.paired_recipes import in_torchvision
from benchlib.transforms.pipeline_generators import PipelineGenerators
from benchlib.transforms.reading.own_code import OnPictures, name_of
from benchlib.transforms.reading.parts import flattened

_PROBED_SIZES = ((600, 900), (1100, 700), (640, 640))


class AnnotatedBatches:
    """Makes batches with Pillow and the transform itself. It is what other backends must agree with."""

    def __init__(self, samples: Samples, settings: Settings) -> None:
        assert settings.paired
        self.samples, self.settings, self.paired = samples, settings, settings.paired
        self.reader, self.kind = Reader(samples, settings.given_exif), geometric_target(samples.targets)
        self.transform = self.paired.transform
        if self.transform is None:
            self.transform = in_torchvision(self.paired, settings.augment, settings.dtype != "uint8")
        self._check_moves_targets()
        self.has_mosaic = self.paired.recipe == "yolo" and settings.augment
        if self.has_mosaic and samples.targets.kind == "mask":
            raise BenchlibError("A mosaic is for objects. For masks, give recipe='segmentation'.")
        chosen = settings.selection.chosen(samples)
        self.others = np.arange(len(samples)) if chosen is None else chosen  # that a mosaic may take
        self.has_one_size = self._probe_sizes()

    def _check_moves_targets(self) -> None:
        for part in flattened(self.transform):
            module = type(part).__module__
            if module.startswith("timm.") or module == "torchvision.transforms.transforms":
                raise BenchlibError(
                    f"{name_of(part)} takes only an image, so the annotations would stay behind. Use "
                    "torchvision.transforms.v2, or albumentations."
                )
        if type(self.transform).__module__ == "torchvision.transforms.transforms":
            raise BenchlibError("This Compose takes only an image. Use that of torchvision.transforms.v2.")

    @property
    def step_names(self) -> list[str]:
        return ["Mosaic"] * self.has_mosaic + [name_of(part) for part in flattened(self.transform)]

    def _stored(self, index: int, data: bytes) -> Stored:
        return header_of(data, self.samples.name(index))

    def _picture(self, example: Example) -> Any:
        return example.decode()

    def _call(self, transform: Any, picture: Any, target: Any) -> Any:
        return transform(picture, target)

    def _call_pipeline(self, pipeline: Any, example: Example, data: dict[str, Any]) -> Any:
        return pipeline(**data | {"image": np.array(example.decode())})

    def example(self, index: int, data: bytes | None = None) -> Example:
        return self.reader.example(index, self._stored(index, data or self.samples.encoded(index) or b""))

    def _through_v2(self, transform: Any, example: Example, picture: Any = None) -> tuple[Any, Any]:
        def call(transform: Any, target: Any) -> Any:
            result = self._call(transform, self._picture(example) if picture is None else picture, target)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise BenchlibError(
                    f"The transform returned a {type(result).__name__}. Return the image and its target."
                )
            return result

        return self.kind.through_torchvision(transform, call, example)

    def transformed(self, example: Example, picture: Image.Image | None = None) -> tuple[torch.Tensor, Any]:
        """Returns the image as (C, H, W), and its mask or a dict of its objects."""
        if isinstance(self.transform, OnPictures):
            pipeline = self.transform.pipeline
            call = partial(self._call_pipeline, pipeline, example)
            image, target = self.kind.through_albumentations(pipeline, call, example)
        else:
            image, target = self._through_v2(self.transform, example, picture)
        if isinstance(image, Image.Image):
            image = v2.functional.pil_to_tensor(image)
            image = image if self.settings.dtype == "uint8" else image / 255
        image = plain(image)
        if self.settings.dtype_is_given and image.dtype != self.settings.torch_dtype:
            image = v2.functional.to_dtype(image, self.settings.torch_dtype, scale=True)
        return image, self.kind.delivered(target, image.shape[-2:])

    def blank(self, height: int, width: int, boxes: Sequence[Sequence[float]]) -> Example:
        """Returns an example of that size, for finding out what the transform does."""
        stored, picture = Stored(b"", height, width, 1), partial(Image.new, "RGB", (width, height))
        return Example(stored, False, (height, width), picture, *self.kind.blank((height, width), boxes), 0)

    def _probe_sizes(self) -> bool:
        """Returns True if the steps give one size, whatever the image's."""
        if self.paired.transform is None:
            return self.paired.recipe == "yolo" or (
                self.settings.augment and self.paired.recipe in ("segmentation", "lsj")
            )
        shapes = set()
        for seed, (height, width) in enumerate(_PROBED_SIZES):
            with seeded(seed):
                self._generators.seed(seed)
                shapes.add(self.transformed(self.blank(height, width, [(90, 90, 500, 500)]))[0].shape)
        return len(shapes) == 1

    @cached_property
    def _generators(self) -> PipelineGenerators:
        return PipelineGenerators(self.transform, self.settings.target_transform)

    def seed_pipelines(self, seed: int) -> None:
        self._generators.seed(seed)

    def sample(self, index: int, seed: int, data: bytes | None = None) -> tuple[torch.Tensor, Any]:
        seed_all(seed)
        self._generators.seed(seed)
        example, picture = self.example(index, data), None
        if self.has_mosaic:
            others = self.others[torch.randint(len(self.others), (3,)).tolist()].tolist()
            picture, example = mosaic(
                [example, *map(self.example, others)], self.paired.size, self._through_v2
            )
        return self.transformed(example, picture)

    def _stacked_masks(self, masks: list[torch.Tensor]) -> torch.Tensor:
        return default_collate([mask.long() for mask in masks])

    def _collated(self, images: list[torch.Tensor], targets: list[Any]) -> tuple[Any, Any]:
        if self.has_one_size and len({image.shape for image in images}) > 1:
            raise BenchlibError(
                "The transform gives one size for most images, but not for all. End it with a resize."
            )
        stacked, stack = (
            (default_collate(images), self._stacked_masks) if self.has_one_size else (images, None)
        )
        return AsGiven(stacked), self.kind.collated(targets, self.settings.target_transform, stack)

    def batch(
        self, indices: np.ndarray, seeds: np.ndarray, files: Iterable[bytes | None] | None = None
    ) -> tuple[Any, Any]:
        """Makes one batch. `files` are the images' bytes, if they have been read already."""
        files = [None] * len(indices) if files is None else files
        with callers_randomness_kept():
            pairs = [*map(self.sample, indices.tolist(), seeds.tolist(), files)]
            return self._collated([image for image, _ in pairs], [target for _, target in pairs])
