"""Verifies a loader of a user's own Dataset against the Dataset itself, which `pytorch` runs untouched.

Compiled steps draw other random numbers than the user's. So both are loaded with two seeds. A part of a
batch that the seed does not change must agree. One that it does change must be as far from the Dataset's as
the Dataset's two are from each other.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchlib.loading.plan import Plan
from benchlib.loading.registry import BACKENDS
from benchlib.loading.selection import Selection
from benchlib.order.spread import spread
from benchlib.results.records import Verification

_MOST_ERROR = 1.5  # levels of 255, on average over an image
_STANDARD_ERRORS = 5
_MOST_BATCH_SIZE = 16  # since four epochs are held at once

Place = tuple[Any, ...]  # the keys and positions that lead to a part of a batch


def _parts(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yields each array and plain value in a batch, and the type of all that holds them."""
    if isinstance(value, torch.Tensor):
        yield (*place, "type"), (type(value), value.dtype)
        yield (*place, "shape"), tuple(value.shape)
        yield place, (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True).copy()
        return
    yield (*place, "type"), type(value)
    if isinstance(value, Image.Image | np.ndarray):
        values = np.array(value)
        yield from (((*place, "shape"), (values.shape, values.dtype)), (place, values))
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(part, (*place, key))
    elif is_dataclass(value) or hasattr(value, "__dict__"):
        names = [one.name for one in fields(value)] if is_dataclass(value) else vars(value)
        for name in [name for name in names if not name.startswith("_")]:
            yield from _parts(getattr(value, name), (*place, name))
    else:
        yield place, repr(value)


def _epoch(plan: Plan, seed: int, samples: int) -> list[dict[Place, Any]]:
    has_sampler = plan.settings.selection.own_sampler is not None
    changes: dict[str, Any] = {"seed": seed, "order_seed": 0, "drop_last": False, "device": None}
    changes |= {"batch_size": (batch_size := min(plan.settings.batch_size, _MOST_BATCH_SIZE))}
    changes |= {} if has_sampler else {"shuffle": False, "selection": Selection()}
    with plan.with_settings(**changes).open() as loader:
        loader.order.unshard()
        if not (loader.is_stream or has_sampler):
            loader.order.restrict(spread(len(loader.samples), samples))
        return [dict(_parts(batch)) for batch in islice(loader, -(-samples // batch_size))]


def _are_equal(one: Any, other: Any) -> bool:
    if not isinstance(one, np.ndarray) or not isinstance(other, np.ndarray):
        return type(one) is type(other) and one == other
    return one.dtype == other.dtype and np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


def _are_images(values: list[Any]) -> bool:
    first = values[0]
    if not isinstance(first, np.ndarray) or first.ndim < 3 or not first.size:
        return False
    is_alike = all(
        isinstance(one, np.ndarray) and (one.shape, one.dtype) == (first.shape, first.dtype) for one in values
    )
    return (
        is_alike and (first.dtype == np.uint8 or first.dtype.kind == "f") and bool(np.isfinite(first).all())
    )


def _differences(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns for each image how far its pixels are off, and how far the mean of its most changed channel."""
    change = one.astype(np.float32) - other
    change = change if change.ndim > 3 else change[None]
    if change.shape[-1] <= 4 < change.shape[1]:
        change = np.moveaxis(change, -1, 1)
    change = change.reshape(*change.shape[:2], -1)
    return np.column_stack([np.abs(change).mean((1, 2)), np.abs(change.mean(2)).max(1)])


@dataclass
class _Part:
    """What the batches have at one place, apart from positions in lists."""

    has_chance: bool = False  # whether the seed changes it
    differs: bool = False  # from the Dataset's, under both seeds
    lowest: float = np.inf
    highest: float = -np.inf
    # For each image: ours from theirs under each seed, ours from ours, and theirs from theirs.
    differences: list[np.ndarray] = field(default_factory=list)

    def add(self, ours: Any, theirs: Any, ours_again: Any, theirs_again: Any) -> None:
        self.has_chance |= not _are_equal(theirs, theirs_again)
        if not _are_images([theirs, theirs_again, ours, ours_again]):
            self.differs |= not _are_equal(ours, theirs) and not _are_equal(ours_again, theirs_again)
            return
        low, high = (0, 255) if theirs.dtype == np.uint8 else (theirs.min(), theirs.max())
        self.lowest, self.highest = min(self.lowest, float(low)), max(self.highest, float(high))
        pairs = (ours, theirs), (ours_again, theirs_again), (ours, ours_again), (theirs, theirs_again)
        self.differences.append(np.stack([_differences(*pair) for pair in pairs], axis=1))

    @property
    def in_levels(self) -> np.ndarray:
        """The differences as (image, pair, pixels or channel), on a scale of 255."""
        return np.concatenate(self.differences) * 255 / ((self.highest - self.lowest) or 1)

    @property
    def errors(self) -> np.ndarray:
        """Each image's distance from the Dataset's own, in levels of 255. Empty if the images are random."""
        return self.in_levels[:, :2, 0].min(1) if self.differences and not self.has_chance else np.empty(0)

    def problem(self) -> str:
        if self.differs and not self.has_chance:
            return "is not what the Dataset gives"
        if self.errors.max(initial=0) > _MOST_ERROR:
            return f"has an image that is {self.errors.max():.1f} of 255 off the Dataset's"
        if self.differences and self.has_chance and self.in_levels[:, :2].max() > _MOST_ERROR:
            excess = self.in_levels[:, 1:3] - self.in_levels[:, 3:]
            allowed = _MOST_ERROR + _STANDARD_ERRORS * excess.std(0) / np.sqrt(len(excess))
            if (np.abs(excess.mean(0)) > allowed).any():
                return "is not augmented as the Dataset does it"
        return ""


def check_dataset(plan: Plan, samples: int) -> Verification:
    """Returns how the plan's batches differ from those of its Dataset, run untouched."""
    untouched = BACKENDS["pytorch"]
    options = {name: value for name, value in plan.backend_options.items() if name in untouched.option_names}
    plans, seed = (plan, replace(plan, backend=untouched, backend_options=options)), plan.settings.seed
    epochs = [_epoch(one, seed + more, samples) for more in (0, 1) for one in plans]
    parts, problems = defaultdict[Place, _Part](_Part), []
    if len(epochs[0]) != len(epochs[1]):
        problems.append(f"it gives {len(epochs[0])} batches where the Dataset gives {len(epochs[1])}")
    for batches in zip(*epochs, strict=False):
        for place in dict.fromkeys(place for batch in batches for place in batch):
            kind = tuple("n" if isinstance(key, int) and depth else key for depth, key in enumerate(place))
            parts[kind].add(*(batch.get(place) for batch in batches))
    for place, part in parts.items():
        if problem := part.problem():
            problems.append(f"batch{''.join(f'[{key}]' for key in place)} {problem}")
    errors = np.concatenate([np.empty(0), *(part.errors for part in parts.values())])
    loaded = len(epochs[0]) * min(plan.settings.batch_size, _MOST_BATCH_SIZE)
    return Verification(
        problems=tuple(problems),
        samples_compared=min(samples, loaded, len(plan.source()) or loaded),
        pixel_error=float(errors.mean()) if len(errors) else None,
        pixel_error_worst=float(errors.max()) if len(errors) else None,
        training_checked=any(part.has_chance and part.differences for part in parts.values()),
    )
