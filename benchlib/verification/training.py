"""Checks training images: probes go through the loader and through torchvision, and must come out alike.

Nothing here knows a recipe's steps. Whatever a step does to the probes in torchvision is what is expected.
"""

import math
import time
from dataclasses import replace
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch

from benchlib.base import progress
from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.errors import WrongData
from benchlib.data.arrays import Arrays
from benchlib.data.decoding.decode import to_array
from benchlib.data.formats.conversions import converted
from benchlib.data.formats.format import Format
from benchlib.data.formats.table import FORMATS
from benchlib.data.samples import Samples
from benchlib.loading.plan import Plan
from benchlib.transforms.as_torchvision import view_in_torchvision
from benchlib.transforms.geometry import RandomCrop
from benchlib.transforms.recipe import Recipe
from benchlib.transforms.steps import Steps, shape_after, to_data
from benchlib.verification import probes
from benchlib.verification.delivery import views_of
from benchlib.verification.pictures import denormalised

_EPOCHS = 3
_REFERENCE_EPOCHS = 8
_CHANCE = 1e-8  # of a false alarm, in each of some 700 comparisons
_LEAST_SIZE = 8  # px; a smaller image shows too little of a probe
_OTHER_PROBE = 10  # levels beyond anything that torchvision gives

Readings = dict[str, np.ndarray]  # per image, in the order of delivery

# For each reading: how far apart resampling alone can put two loaders (None: about a stored pixel), and
# what it means if they are further apart.
_FINDINGS = {
    "black": (0.08, "have too much or too little black"),
    "tint": (12, "have wrong colours, such as their channels reversed (BGR)"),
    "level": (5, "have wrong levels, or do not belong to their labels"),
    "upside_down": (1, "are upside down"),
    "mirrored": (1, "are not mirrored as often as the recipe says"),
    "size": (None, "are crops of other areas than the recipe's"),
    "shape": (None, "are crops of other shapes than the recipe's"),
    "left": (None, "are crops from other places than the recipe's"),
    "top": (None, "are crops from other places than the recipe's"),
    "slant": (None, "are not rotated as the recipe says"),
    "roughness": (8, "are distorted otherwise than the recipe says"),
}


