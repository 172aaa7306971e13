"""The random arguments of DALI's operators, in torchvision's distributions: a row of numbers per image."""

from collections.abc import Callable

import numpy as np

from benchlib.transforms.changes import MOVES, Change
from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.geometry import RandomAffine
from benchlib.transforms.steps import Shape

Rng = np.random.Generator
Draw = Callable[[Rng, int], np.ndarray]  # of so many rows
_ATTEMPTS = 10


def amounts(step: Change, rng: Rng, count: int) -> np.ndarray:
    return (
        rng.uniform(step.amounts[0], step.amounts[1], count)
        if step.between
        else rng.choice(step.amounts, count)
    )


def sharpening(step: Change, rng: Rng, count: int) -> np.ndarray:
    """Draws a 3 x 3 filter for each image."""
    factors, middle = amounts(step, rng, count)[:, None], np.eye(9)[4]
    return factors * middle + (1 - factors) * (1 + 4 * middle) / 13


def _affine_arguments(step: RandomAffine, shape: Shape, rng: Rng) -> dict[str, object]:
    shift = np.rint(rng.uniform(-1, 1, 2) * step.translate * shape[::-1]).tolist()
    shear = [rng.uniform(*step.shear[:2]), rng.uniform(*step.shear[2:])]
    return {
        "angle": rng.uniform(*step.degrees),
        "translate": shift,
        "scale": rng.uniform(*step.scale),
        "shear": shear,
    }


def matrices(step: Change | RandomAffine, shape: Shape, rng: Rng, count: int) -> np.ndarray:
    """Draws a matrix for each image, which leads from a place in the result to one in the source."""
    if isinstance(step, Change):
        moves = [MOVES[step.what](amount, shape[1], shape[0]) for amount in amounts(step, rng, count)]
    else:
        moves = [_affine_arguments(step, shape, rng) for _ in range(count)]
    still = {
        "angle": 0,
        "translate": (0, 0),
        "scale": 1,
        "shear": (0, 0),
        "center": (shape[1] / 2, shape[0] / 2),
    }
    angle, shift, scale, shear, centre = (
        np.array([m.get(k, v) for m in moves], float) for k, v in still.items()
    )
    turn, (slant_x, slant_y) = np.radians(angle), np.radians(shear.T)
    a, c = np.cos(turn - slant_y) / np.cos(slant_y), np.sin(turn - slant_y) / np.cos(slant_y)
    b, d = -a * np.tan(slant_x) - np.sin(turn), np.cos(turn) - c * np.tan(slant_x)
    inverse = np.moveaxis(np.array([[d, -b], [-c, a]]) / scale, 2, 0)
    offset = centre[..., None] - inverse @ (centre + shift)[..., None]
    return np.concatenate([inverse, offset], axis=2)


def boxes(step: RandomErasing, shape: Shape, rng: Rng, count: int) -> np.ndarray:
    """Draws the top, left, rows and columns to erase in each image.

    A box is empty where nothing is erased.
    """
    area = shape[0] * shape[1] * rng.uniform(*step.scale, (count, _ATTEMPTS))
    ratio = np.exp(rng.uniform(np.log(step.ratio[0]), np.log(step.ratio[1]), (count, _ATTEMPTS)))
    tried = np.rint(np.sqrt(np.stack([area * ratio, area / ratio], axis=2)))
    fit = (tried < shape).all(axis=2) & (rng.random((count, 1)) < step.probability)
    sides = tried[np.arange(count), fit.argmax(axis=1)] * fit.any(axis=1, keepdims=True)
    return np.hstack([np.floor(rng.random((count, 2)) * (shape - sides + 1)), sides])
