"""The `pytorch` backend: a DataLoader over image files."""

from dataclasses import dataclass
from typing import Literal

from torchvision import transforms

from benchlib.loading.backend import Backend
from benchlib.loading.settings import Settings
from benchlib.loading.workers.assemble import Hook
from benchlib.loading.workers.loader import DataLoaderBackend, WorkerOptions
from benchlib.sources.samples import ARRAYS, Samples


@dataclass(frozen=True)
class PytorchOptions(WorkerOptions):
    variant: Literal["textbook", "fast"] = "fast"


class PytorchLoader(DataLoaderBackend):
    """`textbook` makes normalised floats per sample. `fast` sends uint8 and normalises per batch."""

    def __init__(self, samples: Samples, settings: Settings, options: PytorchOptions) -> None:
        self._variant = options.variant
        super().__init__(samples, settings, options)

    def _recipe_transform(self) -> Hook:
        geometry = super()._recipe_transform()
        if self._variant == "fast":
            return geometry
        if self.settings.dtype == "uint8":
            return transforms.Compose([geometry, transforms.PILToTensor()])
        normalize = transforms.Normalize(*self.settings.mean_std(self.channels))
        return transforms.Compose([geometry, transforms.ToTensor(), normalize])


PYTORCH = Backend(
    "pytorch",
    PytorchLoader,
    ("files", ARRAYS),
    PytorchOptions,
    has_stages=True,
    lineup={"variant": ("textbook", "fast")},
)