def _differs(seen: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Returns whether more of `seen` lie beyond some value than chance allows, by Fisher's exact test."""
    seen, expected = seen[~np.isnan(seen)], expected[~np.isnan(expected)]
    for sign in (1, -1) if len(seen) and len(expected) else ():
        cuts = np.quantile(sign * expected, np.linspace(0, 1, 21), method="nearest")
        beyond = (sign * seen[:, None] > cuts + tolerance).sum(0)
        usual = (sign * expected[:, None] > cuts).sum(0)
        if (
            scipy.stats.hypergeom.sf(beyond - 1, len(seen) + len(expected), beyond + usual, len(seen))
            < _CHANCE
        ).any():
            return True
    return False


def _pairs(labels: np.ndarray, batch_size: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Images whose draws must have nothing to do with each other, under what it means if they have."""
    places, count = np.arange(len(labels)), probes.COUNT
    by_probe = np.argsort(labels, kind="stable")
    again = labels[by_probe[1:]] == labels[by_probe[:-1]]
    return {
        "share their augmentation within a batch": (places[:-1:2], places[1::2]),
        "get the same augmentation in every epoch": (by_probe[:-1][again], by_probe[1:][again]),
        "get the same draws in every epoch": (places[:-count], places[count:]),
        "get the same draws in every batch": (places[:-batch_size], places[batch_size:]),
    }


def _gaps(readings: Readings, first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    return [np.abs(readings[name][first] - readings[name][second]) for name in ("size", "left", "mirrored")]


def _compare(seen: Readings, expected: Readings, pixel: float, batch_size: int) -> None:
    # Steps that change colours make any single image possible, so only the distribution can tell.
    keeps_levels = np.nanmax(np.abs(expected["level"])) < _OTHER_PROBE
    if black := np.count_nonzero(seen["black"] == 1) * (keeps_levels and expected["black"].max() < 0.9):
        raise WrongData(f"{black} of {len(seen['black'])} training images are black")
    for name, (tolerance, finding) in _FINDINGS.items():
        if _differs(seen[name], expected[name], pixel if tolerance is None else tolerance):
            raise WrongData(f"training images {finding}")
    if strays := keeps_levels * np.count_nonzero(
        np.abs(seen["level"]) > np.nanmax(np.abs(expected["level"])) + _OTHER_PROBE
    ):
        raise WrongData(f"{strays} of {len(seen['level'])} training images do not belong to their labels")
    unrelated = _gaps(expected, np.arange(len(expected["size"]) - 2), np.arange(2, len(expected["size"])))
    for finding, pairs in _pairs(seen["probe"], batch_size).items():
        if any(_differs(*both, pixel) for both in zip(_gaps(seen, *pairs), unrelated, strict=True)):
            raise WrongData(f"training images {finding}")


def _stored_as(source: Samples, format: Format) -> dict[str, object]:
    """Options for a copy that a backend reads in the same way as it reads `source`."""
    options: dict[str, object] = {"size": None, "encoding": "jpeg" if source.encoded(0) else "raw"}
    if (blocks := source.blocks()) and not blocks.encoded_bytes:
        options |= {"chunk": min(blocks.rows, 16), "layout": "nchw" if blocks.planar else "nhwc"}
        options |= {"compression": "lzf" if blocks.costly else None}
    return {name: value for name, value in options.items() if name in format.options.names()}


def _probes_for(plan: Plan, source: Samples) -> tuple[Samples, bool]:
    """Returns the probes in the format that the plan's backend reads, and whether they are the gray ones."""
    storage, recipe = plan.storage(source), plan.settings.recipe
    gray = 1 in (source.channels, getattr(storage, "channels", 3), recipe and recipe.channels)
    files = probes.probe_files(gray, source.channels)
    if storage is not None:
        return converted(files, plan.format, storage, "probes").samples, gray
    if source.format not in FORMATS or not FORMATS[source.format].write:
        pixels = np.array([to_array(files.image(probe)) for probe in range(len(files))])
        return Arrays(files.path, pixels, files.targets), gray
    if source.format == files.format:
        return files, gray
    format = FORMATS[source.format]
    return converted(
        files, format, format.options.for_source(files, _stored_as(source, format)), "probes"
    ).samples, gray


def _on_grid(pixels: Any) -> Any:
    """Returns the pixels of (..., H, W, C) that lie on the probes' grid."""
    return pixels[..., probes.grid(pixels.shape[-3])[:, None], probes.grid(pixels.shape[-2]), :]


def _expected(stored: Samples, recipe: Recipe, steps: Steps, gray: bool) -> Readings:
    """Returns what torchvision makes of the stored probes. That suits most backends, and so is kept."""
    pictures = [stored.image(index) for index in np.argsort(stored.labels).tolist()]
    stored.close()

    def build(dest: Path) -> None:
        transform, made = view_in_torchvision(recipe, steps), []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for picture in pictures * _REFERENCE_EPOCHS:
                progress.heartbeat()
                made.append(_on_grid(to_array(transform(picture))))
        readings: dict[str, Any] = probes.read_probes(
            np.array(made), np.arange(len(made)) % probes.COUNT, gray
        )
        with dest.open("wb") as file:
            np.savez(file, **readings)

    method = probes.VERSION, _REFERENCE_EPOCHS, gray, recipe.mean, recipe.std, to_data(steps)
    key = digest(*method, *(picture.tobytes() for picture in pictures))
    with np.load(derived(cache_dir("probes") / f"{key}.npz", build).path) as kept:
        return dict(kept)


def _delivered(plan: Plan, gray: bool, seconds: float) -> list[Readings]:
    """Returns what the loader makes of the probes, for each view. It gives at least an epoch and a half."""
    batches, labels, began = [], list[int](), math.inf
    with plan.open() as loader:
        loader.order.unshard()
        for images, batch_labels in chain.from_iterable(repeat(loader, _EPOCHS)):
            progress.heartbeat()
            grids = [
                _on_grid(view.cpu().permute(0, 2, 3, 1)).permute(0, 3, 1, 2) for view in views_of(images)
            ]
            batches.append(
                [denormalised(grid, plan.settings).clamp_(0, 255).permute(0, 2, 3, 1) for grid in grids]
            )
            labels, began = labels + batch_labels.tolist(), min(began, time.monotonic())
            if len(labels) >= 1.5 * probes.COUNT and time.monotonic() - began > seconds:
                break
    return [
        {
            **probes.read_probes(np.concatenate(view).round(), np.array(labels), gray),
            "probe": np.array(labels),
        }
        for view in zip(*batches, strict=True)
    ]


def _check_views_differ(views: list[Readings], expected: list[Readings], pixel: float) -> None:
    for (one, other), (usual, usual_other) in zip(pairwise(views), pairwise(expected), strict=True):
        unrelated = np.abs(usual["size"][1:] - usual_other["size"][:-1])
        if _differs(np.abs(one["size"] - other["size"]), unrelated, pixel):
            raise WrongData("the views of a training image share their crop")


def _fit(recipe: Recipe) -> bool:
    """Returns whether the probes are large enough for a recipe's random crops."""
    shape = probes.HEIGHT, probes.WIDTH
    for step in recipe.steps():
        after = step.shape_after(shape) or shape
        if isinstance(step, RandomCrop) and (after[0] > shape[0] or after[1] > shape[1]):
            return False
        shape = after
    return True


def check_training(plan: Plan, source: Samples, seconds: float) -> bool:
    """Raises WrongData. Returns whether probes could be used."""
    settings, recipe = plan.settings, plan.settings.recipe
    sides = [side for steps in settings.views for side in shape_after(steps) or (0,)]
    if not settings.augment or recipe is None or min(sides) < _LEAST_SIZE or not _fit(recipe):
        return False
    stored, gray = _probes_for(plan, source)
    options = {name: value for name, value in plan.backend_options.items() if name != "buffer_mb"}
    plan = replace(plan, stand_in=stored, storage_options={}, format_asked=False, backend_options=options)
    pixel = 0.015 + 0.75 / min(*stored.image(0).size, 4 * min(sides))
    try:
        views = _delivered(plan, gray, seconds)
        expected = [_expected(stored, recipe, steps, gray) for steps in settings.views]
        for seen, usual in zip(views, expected, strict=True):
            _compare(seen, usual, pixel, settings.batch_size)
        _check_views_differ(views, expected, pixel)
    except WrongData:
        # Evaluation of the real samples has passed. If that of the probes does not, it reads data of its own.
        evaluated = _delivered(plan.with_settings(augment=False), gray, 0)[0]
        if np.nanmedian(np.abs(evaluated["level"])) > _OTHER_PROBE:
            return False
        raise
    return True
