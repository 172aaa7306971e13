"""The training steps that a loader can be asked to feed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from benchlib.base.errors import BenchlibError, check_choice, check_positive
from benchlib.bench.counting import CountedBatch, images_of
from benchlib.loading.ranks import own_gpu
from benchlib.results.records import StepRecord

# MLPerf Storage's ResNet-50 workload: seconds of computing per 400 images.
PRESETS = {"mlperf-h100": 0.224, "mlperf-a100": 0.435}
_PRESET_IMAGES = 400


@dataclass(frozen=True)
class TrainingStep:
    name: str
    work: Callable[[Any], object]
    emulated: bool

    @property
    def record(self) -> StepRecord:
        return StepRecord(self.name, self.emulated)

    def __call__(self, batch: Any) -> None:
        self.work(batch.batch if isinstance(batch, CountedBatch) and not self.emulated else batch)
        if not self.emulated and torch.cuda.is_initialized():
            # Or its work would count as waiting for the loader. It runs where the batch is, or has moved it.
            images = images_of(batch)
            gpu = images.device if getattr(images, "is_cuda", False) else own_gpu()
            torch.cuda.current_stream(gpu).synchronize()


class _Training:
    """SGD on a torchvision classifier with random weights, on a GPU if there is one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._model: Any = None

    def __call__(self, batch: Any) -> None:
        images = torch.as_tensor(images_of(batch))
        if images.ndim != 4 or images.shape[1] not in (1, 3):
            raise BenchlibError(
                f"{self._name} takes (N, 3, H, W) images, not {tuple(images.shape)}. Give another step."
            )
        images = images.to(own_gpu() if torch.cuda.is_available() and not images.is_cuda else images.device)
        if self._model is None:
            from torchvision import models

            self._model = models.get_model(self._name).to(images.device)
            self._optimiser = torch.optim.SGD(self._model.parameters(), lr=1e-4, momentum=0.9)
        # Batch normalisation cannot train on the single image that may end an epoch.
        scores = self._model.train(len(images) > 1)(images.float().expand(-1, 3, -1, -1))
        scores = scores if torch.is_tensor(scores) else scores[0]
        labels = torch.zeros(len(images), dtype=torch.int64, device=images.device)  # they cost the same
        self._optimiser.zero_grad()
        torch.nn.functional.cross_entropy(scores, labels).backward()
        self._optimiser.step()


def training_step(given: object) -> TrainingStep | None:
    """Makes a step of seconds per batch, a preset, a torchvision model's name, or a function of the batch."""
    if given is None or isinstance(given, TrainingStep):
        return given
    if callable(given):
        return TrainingStep(getattr(given, "__name__", type(given).__name__), given, emulated=False)
    if isinstance(given, Real):
        seconds = check_positive("step", given)
        return TrainingStep(f"{seconds:g} s", lambda batch: time.sleep(seconds), emulated=True)
    name = given.lower() if isinstance(given, str) else given
    if isinstance(name, str) and name in PRESETS:
        per_image_s = PRESETS[name] / _PRESET_IMAGES
        return TrainingStep(
            name, lambda batch: time.sleep(per_image_s * len(images_of(batch))), emulated=True
        )
    from torchvision import models

    check_choice("step", name, (*PRESETS, *models.list_models(models)))
    return TrainingStep(str(name), _Training(str(name)), emulated=False)
