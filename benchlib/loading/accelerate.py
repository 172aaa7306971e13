"""What Accelerate expects of a loader that it has prepared. Hugging Face's Trainer builds on the same."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset

from benchlib.loading.current_engine import CurrentEngine
from benchlib.loading.like_dataloader import NumberedBatch, dataset_of
from benchlib.loading.orders.order import Place


def data_parallel_place(state: Any) -> tuple[int, int]:
    """Returns this rank's number and the count, where ranks that split one batch's work count as one."""
    mesh, together = getattr(state, "device_mesh", None), 1
    for name in {"tp", "cp"}.intersection(mesh.mesh_dim_names if mesh else ()):
        together *= mesh[name].size()  # type: ignore[index]
    return state.process_index // together, state.num_processes // together


class _Ending:
    """What `accumulate` and `gather_for_metrics` look up about the loader that is being iterated."""

    def __init__(self, remainder: int) -> None:
        self.end_of_dataloader, self.remainder = False, remainder


def announced(current: CurrentEngine, batches: Iterator[Any]) -> Iterator[Any]:
    """Yields the batches, and tells Accelerate which is the last and how many of its samples repeat."""
    from accelerate.state import GradientState

    engine, state = current.engine, GradientState()
    state._add_dataloader(ending := _Ending(engine.order.samples_in_last_round()))
    try:
        for batch in batches:
            ending.end_of_dataloader = engine.is_at_end()
            yield batch
    finally:
        if ending in state.dataloader_references:
            state._remove_dataloader(ending)


class RestOfEpoch(Dataset):
    """The `dataset` of a prepared loader. It has the attributes and the samples of the user's.

    `skip_first_batches` builds a plain DataLoader from it and from the `batch_sampler`. That one's batches
    come from the engine too, so they are as fast, and are those that the interrupted epoch would have had.
    """

    def __init__(self, current: CurrentEngine) -> None:
        self._current, self._dataset = current, dataset_of(current.engine)
        self._batches: Iterator[Any] | None = None
        self._next = 0

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._dataset, name, value)

    def __getitems__(self, indices: list[Any]) -> Any:
        if not isinstance(indices, NumberedBatch):
            return [self._dataset[index] for index in indices]
        if self._batches is None or indices.number != self._next:
            engine = self._current.for_new_epoch()
            engine.bookmark.resume_at(Place(engine.bookmark.next_epoch, indices.number))
            self._batches = announced(self._current, iter(engine))
        self._next, batches = indices.number + 1, self._batches
        indices.when_done = batches.close  # type: ignore[attr-defined]
        return next(batches)
