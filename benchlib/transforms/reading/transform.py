"""A user's transform, as the steps that it begins with and the code that is left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from benchlib.base.errors import BenchlibError
from benchlib.transforms import geometry
from benchlib.transforms.as_torchvision import as_planes
from benchlib.transforms.reading.of_torchvision import Unknown, floats
from benchlib.transforms.reading.own_code import callable_on_pictures, fingerprint, name_of
from benchlib.transforms.reading.parts import SoFar, flattened, known_name, magnifies_rounding
from benchlib.transforms.recipe import Recipe, View, check_size
from benchlib.transforms.steps import Steps, shape_after, sides

Agrees = Callable[[Any, SoFar], bool]  # tries a part of a transform against its compiled step

_MIXING = ("MixUp", "CutMix")


def _leading_fields(steps: Steps) -> tuple[dict[str, Any], Steps]:
    """The fields of a recipe that stand for the first steps, and the steps after those."""
    given: dict[str, Any]
    match steps:
        case (geometry.RandomResizedCrop(size, scale, ratio, mode), *rest) if scale[1] <= 1:
            given = {"size": size, "scale": scale, "ratio": ratio, "interpolation": mode}
        case (geometry.Resize(int(short), mode), geometry.CenterCrop(size), *rest) if (
            max(sides(size)) <= short
        ):
            given = {"size": size, "crop_fraction": max(sides(size)) / short, "interpolation": mode}
        case _:
            return {}, steps
    if shape_after(rest, sides(size)) != sides(size):
        return {}, steps
    match rest:
        case [geometry.RandomCrop(_, (pad, *_)) as crop, *_] if crop == geometry.RandomCrop(size, (pad,) * 4):
            given["pad"], rest = pad, rest[1:]
    match rest:
        case [geometry.Flip(probability), *_]:
            given["flip"], rest = probability, rest[1:]
    match rest:
        case [geometry.RandomRotation((_, most)) as turn, *_] if (
            turn == geometry.RandomRotation((-most, most)) and most <= 180
        ):
            given["rotate"], rest = most, rest[1:]
    return given, tuple(rest)


def recipe_with(steps: Steps, **more: Any) -> Recipe:
    given, rest = _leading_fields(steps)
    if not given:
        given = {"crops": False, "size": check_size("size", shape_after(steps) or Recipe.size)}
    return Recipe(**{"scale": None, "flip": 0, **given, "then": rest, **more})


@dataclass(frozen=True)
class _OnPlanes:
    transform: Callable[[Any], Any]

    @property
    def __name__(self) -> str:
        return name_of(self.transform)

    def __call__(self, values: Any) -> Any:
        return self.transform(as_planes(values))


@dataclass(frozen=True)
class UsersTransform:
    whole: Callable[[Any], Any]
    known: SoFar  # what the parts before `rest` do
    rest: tuple[Any, ...]  # takes the picture that `known.steps` give
    stopped_at: str = ""  # the name of the first part that is no step
    key: str = field(default="", compare=False)  # equal for transforms that do the same
    channels: int = 3  # of the pictures that it gets
    disagrees: bool = False  # whether that part would be a step, had it given the same pixels when tried

    @cached_property
    def steps(self) -> Steps:
        return recipe_with(self.known.steps).steps()

    def as_own_code(self) -> "UsersTransform":
        return UsersTransform(
            self.whole, SoFar(self.channels), (self.whole,), name_of(self.whole), self.key, self.channels
        )

    def for_bands(self) -> "UsersTransform":
        """It gets float32 (H, W, C) if it starts by making a tensor of that, and otherwise a tensor."""
        first = next(flattened(self.whole), None)
        if known_name(first) in ("ToTensor", "ToImage") or name_of(first).startswith("albumentations"):
            return self.as_own_code()
        return replace(self, whole=_OnPlanes(self.whole)).as_own_code()

    def recipe(self, given: Recipe | None) -> Recipe:
        """For its steps. `given` has the mixing, and the normalisation for a transform that gives 8 bits."""
        known, mixing = self.known, {"mixup": given.mixup, "cutmix": given.cutmix} if given else {}
        if known.form != "floats" and given and given.channels == known.channels:
            return recipe_with(known.steps, mean=given.mean, std=given.std, **mixing)
        mean, std = ((values * 3)[: known.channels] for values in (known.mean or (0.0,), known.std))
        return recipe_with(known.steps, mean=mean, std=std, **mixing)


def take_apart(transform: Any, channels: int, agrees: Agrees | None = None) -> UsersTransform:
    """Returns the transform as steps and the user's own code. It gets pictures with these `channels`."""
    parts, states, disagrees = list(flattened(transform)), [SoFar(channels)], False
    for part in parts:
        try:
            after = states[-1].then(part)
        except Unknown:
            break
        if disagrees := bool(agrees and not agrees(part, states[-1])):
            break
        states.append(after)
    whole, key = callable_on_pictures(transform), fingerprint(parts)
    if len(states) > len(parts):
        return UsersTransform(whole, states[-1], (), key=key, channels=channels)
    # The user's code starts from a picture. So it also gets the parts that only change the image's form.
    count = sum(state.takes_pixel_steps for state in states) - 1
    if any(map(magnifies_rounding, parts[count:])):
        count = min(count, sum(not state.rounded for state in states) - 1)
    reforming = [
        part
        for part, before, after in zip(parts[:count], states, states[1:], strict=False)
        if (before.form, before.channels) != (after.form, after.channels)
    ]
    rest = tuple(map(callable_on_pictures, [*reforming, *parts[count:]]))
    return UsersTransform(
        whole,
        SoFar(channels, states[count].steps),
        rest,
        name_of(parts[len(states) - 1]),
        key,
        channels,
        disagrees,
    )


def _mixing_of(part: Any) -> dict[str, float]:
    evenly = known_name(part) == "RandomChoice" and len(set(part.p or [1])) == 1
    options = part.transforms if evenly else [part]
    found = {known_name(option).lower(): option.alpha for option in options if known_name(option) in _MIXING}
    return found if len(found) == len(options) else {}


def _whole_recipe(transform: Any) -> Recipe:
    from torchvision.transforms import Compose

    if not callable(transform):
        raise BenchlibError(f"{transform!r} is no transform. Give one of torchvision's or timm's.")
    parts = list(flattened(transform))
    mixing: dict[str, Any] = _mixing_of(parts[-1]) if parts else {}
    gray = any(
        known_name(part) == "Normalize" and len(floats(part.mean)) == len(floats(part.std)) == 1
        for part in parts
    )
    users = take_apart(Compose(parts[: len(parts) - bool(mixing)]), 1 if gray else 3)
    if users.rest:
        raise BenchlibError(
            f"A recipe cannot take the step {users.stopped_at}, as it is set up or where it stands. "
            "Give the transform to load as transform=, and it runs as your own code from there."
        )
    return users.recipe(Recipe(**mixing))


def recipe_of(transform: Any) -> Recipe:
    if not isinstance(transform, Sequence) or not transform or isinstance(transform, str):
        return _whole_recipe(transform)
    first, *_ = recipes = [_whole_recipe(view) for view in transform]
    if any((recipe.mean, recipe.std) != (first.mean, first.std) or recipe.mixes for recipe in recipes):
        raise BenchlibError("Views share one normalisation, and are not mixed. Change their transforms.")
    views = tuple(View(then=recipe.steps()) for recipe in recipes)
    return Recipe(
        size=first.size, scale=None, flip=0, mean=first.mean, std=first.std, crops=False, views=views
    )
