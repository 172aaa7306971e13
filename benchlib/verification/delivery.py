"""Takes delivery of a loader's batches for verification, and checks their form and number on the way."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchlib.base import progress
from benchlib.base.errors import WrongData
from benchlib.data.targets import Targets
from benchlib.loading.engine import Engine
from benchlib.transforms.steps import shape_after
from benchlib.verification.pictures import denormalised, thumbnail


class Census:
    """Checks that each whole epoch has as many samples of each label as the source."""

    def __init__(self, targets: Targets) -> None:
        self._targets, self._expected, self._seen = targets, np.sort(targets.kinds), list[np.ndarray]()

    def add(self, labels: torch.Tensor, anew: bool = False) -> None:
        """Counts a batch's labels. `anew` drops what it has of an epoch that was left early."""
        self._seen = [] if anew else self._seen
        self._seen.append(labels.cpu().numpy().copy())

    def kinds_so_far(self) -> np.ndarray:
        return self._targets.kinds_of(np.concatenate([self._targets.values[:0], *self._seen]))

    def end_epoch(self) -> None:
        seen, self._seen = np.sort(self.kinds_so_far()), []
        if len(seen) != len(self._expected):
            raise WrongData(f"an epoch has {len(seen):,} samples, not {len(self._expected):,}")
        if (seen != self._expected).any():
            raise WrongData("an epoch's labels are not those of the source")


@dataclass(frozen=True)
class Epoch:
    pixels: list[np.ndarray]  # uint8
    thumbs: np.ndarray
    labels: np.ndarray  # as `Targets.kinds`


def views_of(images: Any) -> list[Any]:
    return images if isinstance(images, list) else [images]


def _tensors(batch: Any) -> list[Any]:
    return [*views_of(batch[0]), batch[1]]


def _check_form(batch: Any, loader: Engine, remaining: int) -> None:
    progress.heartbeat()
    settings = loader.settings
    if not (
        isinstance(batch, tuple | list) and len(batch) == 2 and all(map(torch.is_tensor, _tensors(batch)))
    ):
        raise WrongData("a batch is not a pair of tensors")
    if len(views := views_of(batch[0])) != len(settings.views):
        raise WrongData(f"a batch has {len(views)} views, not {len(settings.views)}")
    if not remaining:
        raise WrongData("an epoch goes on after its last sample")
    count, labels = min(settings.batch_size, remaining), batch[1]
    target = torch.from_numpy(loader.samples.labels[:0].copy())
    for images, steps in zip(views, settings.views, strict=True):
        shape = (count, loader.channels, *(shape_after(steps) or images.shape[-2:]))
        if loader.samples.are_features:
            shape = (count, images.shape[-1])
        wanted = (shape, settings.torch_dtype, (count, *target.shape[1:]), target.dtype)
        got = (tuple(images.shape), images.dtype, tuple(labels.shape), labels.dtype)
        if got != wanted:
            form = "images {} {} and labels {} {}"
            raise WrongData(f"a batch has {form.format(*got)}, not {form.format(*wanted)}")


def collect(loader: Engine, targets: Targets, epoch: int, batches: int | None = None) -> Epoch:
    """Takes an epoch from a loader, or its first `batches`."""
    census, pixels, thumbs, labels = Census(targets), list[np.ndarray](), list[np.ndarray](), []
    kept, count = None, 0
    loader.set_epoch(epoch)
    for count, batch in enumerate(loader, 1):
        _check_form(batch, loader, len(targets.values) - len(pixels))
        floats = denormalised(views_of(batch[0])[0], loader.settings)
        thumbs += list(thumbnail(floats.permute(0, 2, 3, 1).numpy()))
        if not np.isfinite(thumbs[len(pixels) :]).all():  # an average is not, unless all its pixels are
            raise WrongData("a batch holds NaN or infinite pixels")
        pixels += list(floats.round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).numpy())
        labels += targets.kinds_of(batch[1].cpu().numpy()).tolist()
        census.add(batch[1])
        kept = kept or (_tensors(batch), [tensor.clone() for tensor in _tensors(batch)])
        if count == batches:
            break
    else:
        census.end_epoch()
        if len(loader) != count:
            raise WrongData(f"an epoch has {count} batches, but len() says {len(loader)}")
    if kept and loader.settings.copy and not all(map(torch.equal, *kept)):
        raise WrongData("a batch changed after it was delivered, although copy=True")
    return Epoch(pixels, np.array(thumbs), np.array(labels))


def count_whole_epoch(loader: Engine, targets: Targets, seconds: float) -> tuple[np.ndarray, float]:
    """Returns the kinds of target in their order, and a rough rate if the epoch would outlast `seconds`."""
    census, remaining, began = Census(targets), len(targets.values), 0.0
    for later_batches, batch in enumerate(loader):
        _check_form(batch, loader, remaining)
        census.add(batch[1])
        remaining -= len(batch[1])
        began = began or time.perf_counter()
        elapsed = time.perf_counter() - began
        if remaining and elapsed > seconds / 8 and elapsed * len(loader) > seconds * later_batches > 0:
            return census.kinds_so_far(), later_batches * loader.settings.batch_size / elapsed
    kinds = census.kinds_so_far()
    census.end_epoch()
    return kinds, math.inf
