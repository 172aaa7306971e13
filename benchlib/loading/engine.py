"""The base of every backend. It decides which samples make each batch; a backend turns them into pixels."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from benchlib.errors import BenchlibError, counted
from benchlib.loading.description import StepList, describe
from benchlib.loading.finish import Finisher
from benchlib.loading.like_dataloader import EpochSampler, SourceDataset
from benchlib.loading.mixing import mixed
from benchlib.loading.origin import Names, Origin
from benchlib.loading.ranks import rank_and_world_size
from benchlib.loading.resuming import ResumableLoader
from benchlib.loading.selection import Draw
from benchlib.loading.settings import Settings, resolve_device
from benchlib.loading.stages import Stages
from benchlib.loading.transfer import each_array, pinned
from benchlib.loading.workers.assemble import seeded
from benchlib.order.epoch import shard, shard_size, shuffled
from benchlib.order.quality import shuffle_quality
from benchlib.sources.samples import Samples, digest

Batch = tuple[Any, torch.Tensor | np.ndarray]  # the images are a tensor, or a list with one for each view

_FIXED = (
    "dataset",
    "sampler",
    "batch_size",
    "num_workers",
    "drop_last",
    "pin_memory",
    "collate_fn",
    "shuffle",
)
_BATCH_TRANSFORM, _MIXING, _TARGETS = 3, 4, 5  # tell a batch's seeds apart


def _reopened(pickled_opener: bytes, state: dict[str, Any], next_epoch: int) -> "Engine":
    import cloudpickle

    loader = cloudpickle.loads(pickled_opener)()
    loader.set_epoch(next_epoch)
    if state["world_size"] == loader.world_size:
        loader._position, loader._resume = state["position"], state["resume"]
    return loader


class Engine(ResumableLoader):
    """Iterates over `(images, labels)` batches, one whole epoch per `iter()`. `benchlib.load` makes one.

    docs/api.md lists what is public.
    """

    backend = ""
    fully_random = True  # False for an order that gives up some randomness for speed
    caveats: tuple[str, ...] = ()  # the promises of docs/api.md that its library cannot keep
    compiles = True  # False if torchvision runs its steps
    _transforms_targets = False  # True if its workers run `target_transform`
    _owns_batches = True  # whether they may be written to
    _reopen: "Callable[[], Engine] | None" = None

    def __init__(self, samples: Samples, settings: Settings) -> None:
        super().__init__(settings.batch_size, settings.drop_last)
        self.samples, self.settings, self._origin = samples, settings, Origin(samples)
        self.classes, self.reads, self.skipped = list(samples.classes), samples.reads, list(samples.skipped)
        self.channels = settings.bands or (settings.recipe.channels if settings.recipe else samples.channels)
        self.num_workers, self.drop_last, self.pin_memory = (
            settings.workers,
            settings.drop_last,
            settings.pin_memory,
        )
        self.device = resolve_device(settings.device)
        self.rank, self.world_size = rank_and_world_size()
        self.finish = Finisher(settings, self.device)
        self._indices, self._unsharded = np.arange(len(samples)), False
        self._chosen: np.ndarray | None = None  # of the source's samples, unless that is all
        self._drawn: tuple[int, Draw] | None = None  # where samples may repeat: see `Selection.draws`

    def attach(self, backend: str, origin: Origin, reopen: "Callable[[], Engine]") -> None:
        """The last step of opening."""
        selection = self.settings.selection
        self.backend, self._origin, self._reopen = backend, origin, reopen
        self._chosen, self.skipped = selection.chosen(origin.source), list(origin.source.skipped)
        if self._chosen is not None:
            self.restrict(origin.as_stored(self._chosen))
        if selection.repeats:
            self._drawn = selection.draws(origin.source, self.settings.seed)
        if not selection.shard or selection.sampler is not None:
            self.unshard()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and self._reopen:
            warnings.warn(
                f"Setting {name} on a loader has no effect. Give it to benchlib.load.", stacklevel=2
            )
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy opens the source again, and its next epoch is this loader's."""
        import cloudpickle

        state = {"world_size": self.world_size, "position": self._position, "resume": self._resume}
        return _reopened, (cloudpickle.dumps(self._reopen), state, self._next_epoch)

    @property
    def source(self) -> Samples:
        """The user's samples, of which `samples` may be a converted copy."""
        return self._origin.source

    @property
    def dataset(self) -> Any:
        origin = self._origin
        whole = origin.dataset
        if whole is None or (len(origin.source) and len(origin.source) != len(whole)):  # or it was carved
            whole = SourceDataset(origin.source, self.settings)
        return whole if self._chosen is None else Subset(whole, self._chosen.tolist())

    @property
    def sampler(self) -> EpochSampler:
        return EpochSampler(self)

    @property
    def names(self) -> Names:
        return Names(self._origin.source)

    @property
    def steps(self) -> StepList:
        return describe(self.settings, self.compiles)

    def _join_ranks(self) -> None:
        if self.world_size == 1 and not self._unsharded and rank_and_world_size()[1] > 1:
            self.rank, self.world_size = rank_and_world_size()
            self.device = resolve_device(self.settings.device)
            self.finish = Finisher(self.settings, self.device)

    def unshard(self) -> None:
        """Makes this rank load every sample."""
        self.rank, self.world_size, self._unsharded = 0, 1, True

    def count_of_coming_epoch(self, whole: bool = False) -> int:
        total = self._drawn[0] if self._drawn else len(self._indices)
        return (
            total
            if whole
            else shard_size(total, self.rank, self.world_size, even=self.settings.split == "train")
        )

    def _count(self) -> int:
        return self.count_of_coming_epoch()

    def _order_of_all_ranks(self, epoch: int) -> np.ndarray:
        if self._drawn:
            return self._origin.as_stored(self._drawn[1](epoch))
        return shuffled(self._indices, self.settings.seed, epoch) if self.settings.shuffle else self._indices

    def _order(self, epoch: int) -> np.ndarray:
        return self._shard(self._order_of_all_ranks(epoch))

    def _shard(self, order: np.ndarray, contiguous: bool = False) -> np.ndarray:
        even = self.settings.split == "train"
        return shard(order, self.rank, self.world_size, even=even, contiguous=contiguous)

    def coming_epoch(self, whole: bool = False) -> np.ndarray:
        """As indices into `dataset`."""
        order = self._origin.in_source((self._order_of_all_ranks if whole else self._order)(self._next_epoch))
        return order if self._chosen is None else self._chosen.searchsorted(order)

    def _draws(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        """What each sample's augmentation follows from: its index, or its place where it may come twice."""
        if not self._drawn:
            return batches
        starts = range((len(self) - len(batches)) * self.batch_size, self._count(), self.batch_size)
        return [
            (start + np.arange(len(batch))) * self.world_size + self.rank
            for start, batch in zip(starts, batches, strict=False)
        ]

    def _identity(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "samples": len(self.samples),
            "world_size": self.world_size,
            "buffer_rows": 0,
            **{name: getattr(settings, name) for name in ("seed", "batch_size", "shuffle", "drop_last")},
            "selection": settings.selection.to_json() or None,
            "carved": None if (used := self._origin.source.used) is None else digest(used),
        }

    def _as_tensors(self, batch: Batch) -> Batch:
        self.samples.check_unchanged()
        images, labels = batch  # a target_transform may give anything
        return images, torch.from_numpy(labels) if isinstance(labels, np.ndarray) else labels

    def _finished(self, batch: Batch) -> Batch:
        images, labels = batch
        if self._makes_on_gpu and self.device.type == "cuda":
            labels = pinned(torch.as_tensor(labels)).to(self.device, non_blocking=True)
        return self.finish(images), labels

    def _completed(self, batch: Any, indices: np.ndarray, epoch: int, number: int) -> Any:
        self.samples.check_files_of(indices)
        settings = self.settings

        def seed(purpose: int) -> int:
            return int(
                np.random.SeedSequence([settings.seed, epoch, purpose, self.rank, number]).generate_state(1)[
                    0
                ]
            )

        if settings.target_transform and not self._transforms_targets:
            with seeded(seed(_TARGETS)):
                labels = default_collate([settings.target_transform(label) for label in batch[1].tolist()])
            batch = batch[0], each_array(lambda part: part.to(self.device), labels)
        if settings.recipe and settings.mixes:
            images = batch[0] if self._owns_batches else batch[0].clone()
            rng = np.random.default_rng(seed(_MIXING))
            batch = mixed(images, torch.as_tensor(batch[1]), settings.recipe, len(self.classes), rng)
        if settings.batch_transform:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed(_BATCH_TRANSFORM))
                batch = settings.batch_transform(*batch)
        if settings.with_index:
            parts = batch if isinstance(batch, tuple | list) else (batch,)
            batch = (*parts, torch.tensor(self._origin.in_given_rows(indices), device=self.device))
        if settings.pin_memory and self.device.type == "cpu" and torch.cuda.is_available():
            batch = each_array(pinned, batch)
        return batch

    def shuffle_quality(self) -> float:
        """Distinct labels per batch in this rank's first epoch, relative to a true shuffle of all samples."""
        labels = self.samples.targets.kinds
        return shuffle_quality(labels[self._order(0)], self.batch_size, labels)

    def decoded(self) -> dict[str, int]:
        """How many images each decoder took, for a backend that has several."""
        return {}

    def build_index(self) -> dict[str, float]:
        """Does now what would make later epochs faster than the first. Gives `index_s` and `index_bytes`."""
        return {}

    def stages(self) -> Stages:
        """Where its time goes, if its backend `has_stages`."""
        return {}

    def files(self) -> Iterator[str]:
        """Those that an epoch reads."""
        return self.samples.files()

    def unmap(self) -> None:
        """Lets go of mapped pages, which the system cannot evict."""

    def restrict(self, indices: np.ndarray) -> None:
        """Makes later epochs cover only these stored samples."""
        self._indices = np.sort(indices)

    def _refuse_repeats(self, order: str) -> None:
        if self.settings.selection.repeats:
            raise BenchlibError(
                f"order={order!r} gives each sample once. Leave it out, or sampling and sampler."
            )

    def close(self) -> None:
        super().close()
        self.finish = Finisher(self.settings, self.device)  # lets go of its buffer
        self.samples.close()
        self._origin.source.close()

    def __repr__(self) -> str:
        return (
            f"<{self.backend} loader: {counted(len(self._indices), 'image')} {self.samples.targets} "
            f"from {self.reads}, {counted(len(self), 'batch')} of {self.batch_size}>"
        )
