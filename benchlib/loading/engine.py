"""The base of every backend. It decides which samples make each batch; a backend turns them into pixels."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, check_int, counted, excerpt
from benchlib.base.randomness import seeded
from benchlib.data.samples import Samples
from benchlib.loading.annotated.aspect import grouped, shape_groups
from benchlib.loading.annotated.captions import captions_in
from benchlib.loading.description import StepList, describe
from benchlib.loading.epochs import Batches, Place
from benchlib.loading.finish import Finisher
from benchlib.loading.mixing import mixed
from benchlib.loading.origin import Names, Origin
from benchlib.loading.own_sampler import OwnSampler
from benchlib.loading.ranks import rank_and_world_size
from benchlib.loading.resuming import ResumableLoader
from benchlib.loading.selection import Draw, check_within
from benchlib.loading.settings import Settings, resolve_device
from benchlib.loading.stages import Stages
from benchlib.loading.transfer import Pinner, each_array, to_device
from benchlib.order.epoch import last_round, shard, shard_by_batch, shard_size, shuffled
from benchlib.order.quality import shuffle_quality

Batch = tuple[Any, torch.Tensor | np.ndarray]  # the images are a tensor, or a list with one for each view

_BATCH_TRANSFORM, _MIXING, _TARGETS, _WORKERS, _SAMPLER = 3, 4, 5, 7, 8  # tell the seeds of an epoch apart
_LARGEST_OWN_BATCH = 1 << 24


def _seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class Engine(ResumableLoader):
    """Iterates over a backend's batches, one whole epoch per `iter()`. A `Loader` hands them to the user."""

    backend = ""
    fully_random = True  # False for an order that gives up some randomness for speed
    caveats: tuple[str, ...] = ()  # the promises of docs/api.md that its library cannot keep
    compiles = True  # False if torchvision runs its steps
    _transforms_targets = False  # True if its workers run `target_transform`
    _owns_batches = True  # whether they may be written to
    is_stream = False  # True for an IterableDataset, which has no indices
    _takes_any_key = False  # whether a sampler may give other things than indices

    def __init__(self, samples: Samples, settings: Settings) -> None:
        super().__init__(settings.batch_size, settings.drop_last)
        self.samples, self.settings, self.origin = samples, settings, Origin(samples)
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
        self.chosen: np.ndarray | None = None  # of the source's samples, unless that is all
        self._own_sampler: OwnSampler | None = None
        self._is_gathered = False  # whether the ranks' batches are joined end to end, as under Accelerate
        self._drawn: tuple[int, Draw] | None = None  # where samples may repeat: see `Selection.draws`
        self._shape_groups: np.ndarray | None = None

    def attach(self, backend: str, origin: Origin) -> None:
        """The last step of opening."""
        selection, source = self.settings.selection, origin.source
        self.backend, self.origin = backend, origin
        self.chosen, self.skipped = selection.chosen(source), list(source.skipped)
        if source.targets.annotations:  # a copy has each caption's row in the place of a class
            self.classes = list(source.classes)
        if self.chosen is not None:
            self.restrict(origin.as_stored(self.chosen))
        if selection.own_sampler is not None:
            if source.skipped and (source.given or source.used is not None):
                raise BenchlibError(
                    f"{counted(len(source.skipped), 'bad sample')} would be left out, which would shift the "
                    "sampler's indices. Take them out of the source, or give sampling='balanced' or a subset."
                )
            self._own_sampler = OwnSampler(selection.own_sampler, selection.sampler is None)
        elif selection.repeats:
            self._drawn = selection.draws(source)
        if self.settings.group_by_aspect:
            if selection.repeats or getattr(self, "_windowed", False):
                raise BenchlibError(
                    "group_by_aspect decides the order. Leave out any sampler, and give order='random'."
                )
            self._shape_groups = shape_groups(self.samples)
        if isinstance(selection.shard, tuple):
            self.share(*selection.shard)
        elif not selection.shard or self._own_sampler:
            self.unshard()

    @property
    def source(self) -> Samples:
        """The user's samples, of which `samples` may be a converted copy."""
        return self.origin.source

    @property
    def names(self) -> Names:
        return Names(self.origin.source)

    @property
    def steps(self) -> StepList:
        return describe(self.settings, self.compiles)

    def join_ranks(self) -> None:
        if self.world_size == 1 and not self._unsharded and rank_and_world_size()[1] > 1:
            self.rank, self.world_size = rank_and_world_size()
            self.device = resolve_device(self.settings.device)
            self.finish = Finisher(self.settings, self.device)

    def share(self, rank: int, world_size: int) -> None:
        """Makes it load that share of each epoch, whatever the process group says."""
        self.rank, self.world_size, self._unsharded = rank, world_size, True

    def unshard(self) -> None:
        """Makes this rank load every sample."""
        self.share(0, 1)

    def share_for_gathering(self, rank: int, world_size: int) -> None:
        """Shares each epoch as Accelerate does, unless the user has said how to."""
        if self._own_sampler and self._own_sampler.shards_by_itself:
            return
        if self.settings.selection.shard is True:
            self.share(rank, world_size)
        self._is_gathered = True

    @property
    def samples_in_last_round(self) -> int:
        """How many of the ranks' last batches together are no repeats. 0 where that is all, or is unknown."""
        is_known = (
            self._is_gathered
            and not self._has_own_batches
            and (self.fully_random or not self.settings.shuffle)
        )
        if not is_known or (self.drop_last and self._count() % self.batch_size):
            return 0
        return last_round(self._count_of_all_ranks(), self.world_size, self.batch_size)

    @property
    def has_random_order(self) -> bool:
        return self.settings.shuffle or self.settings.selection.repeats

    def reseed(self, seed: int, order_seed: int | None) -> None:
        self.settings = replace(self.settings, seed=seed, order_seed=order_seed)

    def restart_workers(self) -> None:
        """Ends the processes that hold a copy of the user's objects. The next epoch starts new ones."""

    def worker_seed(self, epoch: int) -> int:
        """Returns what a DataLoader calls its base seed."""
        return _seed_from(self.settings.seed, epoch, _WORKERS, rank_and_world_size()[0])

    @property
    def _has_own_batches(self) -> bool:
        return bool(self._own_sampler and self._own_sampler.makes_batches)

    @property
    def _evens_ranks(self) -> bool:
        return self.settings.evens_ranks or self._is_gathered

    def _count_of_all_ranks(self) -> int:
        """Returns an epoch's length over all ranks: in samples, or in batches with a batch_sampler."""
        if self._own_sampler:
            return self._own_sampler.length(is_running=not self.is_between_epochs())
        return self._drawn[0] if self._drawn else len(self._indices)

    def _count(self) -> int:
        return shard_size(self._count_of_all_ranks(), self.rank, self.world_size, even=self._evens_ranks)

    def __len__(self) -> int:
        return self._count() if self._has_own_batches else super().__len__()

    def _from_own_sampler(self, sampler: OwnSampler, epoch: int) -> np.ndarray:
        rank = self._rank_of_sampler()[0]
        drawn = sampler.draw(epoch, _seed_from(self.settings.seed_of_order, epoch, _SAMPLER, rank))
        count = len(self.origin.source) if self.chosen is None else len(self.chosen)
        are_indices = isinstance(drawn.keys, np.ndarray)
        if self._takes_any_key and self.chosen is None:
            return drawn.keys if are_indices else np.arange(len(drawn.keys))
        if not are_indices:
            raise BenchlibError(f"The sampler gave {excerpt(drawn.keys[0])}, which is no index.")
        check_within("The sampler", drawn.keys, count)
        return self.origin.as_stored(drawn.keys if self.chosen is None else self.chosen[drawn.keys])

    def keys_of(self, indices: np.ndarray) -> list[Any]:
        """Returns what the loader's `dataset` calls these stored samples."""
        drawn = self._own_sampler and self._own_sampler.latest
        if drawn and isinstance(drawn.keys, list):
            return [drawn.keys[place] for place in indices.tolist()]
        in_source = self.origin.in_source(indices)
        return (
            in_source if self.chosen is None or self._takes_any_key else self.chosen.searchsorted(in_source)
        ).tolist()

    def samples_in_coming_epoch(self) -> int:
        self.join_ranks()
        return len(self.keys_of_coming_epoch()) if self._has_own_batches else self._count()

    def keys_of_coming_epoch(self) -> list[Any]:
        if self._has_own_batches:
            return self.keys_of(np.concatenate(self.batches_of_coming_epoch()))
        return self.keys_of(self._order(self._next_epoch))

    def batches_of_coming_epoch(self) -> list[np.ndarray]:
        return self._planned(self._next_epoch)

    def _planned(self, epoch: int) -> list[np.ndarray]:
        if not (self._own_sampler and self._has_own_batches):
            return super()._planned(epoch)
        order, drawn = self._order_of_all_ranks(epoch), self._own_sampler.latest
        assert drawn
        assert drawn.sizes is not None
        batches = np.split(order, drawn.sizes.cumsum()[:-1])
        numbers = shard(np.arange(len(drawn.sizes)), self.rank, self.world_size, even=self._evens_ranks)
        return [batches[number] for number in numbers.tolist()]

    @property
    def _ranks_take_turns(self) -> bool:
        """Whether the ranks' batches follow each other in one order, whatever their number and size."""
        is_own = self._own_sampler or self.is_stream or self._shape_groups is not None
        return self.fully_random and not is_own

    def _batches_in(self, samples: int, rank: int, world_size: int, batch_size: int) -> int:
        """Returns how many batches a rank makes of its share of that many samples."""
        share = shard_size(max(0, samples), rank, world_size, even=self._evens_ranks)
        return share // batch_size if self.drop_last else -(-share // batch_size)

    def _place_shared_anew(self, state: Mapping[str, Any]) -> Place | None:
        if self.is_stream:
            return None
        ranks, size = (check_int(name, state.get(name), 1) for name in ("world_size", "batch_size"))
        epoch, count = state["epoch"], self._count_of_all_ranks()
        if self.fully_random and state["batches"] >= self._batches_in(count, 0, ranks, size):
            return None if self._own_sampler else Place(epoch, len(self))
        if not self._ranks_take_turns:
            return None
        delivered = check_int("delivered", state.get("delivered", state["batches"] * ranks * size), 1)
        left = self._batches_in(count - delivered, self.rank, self.world_size, self.batch_size)
        return Place(epoch, len(self) - left, delivered)

    def _planned_after(self, place: Place) -> list[np.ndarray]:
        if not place.delivered:
            return super()._planned_after(place)
        left, size = self._order_of_all_ranks(place.epoch)[place.delivered :], self.batch_size
        count = self._batches_in(len(left), self.rank, self.world_size, size)
        order = self._shard(left) if count else left
        return [order[number * size : (number + 1) * size] for number in range(count)]

    def _deliver(self, batches: Batches, planned: list[np.ndarray]) -> Iterator[Any]:
        if self._own_sampler:
            self._own_sampler.spend()
        return super()._deliver(batches, planned)

    def _order_of_all_ranks(self, epoch: int) -> np.ndarray:
        seed = self.settings.seed_of_order
        if self._own_sampler:
            return self._from_own_sampler(self._own_sampler, epoch)
        if self._drawn:
            return self.origin.as_stored(self._drawn[1](seed, epoch))
        order = shuffled(self._indices, seed, epoch) if self.settings.shuffle else self._indices
        if self._shape_groups is not None:
            return grouped(order, self._shape_groups, self.batch_size * self.world_size)
        return order

    def _order(self, epoch: int) -> np.ndarray:
        return self._shard(self._order_of_all_ranks(epoch))

    def _shard(self, order: np.ndarray, contiguous: bool = False) -> np.ndarray:
        if self._is_gathered and not (contiguous and self.settings.shuffle):
            return shard_by_batch(order, self.rank, self.world_size, self.batch_size)
        return shard(order, self.rank, self.world_size, even=self._evens_ranks, contiguous=contiguous)

    def _draws(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        """What each sample's augmentation follows from: its index, or its place where it may come twice."""
        if not self.settings.selection.repeats:
            return batches
        stride = _LARGEST_OWN_BATCH if self._has_own_batches else self.batch_size
        rank, ranks = (self.rank, self.world_size) if self.world_size > 1 else self._rank_of_sampler()
        return [
            (number * stride + np.arange(len(batch))) * ranks + rank
            for number, batch in enumerate(batches, len(self) - len(batches))
        ]

    def _rank_of_sampler(self) -> tuple[int, int]:
        """Ranks that each load a whole sampler's order must not draw or augment it alike."""
        is_shared = self.world_size > 1 or self._is_gathered or self.settings.selection.shard == (0, 1)
        return rank_and_world_size() if self._own_sampler and not is_shared else (0, 1)

    def _identity(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "samples": len(self.samples),
            "world_size": self.world_size,
            "buffer_rows": 0,
            **{name: getattr(settings, name) for name in ("seed", "batch_size", "shuffle", "drop_last")},
            "selection": settings.selection.to_json() or None,
            "carved": None if (used := self.origin.source.used) is None else digest(used),
            "group_by_aspect": settings.group_by_aspect or None,
            "order_seed": settings.order_seed,
            "data": self.origin.digest,
        }

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        order = self._own_sampler.state(state["epoch"]) if self._own_sampler and state["batches"] else {}
        return {**state, **order, **({"order_of_rank": self._rank_of_sampler()[0]} if order else {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._own_sampler and state.get("order_of_rank") == self._rank_of_sampler()[0]:
            self._own_sampler.restore(state["epoch"], state)

    def _as_tensors(self, batch: Batch) -> Batch:
        self.samples.check_unchanged()
        images, labels = batch  # a target_transform may give anything
        return images, torch.from_numpy(labels) if isinstance(labels, np.ndarray) else labels

    def _finished(self, batch: Batch) -> Batch:
        images, labels = batch
        if self._makes_on_gpu and self.device.type == "cuda":
            labels = to_device(torch.as_tensor(labels), self.device)
        return self.finish(images), labels

    def _completed(self, batch: Any, indices: np.ndarray, epoch: int, number: int) -> Any:
        self.samples.check_files_of(indices)
        settings = self.settings

        def seed(purpose: int) -> int:
            return _seed_from(settings.seed, epoch, purpose, self.rank, number)

        if settings.gives_captions:
            with seeded(seed(_TARGETS)) if settings.caption_transform else nullcontext():
                batch = batch[0], captions_in(self.source, batch[1].tolist(), settings, epoch, self.device)
        if settings.target_transform and not self._transforms_targets:
            on_cpu = self.samples.labels[indices] if batch[1].is_cuda else batch[1]  # so as not to wait
            with seeded(seed(_TARGETS)):
                labels = default_collate([settings.target_transform(label) for label in on_cpu.tolist()])
            batch = batch[0], each_array(partial(to_device, device=self.device), labels)
        if settings.recipe and settings.mixes:
            images = batch[0] if self._owns_batches else batch[0].clone()
            rng = np.random.default_rng(seed(_MIXING))
            batch = mixed(images, torch.as_tensor(batch[1]), settings.recipe, len(self.classes), rng)
        if settings.batch_transform:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed(_BATCH_TRANSFORM))
                batch = settings.batch_transform(*batch)
        extras = [torch.tensor(self.origin.in_given_rows(indices))] if settings.with_index else []
        if extras or self.source.wanted_columns:
            more = [*extras, self.origin.columns_of(indices)] if self.source.wanted_columns else extras
            parts = batch if isinstance(batch, tuple | list) else (batch,)
            batch = (*parts, *each_array(partial(to_device, device=self.device), more))
        is_ours = isinstance(batch, tuple) and not settings.batch_transform and not self._takes_any_key
        return (
            list(batch) if is_ours and self.origin.dataset is not None else batch
        )  # as default_collate does

    def _pinned(self, batches: Iterator[Any]) -> Iterator[Any]:
        pins = self.settings.pin_memory and self.device.type == "cpu" and torch.cuda.is_available()
        return Pinner().one_ahead(batches) if pins else batches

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
        """Returns the paths of the files that an epoch reads."""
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
        self.origin.source.close()

    def __repr__(self) -> str:
        return (
            f"<{self.backend} loader: {counted(len(self._indices), 'image')} {self.source.targets} "
            f"from {self.reads}, {counted(len(self), 'batch')} of {self.batch_size}>"
        )
