"""A user's transform, as the steps that it begins with and the code that is left."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from benchlib.transforms.as_torchvision import as_planes
from benchlib.transforms.reading.of_torchvision import Unknown
from benchlib.transforms.reading.own_code import callable_on_pictures, fingerprint, name_of
from benchlib.transforms.reading.parts import SoFar, flattened, known_name, magnifies_rounding
from benchlib.transforms.reading.recipe_fields import fields_of_steps
from benchlib.transforms.recipe import Recipe
from benchlib.transforms.steps import Steps

Agrees = Callable[[Any, SoFar], bool]  # tries a part of a transform against its compiled step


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
        return Recipe(**fields_of_steps(self.known.steps)).steps()

    def as_own_code(self) -> "UsersTransform":
        return UsersTransform(
            self.whole, SoFar(self.channels), (self.whole,), name_of(self.whole), self.key, self.channels
        )

    def for_bands(self) -> "UsersTransform":
        """Returns this transform for scientific arrays, which it then gets as float32.

        One that starts by making a tensor, or is albumentations', gets (H, W, C). Any other gets a tensor.
        """
        first = next(flattened(self.whole), None)
        if known_name(first) in ("ToTensor", "ToImage") or name_of(first).startswith("albumentations"):
            return self.as_own_code()
        return replace(self, whole=_OnPlanes(self.whole)).as_own_code()

    def recipe(self, given: Recipe | None) -> Recipe:
        """Returns its steps as a recipe. `given` has the mixing, and the normalisation for 8 bits."""
        known, fields = self.known, fields_of_steps(self.known.steps)
        mean, std = known.mean_std
        if given:
            fields |= {"mixup": given.mixup, "cutmix": given.cutmix}
            if known.form != "floats" and given.channels == known.channels:
                mean, std = given.mean, given.std
        return Recipe(**fields, mean=mean, std=std)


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
