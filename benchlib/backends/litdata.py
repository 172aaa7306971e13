"""The `litdata` backend: its StreamingDataset under its StreamingDataLoader."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from benchlib.base.errors import Unavailable
from benchlib.data.formats.litdata import LitDataChunks, library
from benchlib.loading.backend import Backend
from benchlib.loading.settings import Settings
from benchlib.loading.workers.loader import WorkerOptions
from benchlib.loading.workers.streams import Items, StreamingLoader


def _collated(collate: Callable[[Items], Any], items: list[dict[str, Any]]) -> Any:
    return collate([(item["row"], bytes(item["image"])) for item in items])


class LitDataLoader(StreamingLoader):
    samples: LitDataChunks

    def __init__(self, samples: LitDataChunks, settings: Settings, options: WorkerOptions) -> None:
        super().__init__(samples, settings, options)
        self._counts: dict[tuple[int, int], int] = {}

    @property
    def _drops(self) -> bool:
        """That is how LitData gives all ranks equally many batches."""
        return self.settings.drop_last or (self.world_size > 1 and self.settings.evens_ranks)

    @property
    def caveats(self) -> tuple[str, ...]:  # type: ignore[override]
        early = "the short batch may come before the end"
        own = (early,) * (self.streams > 1 and not self._drops)
        return (*own, "training on several ranks leaves out up to a batch for each")

    def _dataset(self) -> Any:
        settings = self.settings
        options = {
            "shuffle": settings.shuffle,
            "seed": settings.seed_of_order % 2**31,
            "drop_last": self._drops,
        }
        dataset = self.samples.dataset(**options)
        # It would look for ranks by itself, also where this one is to load everything.
        dataset.distributed_env = type(dataset.distributed_env)(self.world_size, self.rank, 1)
        return dataset

    def share_for_gathering(self, rank: int, world_size: int) -> None:
        if world_size > 1 and not self.settings.evens_ranks:
            raise Unavailable(
                "litdata cannot evaluate on several ranks under Accelerate. Use backend='native'."
            )
        super().share_for_gathering(rank, world_size)

    def _count(self) -> int:
        if self.world_size == 1:
            return len(self.samples)
        if (place := (self.rank, self.world_size)) not in self._counts:
            self._counts[place] = self._dataset().get_len(self.streams, self.batch_size)
        return self._counts[place]

    def _dataloader(self, epoch: int, collate: Callable[[Items], Any], **options: Any) -> Iterable[Any]:
        loader = library().StreamingDataLoader(
            self._dataset(), batch_size=self.batch_size, collate_fn=partial(_collated, collate), **options
        )
        loader.current_epoch = epoch  # it counts on from there, starting at 1
        return loader


LITDATA = Backend(
    "litdata",
    LitDataLoader,
    ("litdata",),
    WorkerOptions,
    runs_own_code=True,
    reads_urls=True,
    owns_order=True,
    is_usual=False,
    requires="litdata",
    install="pip install litdata",
)
