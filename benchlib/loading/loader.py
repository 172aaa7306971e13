"""The base of every backend. It decides which samples make each batch; a backend turns them into pixels."""

import numpy as np
import torch

from benchlib.loading.epochs import EpochLoader
from benchlib.loading.finish import Finisher
from benchlib.loading.ranks import rank_and_world_size
from benchlib.loading.settings import Settings, resolve_device
from benchlib.loading.stages import Stages
from benchlib.loading.transfer import pinned
from benchlib.order.epoch import shard, shard_size, shuffled
from benchlib.order.quality import shuffle_quality
from benchlib.sources.samples import Samples

Batch = tuple[torch.Tensor, torch.Tensor | np.ndarray]


class Loader(EpochLoader):
    """Iterates over `(images, labels)` batches, one whole epoch per `iter()`. `benchlib.load` makes one.

    Public: iteration, `len`, `with`, `set_epoch`, `close`, and the attributes `classes`, `backend`, `reads`
    and `skipped`.
    """

    backend = ""
    fully_random = True  # False for an order that gives up some randomness for speed

    def __init__(self, samples: Samples, settings: Settings) -> None:
        super().__init__(settings.batch_size, settings.drop_last)
        self.samples, self.settings = samples, settings
        self.classes, self.reads, self.skipped = list(samples.classes), samples.reads, list(samples.skipped)
        self.channels = settings.recipe.channels if settings.recipe else samples.channels
        self.device = resolve_device(settings.device)
        self.rank, self.world_size = rank_and_world_size()
        self.finish = Finisher(settings, self.device)
        self._indices, self._unsharded = np.arange(len(samples)), False

    def _join_ranks(self) -> None:
        if self.world_size == 1 and not self._unsharded and rank_and_world_size()[1] > 1:
            self.rank, self.world_size = rank_and_world_size()
            self.device = resolve_device(self.settings.device)
            self.finish = Finisher(self.settings, self.device)

    def unshard(self) -> None:
        """Makes this rank load every sample."""
        self.rank, self.world_size, self._unsharded = 0, 1, True

    def _count(self) -> int:
        return shard_size(len(self._indices), self.rank, self.world_size, even=self.settings.split == "train")

    def _order(self, epoch: int) -> np.ndarray:
        settings = self.settings
        return self._shard(
            shuffled(self._indices, settings.seed, epoch) if settings.shuffle else self._indices
        )

    def _shard(self, order: np.ndarray, contiguous: bool = False) -> np.ndarray:
        even = self.settings.split == "train"
        return shard(order, self.rank, self.world_size, even=even, contiguous=contiguous)

    def _as_tensors(self, batch: Batch) -> Batch:
        self.samples.check_unchanged()
        images, labels = batch  # a target_transform may give anything
        return images, torch.from_numpy(labels) if isinstance(labels, np.ndarray) else labels

    def _finished(self, batch: Batch) -> Batch:
        images, labels = batch
        if self._makes_on_gpu and self.device.type == "cuda":
            labels = pinned(torch.as_tensor(labels)).to(self.device, non_blocking=True)
        return self.finish(images), labels

    def shuffle_quality(self) -> float:
        """Distinct labels per batch in this rank's first epoch, relative to a true shuffle of all samples."""
        labels = self.samples.targets.kinds
        return shuffle_quality(labels[self._order(0)], self.batch_size, labels)

    def decoded(self) -> dict[str, int]:
        """How many images each decoder took, for a backend that has several."""
        return {}

    def stages(self) -> Stages:
        """Where its time goes, if its backend `has_stages`."""
        return {}

    def unmap(self) -> None:
        """Lets go of mapped pages, which the system cannot evict."""

    def restrict(self, indices: np.ndarray) -> None:
        """Makes later epochs cover only these samples. Verification uses it to stay quick on large sets."""
        self._indices = np.sort(indices)

    def close(self) -> None:
        super().close()
        self.finish = Finisher(self.settings, self.device)  # lets go of its buffer
        self.samples.close()

    def __repr__(self) -> str:
        return (
            f"<{self.backend} loader: {len(self.samples):,} images in {len(self.classes):,} classes "
            f"from {self.reads}, {len(self):,} batches of {self.batch_size}>"
        )
