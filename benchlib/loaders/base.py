"""The loader contract. This class keeps the promises about epochs; a backend turns indices into batches."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from benchlib.data.samples import Samples
from benchlib.errors import BenchlibError, check_int
from benchlib.loaders.finish import Finisher
from benchlib.loaders.settings import Settings, resolve_device
from benchlib.order.epoch import shard, shard_size, shuffled
from benchlib.order.quality import shuffle_quality

Batch = tuple[torch.Tensor, Any]
Batches = Generator[Batch, None, None]


class Loader(ABC):
    """Iterates over `(images, labels)` batches, one whole epoch per `iter()`. `benchlib.load` makes one.

    Public: iteration, `len`, `with`, `set_epoch`, `close`, and the attributes `classes`, `backend`, `reads`
    and `skipped`.
    """

    backend = ""
    # For the clock: the most batches that can be ready before they are asked for, and after how many
    # batches the pattern of waiting repeats.
    batches_ahead = 0
    batches_per_cycle = 1
    # False for an order that gives up some randomness for speed.
    fully_random = True

    def __init__(self, samples: Samples, settings: Settings) -> None:
        self.samples, self.settings = samples, settings
        self.classes, self.reads, self.skipped = list(samples.classes), samples.reads, list(samples.skipped)
        self.channels = 3 if settings.recipe else samples.channels
        self.device = resolve_device(settings.device)
        self._finish = Finisher(settings, self.device)
        self._indices = np.arange(len(samples))
        distributed = dist.is_available() and dist.is_initialized()
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self._next_epoch = 0
        self._closed = False
        self._running: weakref.ref[Batches] | None = None

    @abstractmethod
    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        """Yields one batch for each array of indices. Closing the generator must stop its work."""

    def _release(self) -> None:  # noqa: B027 - a backend may hold nothing between epochs
        """Ends the backend's threads and processes."""

    def _order(self, epoch: int) -> np.ndarray:
        """This rank's samples, in the order of delivery."""
        settings = self.settings
        return self._shard(
            shuffled(self._indices, settings.seed, epoch) if settings.shuffle else self._indices
        )

    def _shard(self, order: np.ndarray, contiguous: bool = False) -> np.ndarray:
        even = self.settings.split == "train"
        return shard(order, self.rank, self.world_size, even=even, contiguous=contiguous)

    def _refresh(self) -> None:  # noqa: B027 - most data does not change
        """Takes in samples that were added since the last epoch."""

    def shuffle_quality(self) -> float:
        """Distinct labels per batch in this rank's first epoch, relative to a true shuffle of all samples."""
        return shuffle_quality(
            self.samples.labels[self._order(0)], self.settings.batch_size, self.samples.labels
        )

    def restrict(self, indices: np.ndarray) -> None:
        """Makes later epochs cover only these samples. Verification uses it to stay quick on large sets."""
        self._indices = np.sort(indices)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `iter()` deliver this epoch, and those after it count on from there."""
        self._next_epoch = check_int("epoch", epoch, 0)

    def __len__(self) -> int:
        settings = self.settings
        count = shard_size(len(self._indices), self.rank, self.world_size, even=settings.split == "train")
        return count // settings.batch_size if settings.drop_last else -(-count // settings.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        if self._closed:
            raise BenchlibError("This loader is closed. Make a new one with benchlib.load.")
        self._stop_epoch()
        self._refresh()
        epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        order, size = self._order(epoch), self.settings.batch_size
        if not len(self):
            return iter(())
        batches = self._batches([order[i * size : (i + 1) * size] for i in range(len(self))], epoch)
        self._running = weakref.ref(batches)  # weak, so that a `break` ends the epoch's work at once
        return self._deliver(batches, len(self))

    def _deliver(self, batches: Batches, count: int) -> Iterator[Batch]:
        for images, labels in batches:
            count -= 1
            if isinstance(labels, torch.Tensor | np.ndarray):  # a target_transform may give anything
                labels = torch.as_tensor(labels, device=self.device)
            yield self._finish(images), labels
        if count > 0 and (self._running is None or self._running() is not batches):
            raise BenchlibError(
                "A later iter() or close() ended this epoch. For two epochs at a time, use two loaders."
            )

    def _stop_epoch(self) -> None:
        running, self._running = self._running() if self._running else None, None
        if running is not None:
            running.close()

    def close(self) -> None:
        """Ends all threads and processes, and closes all files."""
        self._closed = True
        self._stop_epoch()
        self._release()
        self._finish = Finisher(self.settings, self.device)
        self.samples.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<{self.backend} loader: {len(self.samples):,} images in {len(self.classes):,} classes "
            f"from {self.reads}, {len(self):,} batches of {self.settings.batch_size}>"
        )
