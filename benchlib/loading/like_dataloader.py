"""What training frameworks look for on a DataLoader: its `dataset` and its `sampler`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, Dataset, DistributedSampler, IterableDataset, Subset

from benchlib.base.errors import BenchlibError
from benchlib.data.samples import Samples
from benchlib.loading.current_engine import CurrentEngine
from benchlib.loading.engine import Engine
from benchlib.loading.finish import Finisher
from benchlib.loading.orders.order import Place
from benchlib.loading.settings import Settings
from benchlib.loading.transfer import each_array
from benchlib.loading.workers.assemble import Assembler
from benchlib.order.sequences import listed

_KEYS_AT_ONCE = 1 << 16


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
        assembler = Assembler(self._source, transform, None, True, settings.delivers_as_given)
        picture = self._source.item(index)
        batch = Finisher(settings, torch.device("cpu"))(assembler.stacked([assembler.transformed(picture)]))
        label = self.targets[index].tolist() if self.targets.ndim == 1 else torch.tensor(self.targets[index])
        hook = settings.target_transform
        return each_array(lambda images: images[0], batch), hook(label) if hook else label


class StreamedDataset(IterableDataset):
    """The `dataset` of a loader that streams shards. Its class tells frameworks that there are no indices."""

    def __iter__(self) -> Iterator[Any]:
        raise BenchlibError(
            "Streamed shards come only from their loader. To go on in an epoch, use load_state_dict."
        )


def dataset_of(engine: Engine) -> Any:
    """Returns the user's own Dataset, or else one over the source."""
    origin, whole = engine.origin, engine.origin.dataset
    if whole is None or (len(origin.source) and len(origin.source) != len(whole)):  # or it was carved
        whole = SourceDataset(origin.source, engine.settings)
    return whole if engine.chosen is None else Subset(whole, engine.chosen.tolist())


class EpochSampler(DistributedSampler):
    """The indices into `loader.dataset` that the loader's next epoch delivers on this rank.

    Its class tells Lightning that the ranks share the samples already.
    """

    def __init__(self, current: CurrentEngine) -> None:
        self._current = current

    @property
    def weights(self) -> np.ndarray:
        """Each row's weight in regression data, as a `RegressionSampler` has it."""
        return self._current.engine.order.draws.weights  # type: ignore[attr-defined]

    def set_epoch(self, epoch: int) -> None:
        self._current.engine.set_epoch_of_coming_batches(epoch)

    def __len__(self) -> int:
        engine = self._current.refreshed()
        len(engine)  # which joins any new process group, and raises for streamed shards
        if engine.settings.selection.batch_sampler is None:
            return engine.order.count()
        return len(engine.order.of_rank(engine.bookmark.next_epoch))

    def __iter__(self) -> Iterator[int]:
        len(engine := self._current.ready())
        order = engine.order.of_rank(engine.bookmark.next_epoch)
        for start in range(0, len(order), _KEYS_AT_ONCE):
            yield from engine.keys_of(listed(order, start, start + _KEYS_AT_ONCE))


class NumberedBatch(list[Any]):
    """The indices of a batch, which also know its place in the epoch."""

    number = 0
    when_done: Callable[[], None] | None = None  # set by whoever loads it, to hear of the epoch's end


class EpochBatches(BatchSampler):
    """The indices of each batch that the loader's next epoch delivers on this rank."""

    sampler: Any

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler._current.refreshed())

    def __iter__(self) -> Iterator[list[int]]:
        engine = self.sampler._current.ready()
        batch = NumberedBatch()
        try:
            for number, indices in enumerate(engine.order.batches_from(Place(engine.bookmark.next_epoch))):
                batch = NumberedBatch(engine.keys_of(indices))
                batch.number = number
                yield batch
        finally:
            if batch.when_done:
                batch.when_done()
