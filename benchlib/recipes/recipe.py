"""What is done to each image on its way into a batch. Declared here once; every backend carries it out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Real
from typing import Any

from PIL import Image

from benchlib.errors import BenchlibError, check_choice, check_int, check_names
from benchlib.recipes.steps import Flip, PaddedCrop, RandomResizedCrop, ResizedCentreCrop, Rotate, Step

# For each field: how many numbers it may have, what must hold of them, and that in words.
_RULES: dict[str, Any] = {
    "scale": ((2,), lambda v: 0 < v[0] <= v[1] <= 1, "(low, high) with 0 < low <= high <= 1, or None"),
    "ratio": ((2,), lambda v: 0 < v[0] <= v[1], "(low, high) with 0 < low <= high"),
    "flip": ((), lambda v: 0 <= v[0] <= 1, "a probability from 0 to 1"),
    "rotate": ((), lambda v: 0 <= v[0] <= 180, "degrees from 0 to 180"),
    "crop_fraction": ((), lambda v: 0 < v[0] <= 1, "a number above 0 and at most 1"),
    "mean": ((1, 3), lambda v: True, "three numbers, or one in a tuple for gray"),
    "std": ((1, 3), lambda v: min(v) > 0, "three numbers above 0, or one in a tuple for gray"),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A crop, a flip, a rotation and a normalisation. The defaults are the `imagenet` recipe.

    Evaluation resizes the short side to `size / crop_fraction` and takes the centre. Training takes a random
    crop of `scale` of the area with an aspect ratio within `ratio` and resizes it to `size`; with
    `scale=None` it starts from evaluation's crop. It then adds `pad` black pixels all round and crops to
    `size` again at random, mirrors with probability `flip`, and turns by up to `rotate` degrees either way.
    `mean` and `std` are per channel, on a scale of 0 to 1. With one value each, batches are gray.
    """

    size: int = 224
    scale: tuple[float, float] | None = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: float = 0.5
    crop_fraction: float = 0.875
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pad: int = 0
    rotate: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", check_int("size", self.size, 1, 16_384))
        object.__setattr__(self, "pad", check_int("pad", self.pad, 0, 16_384))
        for name, (lengths, holds, wanted) in _RULES.items():
            given = getattr(self, name)
            if name == "scale" and given is None:
                continue
            values = tuple(given) if lengths and hasattr(given, "__len__") else (given,)
            numeric = all(isinstance(value, Real) and math.isfinite(value) for value in values)
            shaped = not lengths or (hasattr(given, "__len__") and len(values) in lengths)
            if not (shaped and numeric and holds(values)):
                raise BenchlibError(f"Recipe {name}={given!r} is not valid. Give {wanted}.")
            object.__setattr__(self, name, tuple(map(float, values)) if lengths else float(given))
        if len(self.mean) != len(self.std):
            raise BenchlibError(
                f"Recipe mean={self.mean!r} and std={self.std!r} differ in length. Give one per channel."
            )

    @classmethod
    def named(cls, name: str, **changes: Any) -> "Recipe":
        """A built-in recipe, with changes: `Recipe.named("svhn", flip=0.5)`."""
        name = name.lower() if isinstance(name, str) else name
        check_choice("recipe", name, RECIPES)
        check_names("recipe field", changes, [field.name for field in fields(cls)])
        return replace(RECIPES[name], **changes)

    @property
    def short_side(self) -> int:
        """What evaluation resizes the short side to, before its centre crop."""
        return int(self.size / self.crop_fraction + 1e-9)

    @property
    def channels(self) -> int:
        return len(self.mean)

    def steps(self, training: bool = True) -> tuple[Step, ...]:
        """What is done to an image before it is normalised, in order. Not public."""
        centre = ResizedCentreCrop(self.size, self.short_side)
        if not training:
            return (centre,)
        steps = (
            RandomResizedCrop(self.size, self.scale, self.ratio) if self.scale else centre,
            PaddedCrop(self.size, self.pad) if self.pad else None,
            Flip(self.flip) if self.flip else None,
            Rotate(self.rotate) if self.rotate else None,
        )
        return tuple(filter(None, steps))


_SMALL = Recipe(size=32, scale=None, crop_fraction=1, flip=0)
_SMALL_AUGMENTED = replace(_SMALL, pad=4, rotate=15)

RECIPES = {
    "imagenet": Recipe(),
    "mnist": replace(_SMALL, mean=(0.1307,), std=(0.3081,)),
    "fashionmnist": replace(_SMALL, mean=(0.5,), std=(0.5,)),
    "svhn": replace(_SMALL_AUGMENTED, mean=(0.4377, 0.4438, 0.4728), std=(0.1980, 0.2010, 0.1970)),
    "cifar10": replace(
        _SMALL_AUGMENTED, flip=0.5, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616)
    ),
    "cifar100": replace(
        _SMALL_AUGMENTED, flip=0.5, mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762)
    ),
}


def _in_mode(mode: str, image: Image.Image) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def in_torchvision(recipe: Recipe | None, training: bool) -> Callable[[Image.Image], Image.Image]:
    """The recipe up to normalisation: what DataLoader workers run, and verification's yardstick."""
    from torchvision import transforms

    if recipe is None:
        return transforms.Compose([])
    steps = [step.in_torchvision(transforms) for step in recipe.steps(training)]
    return transforms.Compose([partial(_in_mode, "L" if recipe.channels == 1 else "RGB"), *steps])


def resolve_recipe(recipe: Recipe | str | None, image_size: int | None) -> Recipe | None:
    """The recipe that the arguments of `load` ask for. None stands for the stored pixels, unchanged."""
    if not isinstance(recipe, Recipe):
        name = "imagenet" if recipe is None else recipe.lower() if isinstance(recipe, str) else recipe
        check_choice("recipe", name, (*RECIPES, "none"))
        recipe = RECIPES.get(name)
    if image_size is None:
        return recipe
    if recipe is None:
        raise BenchlibError("image_size has no effect with recipe='none'. Leave out one of the two.")
    return replace(recipe, size=check_int("image_size", image_size, 1))
