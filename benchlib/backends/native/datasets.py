"""`native` for a Dataset of the user's own: workers run it as it is, with its libraries intercepted."""

from contextlib import closing
from functools import cached_property, partial
from itertools import islice
from typing import Any

from torch.utils.data import default_collate

from benchlib.backends.native import NativeOptions
from benchlib.backends.native.worker_context import WorkerContext
from benchlib.compiled.interception import Interception
from benchlib.data.datasets import Opaque, is_stream
from benchlib.loading.description import OWN_CODE, StepList
from benchlib.loading.setup import Setup
from benchlib.loading.workers.datasets import DatasetLoader, Fetch, StreamLoader
from benchlib.loading.workers.loader import InProcesses
from benchlib.native.jpeg_index import JpegIndex
from benchlib.native.kernels.library import compiled_fill
from benchlib.order.sequences import Counting, Indices
from benchlib.order.spread import spread

_SAMPLES_DESCRIBED = 8


class CompiledFetch(Fetch):
    """Makes a Dataset's batches in a worker process, whose libraries it changes on first use."""

    def __init__(self, plain: Fetch, index_name: str | None) -> None:
        super().__init__(plain.dataset, plain.collate, plain.is_unbatched)
        self._index_name = index_name

    @cached_property
    def _context(self) -> WorkerContext:
        return WorkerContext(JpegIndex.named(self._index_name) if self._index_name else None)

    @cached_property
    def _interception(self) -> Interception:
        return Interception(self._context)

    def _seed(self, seed: int) -> None:
        super()._seed(seed)
        self._context.seed(seed)

    def _one(self, key: Any, seed: int) -> Any:
        def make() -> Any:
            self._context.start_sample()
            return self.dataset[key]

        return self._interception.sample(partial(self._seed, seed), make)

    def _together(self, keys: list[Any], seed: int) -> Any:
        return self._interception.sample(partial(self._seed, seed), partial(self.dataset.__getitems__, keys))

    def batch(self, keys: list[Any], seeds: list[int]) -> Any:
        self._context.start_batch(len(keys))
        items = self._items(keys, seeds)
        with self._context.stacking(by_default_collate=self.collate is default_collate):
            batch = self.collate(items)
        del items
        return self._context.finished(batch)

    def start_stream(self) -> None:
        self._interception.start_anew()

    def collate_of_stream(self, items: Any) -> Any:
        self._interception.start_anew()
        self._context.start_batch(0)  # a stream may hold its samples back, so they get no rows
        with self._context.stacking(by_default_collate=False):
            return self.collate(items)

    def describe(self, keys: list[Any]) -> list[str]:
        """Returns the lines of `loader.steps`, from what happens to a few samples."""
        if is_stream(self.dataset):
            self.start_stream()
            self._context.notes = {}
            for _ in islice(self.dataset, _SAMPLES_DESCRIBED):
                pass
            return list(self._context.notes)
        self._context.notes = {}
        for key in keys:
            self._one(key, 0)
        return list(self._context.notes)


class CompiledDatasetLoader(DatasetLoader):
    def __init__(self, setup: Setup[Opaque], options: NativeOptions) -> None:
        # A stream may never come back to a photo, and so would fill an index for nothing.
        samples, settings = setup.samples, setup.settings
        is_indexed = options.jpeg_index and not self.is_stream
        self._index_name = str(samples.path) if is_indexed else None
        super().__init__(setup, options, options.collate_fn)
        if settings.workers:
            compiled_fill()  # once, and not in each worker

    def _new_fetch(self) -> Fetch:
        plain = super()._new_fetch()
        return CompiledFetch(plain, self._index_name) if self.settings.workers else plain

    def _keys_described(self) -> list[Any]:
        if self.is_stream:
            return []
        indices: Indices = Counting(len(self.samples))
        if self.settings.selection.own_sampler is not None:
            indices = self.order.of_rank(self.bookmark.next_epoch)
        return self.keys_of(indices[spread(len(indices), _SAMPLES_DESCRIBED)])

    @property
    def steps(self) -> StepList:
        """What happens to a few samples, in a process of their own so that the Dataset is not changed."""
        name = f"{self.samples.path}: {OWN_CODE}"
        if not self.settings.workers:
            return StepList([f"{name}. Nothing is compiled without workers: give workers=1 or more."])
        pool = InProcesses(1, self._options, pin_memory=False).pool
        with closing(pool.results(self._new_worker, [("describe", self._keys_described())])) as results:
            notes = next(results)
        pool.stop()
        if not any(note.endswith(": compiled") for note in notes):
            notes.append(
                "No step is compiled. That takes a Compose of torchvision's, timm's or albumentations'."
            )
        return StepList([name, *sorted(notes, key=lambda note: not note.startswith("Decoding"))])


class CompiledStreamLoader(CompiledDatasetLoader, StreamLoader):
    """The same for an IterableDataset."""
