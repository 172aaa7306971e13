"""The arguments of `load` that every backend takes, checked."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from PIL import Image

from benchlib.errors import BenchlibError, Unavailable, check_bool, check_choice, check_int
from benchlib.loading.ranks import own_gpu
from benchlib.recipes.recipe import Recipe, in_torchvision
from benchlib.recipes.steps import Step
from benchlib.sources.folder import SPLIT_FOLDERS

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

    def __post_init__(self) -> None:
        check_choice("split", self.split, SPLIT_FOLDERS)
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", self.dtype, DTYPES)
        for name, low in (("batch_size", 1), ("workers", 0), ("seed", 0)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), low))
        for name in ("shuffle", "drop_last", "copy"):
            check_bool(name, getattr(self, name))
        check_choice("channels_last", self.channels_last, (None, True, False))
        object.__setattr__(self, "device", device_name(self.device))

    @property
    def torch_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    @property
    def transform(self) -> Callable[[Image.Image], Image.Image]:
        """The recipe up to normalisation, in torchvision. It draws from torch's random generator."""
        return in_torchvision(self.recipe, self.augment)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.recipe.steps(self.augment) if self.recipe else ()

    def mean_std(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """On a scale of 0 to 1. Without a recipe, floats are only brought to that scale."""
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
