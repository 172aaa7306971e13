"""The arguments of `load` that every backend takes, checked."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from benchlib.base.errors import BenchlibError, Unavailable, check_bool, check_choice, check_int
from benchlib.data.split_words import SPLITS
from benchlib.loading.ranks import own_gpu
from benchlib.loading.selection import Selection
from benchlib.transforms.as_torchvision import Transform, bands_in_torchvision, in_torchvision
from benchlib.transforms.paired import PairedTransform
from benchlib.transforms.reading.own_code import fingerprint
from benchlib.transforms.recipe import Recipe
from benchlib.transforms.steps import Shape, Steps, shape_after
from benchlib.transforms.users_transform import UsersTransform

DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "uint8": torch.uint8,
}


@dataclass(frozen=True)
class Settings:
    split: str
    recipe: Recipe | None
    augment: bool  # apart from `split`, so that verification can have a training order with plain pixels
    batch_size: int
    workers: int
    shuffle: bool
    seed: int
    drop_last: bool
    dtype: str
    device: str | None
    channels_last: bool | None
    copy: bool
    # Results hold the rest only where it is used.
    users: UsersTransform | None = None  # where it has no own code, `recipe` does the same
    target_transform: Callable[[Any], Any] | None = None
    batch_transform: Callable[[Any, Any], Any] | None = None
    selection: Selection = field(default_factory=Selection)
    with_index: bool = False
    pin_memory: bool = False
    order_seed: int | None = None  # where ranks could not agree on `seed`
    order_version: int | None = None  # that of a loaded state
    dtype_is_given: bool = True
    only_evaluates: bool = False  # a Dataset with shuffle=False and no split, which ranks share exactly
    is_unbatched: bool = False  # with batch_size=None, as a DataLoader takes it
    bands: int = 0  # of a source that holds no pictures
    paired: PairedTransform | None = None  # for masks and objects, in place of `recipe` and `users`
    given_exif: bool | None = None
    group_by_aspect: bool = False
    gives_captions: bool = False  # in place of the labels, which are their rows
    caption_transform: Callable[[str], Any] | None = None  # the user's target_transform, for those

    def __post_init__(self) -> None:
        check_choice("split", self.split, (*SPLITS, "all"))
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", self.dtype, DTYPES)
        for name, low in (("batch_size", 1), ("workers", 0), ("seed", 0)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), low))
        for name in ("shuffle", "drop_last", "copy", "with_index", "pin_memory", "group_by_aspect"):
            check_bool(name, getattr(self, name))
        check_choice("channels_last", self.channels_last, (None, True, False))
        object.__setattr__(self, "device", device_name(self.device))

    @property
    def seed_of_order(self) -> int:
        return self.seed if self.order_seed is None else self.order_seed

    @property
    def evens_ranks(self) -> bool:
        """Whether a few samples repeat so that all ranks get equally many, as training needs."""
        return self.split == "train" and not self.only_evaluates

    @property
    def delivers_as_given(self) -> bool:
        """Whether what the user's own code returns is only collated, as by a DataLoader."""
        return bool(self.own_code and not self.dtype_is_given and not self.mixes)

    @property
    def torch_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    @property
    def transform(self) -> Transform:
        """The recipe in torchvision, with torch's generator. For pictures it stops before normalising."""
        return (bands_in_torchvision if self.bands else in_torchvision)(self.recipe, self.augment)

    @property
    def own_code(self) -> UsersTransform | None:
        """The user's transform, if steps cannot do all of it."""
        return self.users if self.users and self.users.rest else None

    @property
    def views(self) -> tuple[Steps, ...]:
        """The steps of each, up to any own code."""
        if self.own_code:
            return (self.own_code.steps,)
        return self.recipe.steps_by_view(self.augment) if self.recipe else ((),)

    @property
    def steps(self) -> Steps:
        return self.views[0]

    @property
    def shape(self) -> Shape | None:
        """The height and width of the first view. None where they follow from the image's own."""
        return shape_after(self.steps)

    @property
    def mixes(self) -> bool:
        return bool(self.recipe and self.recipe.mixes and self.split == "train")

    @property
    def planar(self) -> bool:
        """Whether a backend that is free to choose stores each channel apart, as ToTensor does."""
        as_tensor = self.users is not None and self.users.known.form != "picture"
        return as_tensor if self.channels_last is None else not self.channels_last

    def to_json(self) -> dict[str, Any]:
        always = {f.name: getattr(self, f.name) for f in fields(self) if f.default is f.default_factory}
        hooks = {
            name: getattr(self, name) for name in ("target_transform", "caption_transform", "batch_transform")
        }
        code = {name: fingerprint([hook]) for name, hook in hooks.items() if hook}
        code |= {"transform": self.own_code.key} if self.own_code else {}
        code |= {"paired": str(self.paired)} if self.paired else {}
        used = {"own_code": code, "selection": self.selection.to_json()}
        return (
            always | {"recipe": self.recipe and self.recipe.to_json()} | {k: v for k, v in used.items() if v}
        )

    def mean_std(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Returns the mean and std, on a scale of 0 to 1. Without a recipe, floats only get that scale."""
        return (self.recipe.mean, self.recipe.std) if self.recipe else ((0.0,) * channels, (1.0,) * channels)


def device_name(given: str | torch.device | None) -> str | None:
    if given is None:
        return None
    with suppress(RuntimeError, TypeError):
        if torch.device(given).type in ("cpu", "cuda"):
            return str(torch.device(given))
    raise BenchlibError(f"device={given!r} is not valid. Choices: cpu, cuda, cuda:N.")


def resolve_device(name: str | None) -> torch.device:
    device = torch.device(name or "cpu")
    if device.type == "cpu":
        return device
    if not torch.cuda.is_available():
        raise Unavailable(f"device={name!r} needs a CUDA GPU, and PyTorch finds none. Leave out `device`.")
    index = own_gpu() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise Unavailable(f"device={name!r} does not exist: there are {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", index)
