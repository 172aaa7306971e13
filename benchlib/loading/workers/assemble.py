"""What a DataLoader worker does: it makes a whole batch from indices and their seeds."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate, get_worker_info

from benchlib.base.errors import BenchlibError
from benchlib.base.randomness import callers_randomness_kept, seed_all
from benchlib.data.decoding.decode import to_array
from benchlib.data.samples import Samples
from benchlib.loading.finish import AsGiven
from benchlib.transforms.pipeline_generators import PipelineGenerators

Hook = Callable[[Any], Any]


def _collated(images: list[Any]) -> Any:
    try:
        return default_collate(images)
    except (RuntimeError, TypeError) as error:
        if "shared memory" in str(error) or "</torch_" in str(error):
            raise
        raise BenchlibError(
            f"Cannot make a batch of what the transform returned: {error}. A batch needs images of one "
            "shape, as tensors, arrays or PIL images."
        ) from error


def _shape_of(image: Any) -> Any:
    return [*map(_shape_of, image)] if isinstance(image, list) else tuple(image.shape)


@dataclass(frozen=True)
class Assembler:
    samples: Samples
    transform: Hook
    target_transform: Hook | None
    users_transform: bool  # which may draw from NumPy or `random`, and not only from torch
    as_given: bool = False  # whether anything but pictures is only collated

    def batch(
        self, indices: np.ndarray, seeds: np.ndarray, pictures: Iterable[Image.Image]
    ) -> tuple[Any, Any]:
        images, targets = [], []
        with callers_randomness_kept():
            for index, seed, picture in zip(indices, seeds.tolist(), pictures, strict=True):
                if self.users_transform or self.target_transform:
                    seed_all(seed)
                    self._generators.seed(seed)
                else:
                    torch.default_generator.manual_seed(seed)
                images.append(self.transformed(picture))
                if not isinstance(images[-1], AsGiven) and _shape_of(images[-1]) != _shape_of(images[0]):
                    raise BenchlibError(
                        f"A batch needs images of one shape, but {self.samples.name(indices[0])} gives "
                        f"{_shape_of(images[0])} and {self.samples.name(index)} gives "
                        f"{_shape_of(images[-1])}. Use a recipe or transform that crops."
                    )
                if self.target_transform:
                    targets.append(self.target_transform(self.samples.labels[index].tolist()))
        # An array travels in the message. A tensor would need shared memory of its own, which costs more.
        labels = default_collate(targets) if targets else self.samples.labels[indices]
        return self.stacked(images), labels

    def batch_of_files(
        self, indices: np.ndarray, seeds: np.ndarray, files: Iterable[bytes]
    ) -> tuple[Any, Any]:
        """Makes a batch of samples whose bytes another library has read."""
        return self.batch(indices, seeds, map(self.samples.decoded, indices.tolist(), files))

    @staticmethod
    def stacked(images: list[Any]) -> Any:
        if isinstance(images[0], AsGiven):
            return AsGiven(_collated([image.value for image in images]))
        if isinstance(images[0], list):
            return [Assembler.stacked(list(view)) for view in zip(*images, strict=True)]
        # Stacking pictures in their own order (HWC) is a plain copy, and gives a channels-last batch.
        if isinstance(images[0], np.ndarray):
            batch = new_batch((len(images), *images[0].shape))
            np.stack(images, out=batch.numpy())
            return batch.permute(0, 3, 1, 2)
        return default_collate(images)

    def transformed(self, picture: Image.Image) -> Any:
        image = self.transform(picture)
        is_picture = isinstance(image[0] if isinstance(image, list | tuple) and image else image, Image.Image)
        return AsGiven(image) if self.as_given and not is_picture else self._ready_to_stack(image)

    @cached_property
    def _generators(self) -> PipelineGenerators:
        return PipelineGenerators(self.transform, self.target_transform)

    def _ready_to_stack(self, image: Any) -> Any:
        if isinstance(image, list | tuple) and image:
            return [self._ready_to_stack(view) for view in image]
        if isinstance(image, Image.Image) and image.mode in ("RGB", "L", "RGBA"):
            return to_array(image)
        if (
            isinstance(image, np.ndarray)
            and image.ndim == 3
            and image.shape[2] <= max(4, self.samples.channels)
        ):
            if image.dtype == np.uint8:
                return image
            if image.dtype.kind == "f":
                return torch.tensor(np.ascontiguousarray(image)).permute(2, 0, 1)
        if isinstance(image, torch.Tensor):
            return image.as_subclass(torch.Tensor)
        raise BenchlibError(
            f"The transform returned {type(image).__name__}. "
            "Return a (C, H, W) tensor, an 8-bit PIL image, an (H, W, C) array, or a list of those."
        )


def new_batch(shape: tuple[int, ...], floats: bool = False) -> torch.Tensor:
    """Returns an empty batch. In a worker it starts in shared memory, and so need not be copied there."""
    if get_worker_info() is None:
        return torch.from_numpy(np.empty(shape, np.float32 if floats else np.uint8))
    dtype = torch.float32 if floats else torch.uint8
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)
