"""What is done to each image on its way into a batch. Declared here once; every backend carries it out."""

import math
from dataclasses import dataclass, replace
from numbers import Real

from benchlib.errors import BenchlibError, check_choice, check_int


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A crop, a flip and a normalisation. The defaults are the `imagenet` recipe.

    Training takes a random crop of `scale` of the area with an aspect ratio within `ratio`, resizes it to
    `size`, and mirrors it with probability `flip`. Evaluation resizes the short side to
    `size / crop_fraction` and takes the centre. `mean` and `std` are per channel, on a scale of 0 to 1.
    """

    size: int = 224
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: float = 0.5
    crop_fraction: float = 0.875
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", check_int("size", self.size, 1))
        rules = {
            "scale": (2, lambda v: 0 < v[0] <= v[1] <= 1, "(low, high) with 0 < low <= high <= 1"),
            "ratio": (2, lambda v: 0 < v[0] <= v[1], "(low, high) with 0 < low <= high"),
            "flip": (1, lambda v: 0 <= v[0] <= 1, "a probability from 0 to 1"),
            "crop_fraction": (1, lambda v: 0 < v[0] <= 1, "a number above 0 and at most 1"),
            "mean": (3, lambda v: True, "three numbers"),
            "std": (3, lambda v: min(v) > 0, "three numbers above 0"),
        }
        for name, (length, holds, wanted) in rules.items():
            given = getattr(self, name)
            values = tuple(given) if length > 1 and hasattr(given, "__len__") else (given,)
            numeric = all(isinstance(value, Real) and math.isfinite(value) for value in values)
            if len(values) != length or not numeric or not holds(values):
                raise BenchlibError(f"Recipe {name}={given!r} is not valid. Give {wanted}.")
            object.__setattr__(self, name, tuple(map(float, values)) if length > 1 else float(given))

    @property
    def short_side(self) -> int:
        """What evaluation resizes the short side to, before its centre crop."""
        return int(self.size / self.crop_fraction + 1e-9)


RECIPES: dict[str, Recipe | None] = {"imagenet": Recipe(), "none": None}


def resolve_recipe(recipe: Recipe | str | None, image_size: int | None) -> Recipe | None:
    """The recipe that the arguments of `load` ask for. None stands for the stored pixels, unchanged."""
    if not isinstance(recipe, Recipe):
        name = "imagenet" if recipe is None else recipe
        check_choice("recipe", name, RECIPES)
        recipe = RECIPES[name]
    if image_size is None:
        return recipe
    if recipe is None:
        raise BenchlibError("image_size has no effect with recipe='none'. Leave out one of the two.")
    return replace(recipe, size=check_int("image_size", image_size, 1))
