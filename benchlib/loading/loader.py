"""The loader that `benchlib.load` returns."""

import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

from torch.utils.data import DataLoader, default_collate

from benchlib.base.errors import BenchlibError
from benchlib.loading.accelerate import RestOfEpoch, announced, data_parallel_place
from benchlib.loading.current_engine import CurrentEngine
from benchlib.loading.description import StepList
from benchlib.loading.engine import Engine
from benchlib.loading.like_dataloader import EpochBatches, EpochSampler, StreamedDataset, dataset_of
from benchlib.loading.origin import Names
from benchlib.loading.ranks import accelerators_state

if TYPE_CHECKING:
    from benchlib.loading.annotated.coco_results import CocoResults

_FIXED = (
    "dataset",
    "sampler",
    "batch_sampler",
    "batch_size",
    "num_workers",
    "drop_last",
    "pin_memory",
    "collate_fn",
    "shuffle",
)


def _unpickled(pickled: bytes) -> "Loader":
    import cloudpickle

    (source, backend, options), seeds, bookmark, world_size = cloudpickle.loads(pickled)
    current = CurrentEngine(source, backend, options, seeds)
    current.engine.set_epoch(bookmark.next_epoch)
    if world_size == current.engine.world_size:
        current.engine.bookmark = bookmark
    return Loader(current)


def _as_it_is(batch: Any) -> Any:
    return batch


def _cannot_collate(samples: Any) -> NoReturn:
    raise BenchlibError(
        "A DataLoader that is rebuilt from this loader would lack part of its batches. Use the loader "
        "itself, or give it to accelerator.prepare first."
    )


class Loader(DataLoader):
    """A DataLoader whose batches come from one of benchlib's backends. `benchlib.load` makes one.

    Each `iter()` starts a whole new epoch. docs/loading.md lists its attributes.
    """

    multiprocessing_context = None
    _coco: "tuple[Engine, CocoResults] | None" = None

    def __init__(
        self,
        current: CurrentEngine,
        *,
        sampler: Any = None,
        batch_sampler: Any = None,
        batch_size: Any = None,
        shuffle: Any = None,
        drop_last: Any = None,
    ) -> None:
        """Wraps an engine.

        Lightning makes a copy for predicting, with a DataLoader's arguments that say nothing new.
        """
        self.current = current

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = iter(self.current.for_new_epoch())
        return announced(self.current, batches) if self.current.gathered_as else batches

    def __len__(self) -> int:
        return len(self.current.refreshed())

    def __bool__(self) -> bool:
        return bool(self.current.engine)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `iter()` deliver this epoch, and those after it count on from there."""
        self.current.engine.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns how far this loader has delivered, as plain values."""
        return self.current.ready().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on with the batch after those that `state` had delivered."""
        self.current.load_state_dict(state)

    def coco_results(self, predictions: Any, targets: Any) -> list[dict[str, Any]]:
        """Returns a detection model's predictions for a batch, as COCO's evaluation takes them.

        `targets` are the batch's. Boxes, masks and keypoints are mapped back to the stored images.
        """
        from benchlib.loading.annotated.batches import AnnotatedBatches
        from benchlib.loading.annotated.coco_results import CocoResults

        engine = self.current.engine
        if engine.source.targets.kind not in ("boxes", "instances"):
            raise BenchlibError(
                "coco_results is for a loader of objects, with target='boxes' or 'instances'."
            )
        if self._coco is None or self._coco[0] is not engine:
            self._coco = engine, CocoResults(AnnotatedBatches(engine.samples, engine.settings))
        return self._coco[1](predictions, targets)

    def close(self) -> None:
        """Ends all threads and processes, and closes all files."""
        self.current.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the loader. The copy opens the source again, and its next epoch is this loader's."""
        import cloudpickle

        current, engine = self.current, self.current.engine
        return _unpickled, (
            cloudpickle.dumps((current.call, current.seeds, engine.bookmark, engine.world_size)),
        )

    def __repr__(self) -> str:
        return repr(self.current.refreshed())

    @property
    def classes(self) -> list[str]:
        """The name of each class, by its number."""
        engine = self.current.engine
        if not (engine.classes or engine.has_length) and engine.source.targets.kind == "class":
            raise BenchlibError(
                "Streamed shards do not say how many classes they have. Give classes=, or stream=False."
            )
        return engine.classes

    @property
    def names(self) -> Names:
        """The name of each sample, by its index."""
        if not self.current.engine.has_length:
            raise BenchlibError("Streamed samples have no indices. Give stream=False.")
        return Names(self.current.engine.source)

    @property
    def steps(self) -> StepList:
        """What is done to each image, and whether that is compiled."""
        return self.current.refreshed().steps

    def __getattr__(self, name: str) -> Any:
        """Returns the engine's attribute, such as `backend`, `reads` or `skipped`."""
        if name == "current" or name.startswith("__"):
            raise AttributeError(name)
        if name in ("timeout", "worker_init_fn", "prefetch_factor", "generator", "persistent_workers"):
            default = {"timeout": 0, "persistent_workers": False}.get(name)
            given = self.current.call[2].get(name) if self.num_workers else None
            return default if given is None else given
        return getattr(self.current.engine, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            warnings.warn(
                f"Setting {name} on a loader has no effect. Give it to benchlib.load.", stacklevel=2
            )
        else:
            object.__setattr__(self, name, value)

    # The rest is what training frameworks look for on a DataLoader.

    @property
    def dataset(self) -> Any:  # type: ignore[override]
        if not self.current.engine.has_length:
            return StreamedDataset()
        return RestOfEpoch(self.current) if self.current.gathered_as else dataset_of(self.current.engine)

    @property
    def sampler(self) -> EpochSampler:  # type: ignore[override]
        return EpochSampler(self.current)

    @property
    def batch_sampler(self) -> EpochBatches | None:  # type: ignore[override]
        engine = self.current.engine
        return (
            None
            if engine.is_stream or not engine.has_length
            else EpochBatches(self.sampler, engine.batch_size, engine.drop_last)
        )

    @property
    def batch_size(self) -> int | None:  # type: ignore[override]
        settings = self.current.engine.settings
        is_unknown = settings.is_unbatched or settings.selection.batch_sampler is not None
        return None if is_unknown else settings.batch_size

    @property
    def num_workers(self) -> int:  # type: ignore[override]
        """The engine's workers. A prepared loader says 0, so that `skip_first_batches` starts no more."""
        return 0 if self.current.gathered_as else self.current.engine.settings.workers

    @property
    def collate_fn(self) -> Any:  # type: ignore[override]
        engine, settings = self.current.engine, self.current.engine.settings
        if self.current.gathered_as:
            return _as_it_is
        has_more = settings.with_index or engine.source.wanted_columns or engine.source.targets.annotations
        if has_more or settings.batch_transform or settings.mixes:
            return _cannot_collate
        return getattr(engine, "collate_fn", default_collate)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Whether Accelerate may hand this loader back as it is. It asks that of each that it is given."""
        state = accelerators_state()
        if state is None or self.current.engine.is_stream:  # which it shares out as for any DataLoader
            return False
        if not self.current.gathered_as:
            device = str(state.device) if state.device.type == "cuda" else None
            self.current.gather_as(*data_parallel_place(state), device)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, is_prepared: bool) -> None:
        """Accelerate only confirms it."""
