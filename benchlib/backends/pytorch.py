"""The `pytorch` backend: a DataLoader over image files, or over the user's own Dataset."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from PIL import Image
from torchvision import transforms

from benchlib.data.datasets import OPAQUE, Opaque, is_stream
from benchlib.data.samples import ARRAYS, Samples
from benchlib.loading.backend import Backend
from benchlib.loading.engine import Engine
from benchlib.loading.settings import Settings
from benchlib.loading.transfer import each_array
from benchlib.loading.workers.assemble import Hook
from benchlib.loading.workers.datasets import Collate, DatasetLoader, StreamLoader
from benchlib.loading.workers.loader import DataLoaderBackend, WorkerOptions
from benchlib.transforms.as_torchvision import in_torchvision


@dataclass(frozen=True)
class PytorchOptions(WorkerOptions):
    variant: Literal["textbook", "fast"] = "fast"
    collate_fn: Collate | None = None


class PytorchLoader(DataLoaderBackend):
    """`textbook` makes normalised floats per sample. `fast` sends uint8 and normalises per batch."""

    def __init__(self, samples: Samples, settings: Settings, options: PytorchOptions) -> None:
        self._variant = options.variant
        super().__init__(samples, settings, options)

    def _recipe_transform(self) -> Hook:
        if self._variant == "fast" or self.settings.bands:
            return super()._recipe_transform()
        if self.settings.dtype == "uint8":
            to_tensors = partial(each_array, transforms.PILToTensor(), kind=Image.Image)
            return transforms.Compose([self.settings.transform, to_tensors])
        return in_torchvision(self.settings.recipe, self.settings.augment, floats=True)


def _loader(samples: Samples, settings: Settings, options: PytorchOptions) -> Engine:
    if isinstance(samples, Opaque):
        kind = StreamLoader if is_stream(samples.dataset) else DatasetLoader
        return kind(samples, settings, options, options.collate_fn)
    return PytorchLoader(samples, settings, options)


PYTORCH = Backend(
    "pytorch",
    _loader,
    ("files", ARRAYS, OPAQUE),
    PytorchOptions,
    also_reads=("tar",),
    runs_own_code=True,
    reads_urls=True,
    takes_bands=True,
    has_stages=True,
    lineup={"variant": ("textbook", "fast")},
)
