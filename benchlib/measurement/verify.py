"""`benchlib.verify`: does a loader deliver the right batches? Judged only by what it yields."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchlib import progress
from benchlib.data.decode import from_array, to_array
from benchlib.errors import WrongData, check_int, check_positive
from benchlib.formats.source import Source
from benchlib.loaders.base import Loader
from benchlib.loaders.plan import Plan, make_plan
from benchlib.loaders.reference import geometry
from benchlib.measurement.pictures import colour_mismatch, denormalised, identify, render, thumbnail
from benchlib.order.quality import shuffle_quality

SAMPLES = 250  # no multiple of a usual batch size, so the last batch is short
_ENOUGH = 32  # samples, for a statistical check
_POOR_SHUFFLE = 0.5
_SHOWN = 8


@dataclass(frozen=True)
class Verdict:
    """True if nothing is wrong. Pixel errors are distances from torchvision's evaluation, out of 255."""

    problems: tuple[str, ...] = ()
    samples_compared: int = 0
    whole_epoch_counted: bool = False
    pixel_error: float | None = None  # mean over images
    pixel_error_worst: float | None = None  # the worst image's mean
    shuffle_quality: float | None = None  # about 1 for a true shuffle, 0 for none
    first_images: np.ndarray | None = field(default=None, repr=False, compare=False)  # (N, H, W, C) uint8

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


class Census:
    """Checks that each whole epoch has as many samples of each label as the source."""

    def __init__(self, labels: np.ndarray) -> None:
        self._expected, self._seen = np.sort(labels), list[np.ndarray]()

    def add(self, labels: torch.Tensor) -> None:
        self._seen.append(labels.cpu().numpy().copy())

    def end_epoch(self) -> None:
        seen, self._seen = np.sort(np.concatenate([self._expected[:0], *self._seen])), []
        if len(seen) != len(self._expected):
            raise WrongData(f"an epoch has {len(seen):,} samples, not {len(self._expected):,}")
        if (seen != self._expected).any():
            raise WrongData("an epoch's labels are not those of the source")


@dataclass(frozen=True)
class _Epoch:
    pixels: list[np.ndarray]  # uint8
    thumbs: np.ndarray
    labels: np.ndarray


def _check_form(batch: Any, loader: Loader, remaining: int) -> None:
    settings = loader.settings
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and all(map(torch.is_tensor, batch))):
        raise WrongData("a batch is not a pair of tensors")
    images, labels = batch
    count = min(settings.batch_size, remaining)
    sides = (settings.recipe.size,) * 2 if settings.recipe else tuple(images.shape[-2:])
    wanted = ((count, loader.channels, *sides), settings.torch_dtype, (count,), torch.int64)
    got = (tuple(images.shape), images.dtype, tuple(labels.shape), labels.dtype)
    if got != wanted:
        form = "images {} {} and labels {} {}"
        raise WrongData(f"a batch has {form.format(*got)}, not {form.format(*wanted)}")


def _collect(loader: Loader, true_labels: np.ndarray, epoch: int, batches: int | None = None) -> _Epoch:
    census, pixels, thumbs, labels = Census(true_labels), list[np.ndarray](), list[np.ndarray](), []
    kept = None
    loader.set_epoch(epoch)
    for number, batch in enumerate(loader):
        _check_form(batch, loader, len(true_labels) - len(pixels))
        floats = denormalised(batch[0], loader.settings)
        if not np.isfinite(floats).all():
            raise WrongData("a batch holds NaN or infinite pixels")
        thumbs += map(thumbnail, floats)
        pixels += list(np.rint(floats).clip(0, 255).astype(np.uint8))
        labels += batch[1].tolist()
        census.add(batch[1])
        kept = kept or (batch, [tensor.clone() for tensor in batch])
        progress.report("Verifying")
        if number + 1 == batches:
            break
    else:
        census.end_epoch()
        if len(loader) != number + 1:
            raise WrongData(f"an epoch has {number + 1} batches, but len() says {len(loader)}")
    if kept and loader.settings.copy and not all(map(torch.equal, *kept)):
        raise WrongData("a batch changed after it was delivered, although copy=True")
    return _Epoch(pixels, np.array(thumbs), np.array(labels))


def _count_whole_epoch(loader: Loader, true_labels: np.ndarray, seconds: float) -> bool:
    """Gives up, and returns False, as soon as it is clear that the epoch takes longer than `seconds`."""
    census, remaining, began = Census(true_labels), len(true_labels), 0.0
    for number, batch in enumerate(loader):
        _check_form(batch, loader, remaining)
        census.add(batch[1])
        remaining -= len(batch[1])
        progress.report("Verifying")
        began = began or time.perf_counter()
        elapsed = time.perf_counter() - began
        if remaining and elapsed > seconds / 8 and elapsed / number * len(loader) > seconds:
            return False
    census.end_epoch()
    return True


def _open(plan: Plan) -> Loader:
    loader = plan.open()
    loader.rank, loader.world_size = 0, 1  # the whole dataset is checked, also under torch.distributed
    return loader


