"""Any further steps as DALI's operators. `_runs` in this package says which those can be."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count as counting
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, types

from benchlib.backends.dali import draws
from benchlib.backends.dali.first_steps import FILTERS
from benchlib.transforms import geometry
from benchlib.transforms.chance import RandomChoice
from benchlib.transforms.changes import MOVES, Change
from benchlib.transforms.colour import GaussianBlur
from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.steps import Shape, Step, Steps, sides

_LUMINANCE = (0.299, 0.587, 0.114)
_CONDITIONAL = vars(fn)["_conditional"]  # what DALI turns an `if` into. It is not in its type stubs


class _Branch(NamedTuple):
    """Some images of a batch, and their rows of random numbers."""

    images: Any
    rows: Any


def _bytes(values: Any) -> Any:
    return fn.cast(values, dtype=types.UINT8)


def _where(mask: Any, chosen: Any, other: Any) -> Any:
    return mask * chosen + (mask ^ True) * other


class Operators:
    """For one pipeline. A batch's numbers follow from `seed` and its place in the epoch."""

    def __init__(self, batch_size: int, channels: int, seed: Sequence[int]) -> None:
        self._batch_size, self._channels, self._seed = batch_size, channels, seed
        self._draws: list[draws.Draw] = []
        self._columns, self._rows = 0, None

    def _tables(self) -> Iterator[np.ndarray]:
        for number in counting():
            rng, size = np.random.default_rng([*self._seed, number]), self._batch_size
            yield np.hstack([draw(rng, size).reshape(size, -1) for draw in self._draws], dtype=np.float32)

    def _drawn(self, branch: _Branch, draw: draws.Draw, *shape: int) -> Any:
        start, self._columns = self._columns, self._columns + int(np.prod(shape))
        self._draws.append(draw)
        return fn.reshape(branch.rows[start : self._columns], shape=shape) if shape else branch.rows[start]

    def run(self, images: Any, steps: Steps, shape: Shape | None) -> Any:
        if steps and self._rows is None:
            self._draws.append(lambda rng, count: np.zeros(count))  # so that no table is empty
            self._columns, self._rows = 1, fn.external_source(source=self._tables(), batch=True)
        return self._in_turn(_Branch(images, self._rows), steps, shape)

    def _in_turn(self, branch: _Branch, steps: Steps, shape: Any) -> Any:
        for step in steps:
            branch, shape = branch._replace(images=self._step(branch, step, shape)), step.shape_after(shape)
        return branch.images

    def _choice(
        self, branch: _Branch, options: Sequence[Steps], weights: Sequence[float], shape: Shape
    ) -> Any:
        if len(options) == 1 or not sum(weights[1:]):
            return self._in_turn(branch, options[0], shape)
        share = weights[0] / sum(weights)
        chosen = self._drawn(branch, lambda rng, count: rng.random(count) < share) > 0
        images, rows = (_CONDITIONAL.split(part, predicate=chosen) for part in branch)
        first = self._in_turn(_Branch(images[0], rows[0]), options[0], shape)
        others = self._choice(_Branch(images[1], rows[1]), options[1:], weights[1:], shape)
        return _CONDITIONAL.merge(first, others, predicate=chosen)

    def _step(self, branch: _Branch, step: Step, shape: Shape) -> Any:
        images, drawn = branch.images, partial(self._drawn, branch)
        match step:
            case RandomChoice(options, weights):
                return self._choice(branch, options, weights or [1] * len(options), shape)
            case geometry.Flip(probability) | geometry.RandomVerticalFlip(probability):
                turns = fn.cast(drawn(lambda rng, count: rng.random(count) < probability), dtype=types.INT32)
                ways = (
                    {"horizontal": turns}
                    if isinstance(step, geometry.Flip)
                    else {"horizontal": 0, "vertical": turns}
                )
                return fn.flip(images, **ways)
            case Change(what) if what not in MOVES:
                return self._changed(branch, step)
            case Change() | geometry.RandomAffine():
                matrix, how = drawn(partial(draws.matrices, step, shape), 2, 3), FILTERS[step.interpolation]
                return fn.warp_affine(images, matrix=matrix, interp_type=how, fill_value=step.fill[0])
            case geometry.RandomCrop(size, (left, top, right, bottom), fill):
                ends: Any = np.add(shape, (bottom + 1, right + 1)) - sides(size)
                start = drawn(lambda rng, count: rng.integers((-top, -left), ends, (count, 2)), 2)
                box = {"start": fn.cast(start, dtype=types.INT32), "shape": sides(size), "axes": [0, 1]}
                return fn.slice(images, **box, out_of_bounds_policy="pad", fill_values=fill[0])
            case GaussianBlur(sizes, (low, high)):
                sigma = drawn(lambda rng, count: rng.uniform(low, high, count))
                return fn.gaussian_blur(images, sigma=sigma, window_size=list(sizes[::-1]))
            case RandomErasing(value=value):
                box = drawn(partial(draws.boxes, step, shape), 4)
                return fn.erase(
                    images, anchor=box[:2], shape=box[2:], axis_names="HW", fill_value=list(value)
                )
        return self._in_turn(branch, step.simpler() or (), shape)

    def _changed(self, branch: _Branch, step: Change) -> Any:
        images = branch.images
        amount = self._drawn(branch, partial(draws.amounts, step))
        match step.what:
            case "brightness":
                return fn.brightness(images, brightness=amount)
            case "contrast":
                means = fn.reductions.mean(images, axis_names="HW").cpu()
                centre = sum(means[c % self._channels] * weight for c, weight in enumerate(_LUMINANCE))
                return fn.contrast(images, contrast=amount, contrast_center=centre)
            case "saturation" | "gray":
                return fn.saturation(images, saturation=amount) if self._channels == 3 else images
            case "sharpness":
                return fn.filter(images, self._drawn(branch, partial(draws.sharpening, step), 3, 3))
            case "posterize":
                return images & _bytes(256 - 2 ** (8 - amount))
            case "solarize" | "invert":
                return _where(images < amount, images, types.ScalarConstant(255).uint8() - images)
            case "solarize_add":
                return _where(images < types.ScalarConstant(128).uint8(), images + _bytes(amount), images)
            case "equalize":
                return fn.equalize(images)
            case "autocontrast":
                low, high = (
                    f(images, axis_names="HW", keep_dims=True) for f in (fn.reductions.min, fn.reductions.max)
                )
                flat = high == low
                return _bytes((images - low * (flat ^ True)) * (255.0 / (high - low + 255.0 * flat)))
        raise NotImplementedError(step)
