"""A batch on its way from a backend to the user, and the steps that all backends share on that way."""

from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from benchlib.base.randomness import seeded
from benchlib.loading.annotated.captions import captions_in
from benchlib.loading.mixing import mixed
from benchlib.loading.origin import Origin
from benchlib.loading.seeds import BATCH_TRANSFORM, MIXING, TARGETS
from benchlib.loading.settings import Settings
from benchlib.loading.transfer import each_array, to_device
from benchlib.order.shuffle import seed_from

Made = tuple[Any, Any]  # the images and labels that a backend makes. Several views are a list of images
Batches = Generator[Any, None, None]


class Turn(NamedTuple):
    """A batch's place in a training run: its epoch, its rank and its number."""

    epoch: int
    rank: int
    number: int  # among this rank's, from the start of the epoch


@dataclass(frozen=True)
class Batch:
    """A finished batch of images, before it takes the form that the user gets."""

    images: Any
    labels: Any
    indices: np.ndarray  # of the stored samples
    turn: Turn


@dataclass(frozen=True)
class LastSteps:
    """Does to a batch what the settings ask for after its pixels are made."""

    settings: Settings
    origin: Origin
    device: torch.device

    def _seed(self, purpose: int, turn: Turn) -> int:
        return seed_from(self.settings.seed, turn.epoch, purpose, turn.rank, turn.number)

    def _on_device(self, value: Any) -> Any:
        return each_array(partial(to_device, device=self.device), value)

    def with_captions(self, batch: Batch) -> Batch:
        """Returns the batch with its captions in place of its labels, which are their rows."""
        settings, source = self.settings, self.origin.source
        with seeded(self._seed(TARGETS, batch.turn)) if settings.caption_transform else nullcontext():
            captions = captions_in(source, batch.labels.tolist(), settings, batch.turn.epoch, self.device)
        return replace(batch, labels=captions)

    def with_transformed_labels(self, batch: Batch, stored_labels: np.ndarray) -> Batch:
        """Returns the batch after the user's `target_transform`."""
        assert self.settings.target_transform
        labels = stored_labels[batch.indices] if batch.labels.is_cuda else batch.labels  # so as not to wait
        with seeded(self._seed(TARGETS, batch.turn)):
            transformed = default_collate([*map(self.settings.target_transform, labels.tolist())])
        return replace(batch, labels=self._on_device(transformed))

    def mixed(self, batch: Batch, classes: int, in_place: bool) -> Batch:
        """Returns the batch after the recipe's mixup or cutmix."""
        assert self.settings.recipe
        images = batch.images if in_place else batch.images.clone()
        rng = np.random.default_rng(self._seed(MIXING, batch.turn))
        images, labels = mixed(images, torch.as_tensor(batch.labels), self.settings.recipe, classes, rng)
        return replace(batch, images=images, labels=labels)

    def for_user(self, parts: Any, indices: np.ndarray, turn: Turn) -> Any:
        """Returns what the loader yields: the parts after `batch_transform`, then any indices and columns."""
        settings, more = self.settings, list[Any]()
        if settings.batch_transform:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self._seed(BATCH_TRANSFORM, turn))
                parts = settings.batch_transform(*parts)
        if settings.with_index:
            more.append(torch.tensor(self.origin.in_given_rows(indices)))
        if self.origin.source.wanted_columns:
            more.append(self.origin.columns_of(indices))
        if not more:
            return parts
        return (*(parts if isinstance(parts, tuple | list) else [parts]), *self._on_device(more))
