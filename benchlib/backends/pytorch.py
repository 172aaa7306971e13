"""The `pytorch` backend: a DataLoader over image files, or over the user's own Dataset."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from PIL import Image

from benchlib.data.datasets import OPAQUE, Opaque, is_stream
from benchlib.data.samples import ARRAYS
from benchlib.loading.backend import Backend
from benchlib.loading.description import StepList
from benchlib.loading.engine import Engine
from benchlib.loading.setup import Setup
from benchlib.loading.stages import Stages
from benchlib.loading.transfer import each_array
from benchlib.loading.workers.assemble import Hook
from benchlib.loading.workers.datasets import Collate, DatasetLoader, StreamLoader
from benchlib.loading.workers.loader import DataLoaderBackend, InProcesses, WorkerOptions
from benchlib.transforms.as_torchvision import in_torchvision


@dataclass(frozen=True)
class PytorchOptions(WorkerOptions):
    variant: Literal["textbook", "fast"] = "fast"
    collate_fn: Collate | None = None


class PytorchLoader(DataLoaderBackend):
    """`textbook` makes normalised floats per sample. `fast` sends uint8 and normalises per batch."""

    def __init__(self, setup: Setup, options: PytorchOptions) -> None:
        self._variant = options.variant
        super().__init__(setup, options)

    def _recipe_transform(self) -> Hook:
        if self._variant == "fast" or self.settings.bands:
            return super()._recipe_transform()
        if self.settings.dtype == "uint8":
            from torchvision import transforms

            to_tensors = partial(each_array, transforms.PILToTensor(), kind=Image.Image)
            return transforms.Compose([self.settings.transform, to_tensors])
        return in_torchvision(self.settings.recipe, self.settings.augment, floats=True)


class PlainAnnotatedLoader(DataLoaderBackend):
    """Runs the transform as it is on each image and its mask or objects."""

    def __init__(self, setup: Setup, options: PytorchOptions) -> None:
        from benchlib.loading.annotated.batches import AnnotatedBatches  # and with it torchvision

        samples, settings = setup.samples, setup.settings
        super().__init__(setup, options)
        self._maker = AnnotatedBatches(samples, settings)
        self._portable = InProcesses(settings.workers, options, pin_memory=False).portable(
            "transform", self._maker
        )

    def _worker(self) -> Any:
        self.samples.close()  # the processes that are about to start must not inherit an open file
        return self._portable

    @property
    def steps(self) -> StepList:
        return StepList(f"{name}: torchvision" for name in self._maker.step_names)

    def stages(self) -> Stages:
        return {}


def _loader(setup: Setup, options: PytorchOptions) -> Engine:
    samples, settings = setup.samples, setup.settings
    if isinstance(samples, Opaque):
        kind = StreamLoader if is_stream(samples.dataset) else DatasetLoader
        return kind(setup, options, options.collate_fn)
    if settings.paired:
        return PlainAnnotatedLoader(setup, options)
    return PytorchLoader(setup, options)


PYTORCH = Backend(
    "pytorch",
    _loader,
    ("files", ARRAYS, OPAQUE),
    PytorchOptions,
    also_reads=("tar",),
    runs_own_code=True,
    reads_urls=True,
    takes_bands=True,
    moves_annotations=True,
    has_stages=True,
    lineup={"variant": ("textbook", "fast")},
)
