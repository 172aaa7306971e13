"""What is done to each image on its way into a batch. Declared here once; every backend carries it out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

from benchlib.base.errors import BenchlibError, check_bool, check_choice, check_int, check_names
from benchlib.transforms.geometry import (
    CROP_FRACTION,
    INTERPOLATIONS,
    Flip,
    PaddedCrop,
    RandomResizedCrop,
    ResizedCentreCrop,
    Rotate,
    short_side_for,
    without_chance,
)
from benchlib.transforms.named import FIELDS_BY_NAME, diffusion_fields
from benchlib.transforms.paired import PAIRED_RECIPES
from benchlib.transforms.reading.recipe_fields import fields_of_transform
from benchlib.transforms.steps import (
    DEFAULT_SIZE,
    LARGEST_SIDE,
    Shape,
    Step,
    Steps,
    View,
    check_size,
    from_data,
    shape_after,
    sides,
    to_data,
)

# For each field: how many numbers it may have, what must hold of them, and that in words.
_RULES: dict[str, Any] = {
    "scale": ((2,), lambda v: 0 < v[0] <= v[1] <= 1, "(low, high) with 0 < low <= high <= 1, or None"),
    "ratio": ((2,), lambda v: 0 < v[0] <= v[1], "(low, high) with 0 < low <= high"),
    "flip": ((), lambda v: 0 <= v[0] <= 1, "a probability from 0 to 1"),
    "rotate": ((), lambda v: 0 <= v[0] <= 180, "degrees from 0 to 180"),
    "crop_fraction": ((), lambda v: 0 < v[0] <= 1, "a number above 0 and at most 1"),
    "mean": (range(1, 1 << 16), lambda v: True, "a number for each channel, in a tuple"),
    "std": (range(1, 1 << 16), lambda v: min(v) > 0, "a number above 0 for each channel, in a tuple"),
    "mixup": ((), lambda v: v[0] >= 0, "its alpha, or 0 for none"),
    "cutmix": ((), lambda v: v[0] >= 0, "its alpha, or 0 for none"),
}
_FIELDS_OF_FORMAT_1 = 9  # results hold the later ones only where they are used, so that old runs compare


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A crop, a flip, a rotation and a normalisation. The defaults are the `imagenet` recipe.

    Evaluation resizes the short side to `size / crop_fraction` and takes the centre. Training takes a random
    crop of `scale` of the area with an aspect ratio within `ratio` and resizes it to `size`; with
    `scale=None` it starts from evaluation's crop. It then adds `pad` black pixels all round and crops to
    `size` again at random, mirrors with probability `flip`, and turns by up to `rotate` degrees either way.
    `mean` and `std` are per channel, on a scale of 0 to 1. With one value each, batches are gray.
    For arrays that are not 8-bit pictures, they are in the data's own units.
    `mixup` and `cutmix` mix training batches. For any other steps, use `Recipe.from_transform`.
    """

    size: int | Shape = DEFAULT_SIZE
    scale: tuple[float, float] | None = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: float = 0.5
    crop_fraction: float = CROP_FRACTION
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pad: int = 0
    rotate: float = 0.0
    interpolation: str = "bilinear"
    evaluation_size: int | Shape | None = None
    mixup: float = 0.0
    cutmix: float = 0.0
    # `named` and `from_transform` set these three, which are not public.
    crops: bool = field(default=True, repr=False)  # False leaves the image as it is, up to `then`
    then: Steps = field(default=(), repr=False)  # further steps
    views: tuple[View, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", check_size("size", self.size))
        if self.evaluation_size is not None:
            object.__setattr__(self, "evaluation_size", check_size("evaluation_size", self.evaluation_size))
        object.__setattr__(self, "pad", check_int("pad", self.pad, 0, LARGEST_SIDE))
        check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        check_bool("crops", self.crops)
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
        self._check_further_steps()

    def _check_further_steps(self) -> None:
        views = [
            View(**{name: from_data(part) for name, part in view.items()})
            if isinstance(view, Mapping)
            else view
            for view in self.views
        ]
        object.__setattr__(self, "views", tuple(views))
        object.__setattr__(self, "then", from_data(self.then))
        if not isinstance(self.then, tuple) or not all(isinstance(step, Step) for step in self.then):
            raise BenchlibError("For a recipe with steps of your own, use Recipe.from_transform.")
        if self.mixes and len(views) > 1:
            raise BenchlibError(
                "mixup and cutmix are for one view, and this recipe has several. Give them 0."
            )
        if not self.crops and (self.shape() or sides(Recipe.size)) != sides(self.size):
            raise BenchlibError(
                f"size={self.size} has no effect, since the transform decides. Change it there."
            )

    @classmethod
    def named(cls, name: str, **changes: Any) -> "Recipe":
        """Returns a built-in recipe, with changes: `Recipe.named("svhn", flip=0.5)`."""
        name = name.lower() if isinstance(name, str) else name
        check_choice("recipe", name, RECIPES)
        check_names("recipe field", changes, [field.name for field in fields(cls) if field.repr])
        return replace(RECIPES[name], **changes)

    @classmethod
    def from_transform(cls, transform: Any, **changes: Any) -> "Recipe":
        """Returns what a torchvision or timm transform does, with changes. A list gives a view for each."""
        check_names("recipe field", changes, [field.name for field in fields(cls) if field.repr])
        if not isinstance(transform, Sequence) or not transform or isinstance(transform, str):
            return replace(cls(**fields_of_transform(transform)), **changes)
        first, *_ = recipes = [cls(**fields_of_transform(view)) for view in transform]
        if any((recipe.mean, recipe.std) != (first.mean, first.std) or recipe.mixes for recipe in recipes):
            raise BenchlibError("Views share one normalisation, and are not mixed. Change their transforms.")
        views = tuple(View(then=recipe.steps()) for recipe in recipes)
        shared = cls(
            size=first.size, scale=None, flip=0, mean=first.mean, std=first.std, crops=False, views=views
        )
        return replace(shared, **changes)

    @property
    def short_side(self) -> int:
        """What evaluation resizes the short side to, before its centre crop."""
        return short_side_for(self.evaluation_size or self.size, self.crop_fraction)

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def _centre(self, size: int | Shape) -> Step:
        short_side = short_side_for(size, self.crop_fraction)
        return ResizedCentreCrop(size, short_side, without_chance(self.interpolation))

    def _training_steps(self, view: View) -> Steps:
        size = check_size("size", [max(1, round(view.share * side)) for side in sides(self.size)])
        scale = view.scale or self.scale
        crop = RandomResizedCrop(size, scale, self.ratio, self.interpolation) if scale else self._centre(size)
        steps = (
            crop if self.crops else None,
            PaddedCrop(size, self.pad) if self.pad else None,
            Flip(self.flip) if self.flip else None,
            Rotate(self.rotate) if self.rotate else None,
        )
        return (*filter(None, steps), *self.then, *view.then)

    def steps(self, training: bool = True) -> Steps:
        """Returns what is done to an image or to its first view, in order.

        It is private, like those below.
        """
        view = self.views[0] if self.views else View()
        if training:
            return self._training_steps(view)
        centre = (self._centre(self.evaluation_size or self.size),) * self.crops
        return (*centre, *(kept for step in (*self.then, *view.then) for kept in step.in_evaluation()))

    def steps_by_view(self, training: bool = True) -> tuple[Steps, ...]:
        return self.steps(training), *(self._training_steps(view) for view in self.views[1:] if training)

    def shape(self, training: bool = True) -> Shape | None:
        """Returns the height and width of an image, or None where they follow from its own."""
        return shape_after(self.steps(training))

    def to_json(self) -> dict[str, Any]:
        """Arguments that give this recipe again."""
        kept = {
            f.name: getattr(self, f.name)
            for number, f in enumerate(fields(self))
            if number < _FIELDS_OF_FORMAT_1 or getattr(self, f.name) != f.default
        }
        views = [{name: to_data(part) for name, part in vars(view).items()} for view in self.views]
        return kept | {name: data for name, data in (("then", to_data(self.then)), ("views", views)) if data}


RECIPES = {name: Recipe(**given) for name, given in FIELDS_BY_NAME.items()}


def resolve_recipe(recipe: Recipe | str | None, image_size: int | Shape | None) -> Recipe | None:
    """Returns the recipe that the arguments of `load` ask for. None stands for the stored pixels."""
    if not isinstance(recipe, Recipe):
        name = "imagenet" if recipe is None else recipe.lower() if isinstance(recipe, str) else recipe
        check_choice("recipe", name, (*RECIPES, *PAIRED_RECIPES, "none"))
        recipe = RECIPES.get(name)
    if image_size is None:
        return recipe
    if recipe is None:
        raise BenchlibError("image_size has no effect with recipe='none'. Leave out one of the two.")
    if recipe == RECIPES["diffusion"]:
        return Recipe(**diffusion_fields(check_int("image_size", image_size, 1, LARGEST_SIDE)))
    return replace(recipe, size=check_size("image_size", image_size), evaluation_size=None)
