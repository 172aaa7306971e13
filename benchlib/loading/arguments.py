"""The arguments of `load` that every backend takes. `run`, the command and the notebooks pass them on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch

from benchlib.base.errors import BenchlibError, check_choice, check_positive
from benchlib.data.options import SourceArguments
from benchlib.loading.selection import BALANCING, Selection
from benchlib.transforms.recipe import Recipe

HOOKS = ("transform", "target_transform", "batch_transform")  # they hold the user's own code


@dataclass(frozen=True, kw_only=True)
class BatchArguments(SourceArguments):
    """What the batches of a source are like.

    Args:
        split: train shuffles and augments. val and test do neither, nor does all, which gives every sample.
            By default train, unless the source's name says val or test.
        recipe: What is done to each image: a Recipe, its name, or "none" for the stored pixels. By default a
            named dataset's own, segmentation for masks, flip for objects, clip for text, or else imagenet.
        image_size: The side of the images in a batch, in place of the recipe's.
        batch_size: Images in a batch.
        workers: Threads or processes that make batches. By default one for each core.
        shuffle: By default only the training split is shuffled. For a Dataset, say which.
        seed: Decides the order and the augmentation, together with the epoch. By default it is drawn from
            torch's generator, so that torch.manual_seed decides it.
        generator: Draws the seed, in place of torch's own generator.
        drop_last: Leaves out the last batch if it is short.
        dtype: float32, float16 or bfloat16, which are normalised, or uint8, which is not. By default
            what your transform gives, or else float32.
        device: Where batches arrive: cpu or cuda.
        channels_last: The memory layout of a batch. By default the backend's own.
        copy: False lets a backend overwrite a batch once you ask for the next.
    """

    recipe: Recipe | str | None = None
    image_size: int | tuple[int, int] | None = None
    batch_size: int | None = 64
    workers: int | None = None
    shuffle: bool | None = None
    seed: int | None = None
    generator: torch.Generator | None = None
    drop_last: bool = False
    dtype: str | torch.dtype | None = None
    device: str | torch.device | None = None
    channels_last: bool | None = None
    copy: bool = True


@dataclass(frozen=True, kw_only=True)
class LoadArguments(BatchArguments):
    """All arguments of `load` that are not a backend's own.

    Args:
        transform: Your own transform of a PIL image, and of its mask or objects, in place of the recipe.
        target_transform: Your own function of each label.
        batch_transform: Your own function of each finished (images, labels).
        subset: The samples to load, as indices or as a boolean for each row of the source.
        sampling: shuffle (the default), balanced to draw classes equally often, or histogram to balance a
            float target.
        bins: For a histogram: how many equal bins the target is cut into. By default 64.
        weighting: For a histogram: inverse, complement, lds or denseweight.
        strength: For a histogram: 0 leaves the natural distribution, and 1 applies the full weighting.
        smoothing: For lds and denseweight: the Gaussian's sigma in bins.
        max_repeats: For a histogram: no sample comes more often than this in an epoch.
        draws: For a histogram: the samples in an epoch. By default as many as there are.
        sampler: Your own sampler, which then decides the order.
        batch_sampler: Your own sampler of whole batches.
        shard: (rank, count) for this loader's share, in place of the process group's. False gives it all.
        with_index: True makes batches (images, labels, indices).
        group_by_aspect: For masks or objects: True fills each batch with images of a like shape.
        disk_cache_gb: For a URL: how much of what is fetched to keep on local disk, for later epochs.
        num_workers: A DataLoader's name for workers.
        pin_memory: True pins the batches, as a DataLoader does.
        persistent_workers: True keeps workers from epoch to epoch, which then miss changes to your Dataset.
        in_order: A DataLoader's option. Batches are in order either way.
    """

    transform: Callable[..., Any] | None = None
    target_transform: Callable[..., Any] | None = None
    batch_transform: Callable[..., Any] | None = None
    subset: Any = None
    sampling: str | None = None
    bins: int | None = None
    weighting: str | None = None
    strength: float | None = None
    smoothing: float | None = None
    max_repeats: int | None = None
    draws: int | None = None
    sampler: Iterable[int] | None = None
    batch_sampler: Iterable[Sequence[int]] | None = None
    shard: bool | tuple[int, int] | None = None
    with_index: bool | None = None
    group_by_aspect: bool | None = None
    disk_cache_gb: float | None = None
    num_workers: int | None = None
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    in_order: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in HOOKS:
            if (hook := getattr(self, name)) is not None and not callable(hook):
                raise BenchlibError(f"{name}={hook!r} is not valid. Give a function.")
        for name in ("with_index", "group_by_aspect", "pin_memory", "persistent_workers", "in_order"):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), (True, False))
        if self.disk_cache_gb is not None:
            check_positive("disk_cache_gb", self.disk_cache_gb)
        if self.num_workers is not None:
            if self.workers not in (None, self.num_workers):
                raise BenchlibError("workers and num_workers mean the same. Leave out one of the two.")
            object.__setattr__(self, "workers", self.num_workers)
        if self.batch_sampler is not None and (
            self.drop_last or self.batch_size != BatchArguments.batch_size
        ):
            raise BenchlibError(
                "A batch_sampler makes the batches by itself. Leave out batch_size and drop_last."
            )
        if self.has_own_sampler and self.shuffle:
            raise BenchlibError("A sampler decides the order by itself. Leave out shuffle.")

    @property
    def has_own_sampler(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns those of the named arguments that differ from their defaults."""
        usual = {field.name: field.default for field in fields(self)}
        values = {name: getattr(self, name) for name in names}
        return {
            name: value
            for name, value in values.items()
            if (value is not None if usual[name] is None else value != usual[name])
        }

    @property
    def selection(self) -> Selection:
        chosen = self.given(("subset", "sampling", "sampler", "batch_sampler", "shard"))
        return Selection(**chosen, balancing=self.given(BALANCING))


LOAD_ARGUMENTS = tuple(field.name for field in fields(LoadArguments))