def _order_problems(
    loader: Loader, identities: np.ndarray, true_thumbs: np.ndarray, thumbs: np.ndarray
) -> tuple[list[str], float | None]:
    count = len(identities)
    if not loader.settings.shuffle:
        in_place, best = (
            np.abs(thumbs - true_thumbs[i]).mean(axis=(1, 2, 3)) for i in (slice(None), identities)
        )
        return ["the samples are out of order, although shuffle is off"] * bool(
            (in_place > 2 * best + 1).any()
        ), None
    if count < 2 * _ENOUGH:
        return [], None
    # Stretches of the stored order stand in for classes, which a few samples out of many cannot show.
    quality = shuffle_quality(identities * 16 // count, 16)
    poor = loader.fully_random and quality < _POOR_SHUFFLE
    return [f"the order is barely shuffled (quality {quality:.2f} of 1)"] * poor, quality


def _augmentation_problems(timed: _Epoch, plain: _Epoch, control: np.ndarray) -> list[str]:
    """`control` is torchvision's augmentation of the same samples, which sets the scale for this data."""
    if not np.array_equal(timed.labels, plain.labels):
        return ["the order does not follow from the seed and the epoch"]
    if len(control) < _ENOUGH:
        return []
    change, usual_change = (np.abs(thumbs - plain.thumbs).mean() for thumbs in (timed.thumbs, control))
    if usual_change > 4 and change < usual_change / 3:
        return ["training images are not augmented"]
    mismatch, usual = (colour_mismatch(thumbs, plain.thumbs) for thumbs in (timed.thumbs, control))
    if usual < 0.6 and mismatch > (1 + usual) / 2:
        return ["training images do not belong to their labels"]
    return []


def _check(plan: Plan, samples: int, seconds: float) -> Verdict:
    source = plan.source()
    storage, settings = plan.storage(source), plan.settings
    rows = storage.rows(len(source)) if storage else np.arange(len(source))  # where each stored row came from
    chosen = np.unique(np.linspace(0, len(source) - 1, min(samples, len(source))).round().astype(np.int64))
    true_labels = source.labels[rows[chosen]]

    with _open(plan) as loader:
        if loader.classes != source.classes:
            raise WrongData("its classes are not those of the source")
        whole = _count_whole_epoch(loader, source.labels, seconds)
        loader.restrict(chosen)
        timed = plain = _collect(loader, true_labels, epoch=0)
        later = _collect(loader, true_labels, epoch=1, batches=-(-_ENOUGH // settings.batch_size))
    augments = settings.augment and settings.recipe is not None
    if augments:  # a random crop cannot be told from a wrong one, so the same order is loaded without
        with _open(plan.with_settings(augment=False)) as loader:
            loader.restrict(chosen)
            plain = _collect(loader, true_labels, epoch=0)

    evaluate, augment = (geometry(settings.recipe, augment=on) for on in (False, True))

    def versions(index: int) -> list[Image.Image]:
        progress.report("Verifying")
        original = source.image(index)
        stored = storage.fitted(original) if storage else original
        reference = evaluate(original if settings.recipe else stored)
        return [reference, evaluate(stored) if storage else reference, stored]

    references, expected, stored = render(versions, rows[chosen])
    source.close()
    if expected[0].shape != plain.pixels[0].shape:
        raise WrongData(f"images are shaped {plain.pixels[0].shape}, not {expected[0].shape}")
    # Samples are recognised against what the conversion was asked to store: fit="stretch" is no mistake.
    true_thumbs = np.array([thumbnail(pixels) for pixels in expected])
    identities, problems = identify(plain.thumbs, plain.labels, true_thumbs, true_labels)
    errors = [
        np.abs(got.astype(np.int16) - references[i]).mean()
        for got, i in zip(plain.pixels, identities, strict=True)
    ]
    quality = None
    if not problems:
        problems, quality = _order_problems(loader, identities, true_thumbs, plain.thumbs)
    if not problems and augments:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            control = [thumbnail(to_array(augment(from_array(stored[i])))) for i in identities]
        problems = _augmentation_problems(timed, plain, np.array(control))
    if not problems and settings.shuffle and _repeats(timed, later, true_labels, augments):
        problems = ["every epoch has the same order"]
    return Verdict(
        tuple(problems),
        len(chosen),
        whole,
        float(np.mean(errors)),
        float(max(errors)),
        quality,
        np.array(timed.pixels[:_SHOWN]),
    )


def _repeats(first: _Epoch, second: _Epoch, true_labels: np.ndarray, augmented: bool) -> bool:
    """Whether two epochs begin alike, where chance cannot explain that."""
    count = len(second.labels)
    commonest = np.unique(true_labels, return_counts=True)[1].max() / len(true_labels)
    if count < _ENOUGH or not np.array_equal(first.labels[:count], second.labels):
        return False
    same_pixels = np.array_equal(first.thumbs[:count], second.thumbs) and np.ptp(second.thumbs, axis=0).any()
    return bool(same_pixels or (commonest <= 0.6 and augmented))


def verify_plan(plan: Plan, samples: int, seconds: float) -> Verdict:
    # There is no yardstick for a user's own transforms, so the backend is checked without them.
    plan = plan.with_settings(drop_last=False).without_hooks()
    try:
        return _check(plan, samples, seconds)
    except WrongData as finding:
        return Verdict((str(finding),))


def verify(
    source: Source, *, backend: str = "auto", samples: int = SAMPLES, seconds: float = 30.0, **options: Any
) -> Verdict:
    """Checks the loader that `load(source, backend=backend, **options)` gives, and returns a verdict.

    The labels of a whole epoch are counted if that takes less than `seconds`. Then `samples` images, spread
    over the dataset, are loaded and recognised by their pixels: each must come once, with its own label, in
    a well shuffled order, and look as torchvision makes it.
    """
    samples, seconds = check_int("samples", samples, 1, 10_000), check_positive("seconds", seconds)
    return verify_plan(make_plan(source, backend, options), samples, seconds)
