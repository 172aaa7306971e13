"""The `pytorch` backend: a DataLoader over image files."""

from typing import Any

from torchvision import transforms

from benchlib.loading.settings import Settings
from benchlib.loading.workers.assemble import Hook
from benchlib.loading.workers.loader import DataLoaderBackend
from benchlib.sources.samples import Samples


class PytorchLoader(DataLoaderBackend):
    """`textbook` makes normalised floats per sample. `fast` sends uint8 and normalises per batch."""

    def __init__(self, samples: Samples, settings: Settings, *, variant: str = "fast", **hooks: Any) -> None:
        self._variant = variant
        super().__init__(samples, settings, **hooks)

    def _recipe_transform(self) -> Hook:
        geometry = super()._recipe_transform()
        if self._variant == "fast":
            return geometry
        if self.settings.dtype == "uint8":
            return transforms.Compose([geometry, transforms.PILToTensor()])
        normalize = transforms.Normalize(*self.settings.mean_std(self.channels))
        return transforms.Compose([geometry, transforms.ToTensor(), normalize])
