"""The `litdata` backend: its StreamingDataset under its StreamingDataLoader."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from benchlib.base.errors import Unavailable
from benchlib.data.formats.litdata import LitDataChunks, library
from benchlib.loading.backend import Backend
from benchlib.loading.orders.order import Order
from benchlib.loading.settings import Settings
from benchlib.loading.setup import Setup
from benchlib.loading.workers.loader import WorkerOptions
from benchlib.loading.workers.streams import Items, StreamingLoader, stream_count


def _collated(collate: Callable[[Items], Any], items: list[dict[str, Any]]) -> Any:
    return collate([(item["row"], bytes(item["image"])) for item in items])


class LitDataOrder(Order):
    """The order of a LitData loader. LitData shuffles by itself, so this only counts each rank's share."""

    fully_random = can_be_shared_anew = False

    def __init__(self, settings: Settings, samples: LitDataChunks) -> None:
        super().__init__(settings, len(samples))
        self._samples, self._counts = samples, dict[tuple[int, int], int]()

    @property
    def drops(self) -> bool:
        """Whether the last samples are left out, which is how LitData gives all ranks equally many."""
        return self.settings.drop_last or (self.world_size > 1 and self.settings.evens_ranks)

    def dataset(self) -> Any:
        """Returns this rank's StreamingDataset."""
        seed = self.settings.seed_of_order % 2**31
        dataset = self._samples.dataset(shuffle=self.settings.shuffle, seed=seed, drop_last=self.drops)
        # It would look for ranks by itself, also where this one is to load everything.
        dataset.distributed_env = type(dataset.distributed_env)(self.world_size, self.rank, 1)
        return dataset

    def share_for_gathering(self, rank: int, world_size: int) -> None:
        if world_size > 1 and not self.settings.evens_ranks:
            raise Unavailable(
                "litdata cannot evaluate on several ranks under Accelerate. Use backend='native'."
            )
        super().share_for_gathering(rank, world_size)

    def count(self) -> int:
        if self.world_size == 1:
            return len(self._samples)
        if (place := (self.rank, self.world_size)) not in self._counts:
            self._counts[place] = self.dataset().get_len(
                stream_count(self.settings), self.settings.batch_size
            )
        return self._counts[place]


class LitDataLoader(StreamingLoader):
    order: LitDataOrder

    def __init__(self, setup: Setup[LitDataChunks], options: WorkerOptions) -> None:
        super().__init__(setup, options, LitDataOrder(setup.settings, setup.samples))

    @property
    def caveats(self) -> tuple[str, ...]:  # type: ignore[override]
        uneven = ("training on several ranks leaves out up to a batch for each",)
        if stream_count(self.settings) > 1 and not self.order.drops:
            return ("the short batch may come before the end", *uneven)
        return uneven

    def _dataloader(self, epoch: int, collate: Callable[[Items], Any], **options: Any) -> Iterable[Any]:
        loader = library().StreamingDataLoader(
            self.order.dataset(),
            batch_size=self.batch_size,
            collate_fn=partial(_collated, collate),
            **options,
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
