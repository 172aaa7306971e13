"""Steps, or a whole transform, as the fields of a `Recipe`."""

from typing import Any

from benchlib.base.errors import BenchlibError
from benchlib.transforms import geometry
from benchlib.transforms.reading.of_torchvision import Unknown, floats
from benchlib.transforms.reading.own_code import name_of
from benchlib.transforms.reading.parts import SoFar, flattened, known_name
from benchlib.transforms.steps import DEFAULT_SIZE, Steps, check_size, shape_after, sides

_MIXING = ("MixUp", "CutMix")


def _leading_fields(steps: Steps) -> tuple[dict[str, Any], Steps]:
    """Returns the fields of a recipe that stand for the first steps, and the steps after those."""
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


def fields_of_steps(steps: Steps) -> dict[str, Any]:
    given, rest = _leading_fields(steps)
    if not given:
        given = {"crops": False, "size": check_size("size", shape_after(steps) or DEFAULT_SIZE)}
    return {"scale": None, "flip": 0, **given, "then": rest}


def _mixing_of(part: Any) -> dict[str, float]:
    evenly = known_name(part) == "RandomChoice" and len(set(part.p or [1])) == 1
    options = part.transforms if evenly else [part]
    found = {known_name(option).lower(): option.alpha for option in options if known_name(option) in _MIXING}
    return found if len(found) == len(options) else {}


def fields_of_transform(transform: Any) -> dict[str, Any]:
    """Returns the fields for a transform of which steps can do every part, and refuses any other."""
    if not callable(transform):
        raise BenchlibError(f"{transform!r} is no transform. Give one of torchvision's or timm's.")
    parts = list(flattened(transform))
    mixing = _mixing_of(parts[-1]) if parts else {}
    gray = any(
        known_name(part) == "Normalize" and len(floats(part.mean)) == len(floats(part.std)) == 1
        for part in parts
    )
    known = SoFar(1 if gray else 3)
    for part in parts[:-1] if mixing else parts:
        try:
            known = known.then(part)
        except Unknown:
            raise BenchlibError(
                f"A recipe cannot take the step {name_of(part)}, as it is set up or where it stands. "
                "Give the transform to load as transform=, and it runs as your own code from there."
            ) from None
    fields = fields_of_steps(known.steps) | mixing
    if known.form != "floats" and known.channels == 3:
        return fields  # which leaves the recipe's own normalisation
    mean, std = known.mean_std
    return fields | {"mean": mean, "std": std}
