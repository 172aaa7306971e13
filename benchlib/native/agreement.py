"""Checks that a compiled step does what the user's own does, with the libraries that are installed.

The user's step runs a few times on a small picture. The kernel must be able to draw each of those outcomes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchlib.base.randomness import seeded
from benchlib.data.arrays import Arrays
from benchlib.data.decoding.decode import from_array, to_array
from benchlib.native.jobs import Jobs
from benchlib.native.store import Store
from benchlib.native.worker import Part, Worker
from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.reading.parts import SoFar, flattened, known_name
from benchlib.transforms.reading.pinning import pinned
from benchlib.transforms.steps import shape_after

_SHAPE = (20, 24)
_CALLS, _CALLS_OF_A_POLICY = 3, 30
_DRAWS = (16, 256, 4096)  # more only where the earlier ones gave no match
_MOST_ERROR = 2.5  # levels of 255, on average
_NOISE = -999.0  # stands for an erased value that is drawn at random


@cache
def _probe(channels: int) -> np.ndarray:
    coarse = np.random.default_rng(0).integers(30, 226, (5, 6, channels), np.uint8)
    return to_array(from_array(coarse).resize(_SHAPE[::-1], Image.Resampling.BILINEAR))


def _terms(state: SoFar) -> tuple[np.ndarray, np.ndarray]:
    mean, std = state.mean_std
    return np.reshape(mean, (-1, 1, 1)), np.reshape(std, (-1, 1, 1))


def _probe_in_form(state: SoFar) -> Any:
    pixels = _probe(state.channels)
    if state.form == "picture":
        return from_array(pixels)
    planes, (mean, std) = pixels.transpose(2, 0, 1).copy(), _terms(state)
    return torch.from_numpy(planes if state.form == "bytes" else ((planes / 255 - mean) / std).astype("f4"))


def _levels(image: Any, state: SoFar) -> np.ndarray:
    """Returns (C, H, W) on a scale of 255. Raises TypeError for an image of another form than expected."""
    if state.form == "picture" and isinstance(image, Image.Image) and image.mode in ("L", "RGB"):
        return to_array(image).transpose(2, 0, 1)
    if getattr(image, "dtype", None) != {"bytes": torch.uint8, "floats": torch.float32}.get(state.form, ""):
        raise TypeError
    if len(image) != state.channels:
        raise TypeError
    mean, std = _terms(state)
    return image.numpy() if state.form == "bytes" else 255 * (image.numpy() * std + mean)


def _draws(before: SoFar, after: SoFar) -> Iterator[np.ndarray]:
    """Yields ever more of the kernel's outcomes for the probe, as (N, C, H, W) on a scale of 255."""
    steps = tuple(
        replace(step, noise="none", value=(_NOISE,))
        if isinstance(step, RandomErasing) and step.noise != "none"
        else step
        for step in after.steps
    )
    store, (mean, std) = Store(Arrays(Path(), _probe(before.channels)[None])), _terms(after)
    jobs = Jobs(store, [steps], (tuple(mean.ravel()), tuple(std.ravel())), "float32", planar=True)
    job, worker, shape = jobs.for_epoch(0, 0), Worker(store), shape_after(steps, _SHAPE) or _SHAPE
    job["height"], job["width"] = shape
    for count in _DRAWS:
        out = np.empty((count, after.channels, *shape), np.float32)
        rows = out.reshape(count, -1).view(np.uint8)
        worker.draw(job, Part(np.zeros(count, np.int64), count + np.arange(count), None, [rows]))
        yield np.where(out == _NOISE, np.nan, (255 * (out * std + mean)).astype(np.float32))


def _is_among(levels: np.ndarray, outcomes: np.ndarray) -> bool:
    if levels.shape != outcomes.shape[1:]:
        return False
    errors = np.nan_to_num(np.abs(outcomes - levels.astype(np.float32)), copy=False)
    return bool(errors.mean(axis=(1, 2, 3)).min() <= _MOST_ERROR)


def _agrees(part: Any, before: SoFar) -> bool:
    if known_name(part) in ("RandomApply", "RandomChoice"):
        return all(_agrees(step, before) for option in part.transforms for step in flattened(option))
    part = pinned(part)
    after = before.then(part)
    calls = _CALLS_OF_A_POLICY if "Augment" in type(part).__name__ else _CALLS
    unmatched = [_levels(part(_probe_in_form(before)), after) for _ in range(calls)]
    for outcomes in _draws(before, after):
        if not (unmatched := [levels for levels in unmatched if not _is_among(levels, outcomes)]):
            return True
    return False


def agrees(part: Any, before: SoFar) -> bool:
    """Returns True if the kernels do what this part of a transform does to an image that is as `before`."""
    try:
        with seeded(0):
            return _agrees(part, replace(before, steps=(), rounded=0, recoloured=0))
    except Exception:  # it then runs as the user's code, which raises where a DataLoader would
        return False
