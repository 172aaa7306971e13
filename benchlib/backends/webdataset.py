"""The `webdataset` backend: tar shards are streamed in a shuffled order, and mixed in a buffer."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from benchlib.base.errors import check_int
from benchlib.data.formats.tar import TarShards
from benchlib.loading.backend import Backend
from benchlib.loading.orders.by_chunk import StretchOrder
from benchlib.loading.setup import Setup
from benchlib.loading.workers.loader import WorkerOptions
from benchlib.loading.workers.streams import Items, StreamingLoader, stream_count
from benchlib.order.sequences import listed


@dataclass(frozen=True)
class WebDatasetOptions(WorkerOptions):
    shuffle_buffer: int = 1000  # samples, per worker

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("shuffle_buffer", self.shuffle_buffer, 1)


@dataclass
class _Streams(IterableDataset):
    """Each worker reads the shards that hold its `parts` of the rows."""

    shards: TarShards
    parts: list[np.ndarray]
    batch_size: int
    collate: Callable[[Items], Any]
    buffer: int
    seed: int

    def _samples(self, rows: np.ndarray) -> Iterator[tuple[int, bytes]]:
        from webdataset.tariterators import tar_file_iterator

        shards = self.shards
        starts_anew = (np.diff(shards.shard_of[rows]) != 0) | (np.diff(rows) <= 0)
        for run in np.split(rows, np.flatnonzero(starts_anew) + 1) if len(rows) else ():
            wanted = {shards.member_name(row): row for row in run.tolist()}
            with shards.open_shard(shards.shard_of[run[0]], in_order=True) as stream:
                # By file, since its `group_by_keys` would merge images whose names have dots.
                for member in tar_file_iterator(stream, skip_meta=None):
                    if (row := wanted.pop(member["fname"], None)) is not None:
                        yield row, member["data"]
                    if not wanted:
                        break

    def __iter__(self) -> Iterator[Any]:
        import webdataset

        worker = getattr(get_worker_info(), "id", 0)
        mixing = [webdataset.shuffle(self.buffer, initial=self.buffer, rng=random.Random(self.seed + worker))]
        batching = webdataset.batched(self.batch_size, collation_fn=self.collate)
        source = lambda: self._samples(self.parts[worker])  # noqa: E731
        return iter(webdataset.DataPipeline(source, *mixing * (self.buffer > 1), batching))


class WebDatasetLoader(StreamingLoader):
    """Ranks and workers may share a shard. With whole ones, as WebDataset deals them, counts are uneven."""

    samples: TarShards

    def __init__(self, setup: Setup[TarShards], options: WebDatasetOptions) -> None:
        samples, settings = setup.samples, setup.settings
        order = StretchOrder(settings, len(samples), np.flatnonzero(np.diff(samples.shard_of, prepend=-1)))
        order.can_be_shared_anew = False  # since nobody knows what its buffers held
        super().__init__(setup, options, order)
        self._buffer = options.shuffle_buffer if settings.shuffle else 1

    def _dataloader(self, epoch: int, collate: Callable[[Items], Any], **options: Any) -> Iterable[Any]:
        import webdataset

        rows = listed(self.order.of_rank(epoch), 0, len(self) * self.batch_size)
        workers = stream_count(self.settings)
        # Workers take turns. The one whose turn is last gets the end, with the short batch.
        counts = np.bincount(np.arange(len(self)) % workers, minlength=workers)
        turns = np.roll(np.arange(workers), -len(self))
        ends = np.append(0, counts[turns].cumsum()) * self.batch_size
        parts = dict(zip(turns.tolist(), (rows[a:b] for a, b in pairwise(ends)), strict=True))
        seed = int(np.random.SeedSequence([self.settings.seed, epoch, self.rank]).generate_state(1)[0])
        streams = _Streams(
            self.samples, [parts[n] for n in range(workers)], self.batch_size, collate, self._buffer, seed
        )
        return webdataset.WebLoader(streams, batch_size=None, **options)


WEBDATASET = Backend(
    "webdataset",
    WebDatasetLoader,
    ("tar",),
    WebDatasetOptions,
    runs_own_code=True,
    reads_urls=True,
    owns_order=True,
    is_usual=False,
    requires="webdataset",
    install="pip install webdataset",
)
