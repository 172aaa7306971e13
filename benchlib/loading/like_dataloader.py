"""What training frameworks look for on a DataLoader: its `dataset` and its `sampler`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from benchlib.loading.finish import Finisher
from benchlib.loading.ranks import sharded_by_caller
from benchlib.loading.settings import Settings
from benchlib.loading.transfer import each_array
from benchlib.loading.workers.assemble import Assembler
from benchlib.sources.samples import Samples

if TYPE_CHECKING:
    from benchlib.loading.engine import Engine


class SourceDataset(Dataset):
    """The source's samples one at a time, through torchvision."""

    def __init__(self, source: Samples, settings: Settings) -> None:
        self._source, self._settings, self.classes = source, settings, source.classes

    @property
    def targets(self) -> np.ndarray:
        return self._source.labels

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        settings, index = self._settings, range(len(self))[index]
        transform = settings.users.whole if settings.users else settings.transform
        assembler = Assembler(self._source, transform, None, True)
        picture = self._source.item(index)
        batch = Finisher(settings, torch.device("cpu"))(assembler.stacked([assembler.transformed(picture)]))
        label = self.targets[index].tolist() if self.targets.ndim == 1 else torch.tensor(self.targets[index])
        hook = settings.target_transform
        return each_array(lambda images: images[0], batch), hook(label) if hook else label


class EpochSampler(Sampler):
    """The indices into `loader.dataset` that the loader's next epoch delivers on this rank."""

    def __init__(self, loader: "Engine") -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch_of_coming_batches(epoch)

    def __len__(self) -> int:
        return self._loader.count_of_coming_epoch(whole=sharded_by_caller())

    def __iter__(self) -> Iterator[int]:
        yield from self._loader.coming_epoch(whole=sharded_by_caller()).tolist()
