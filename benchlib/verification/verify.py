"""`benchlib.verify`: does a loader deliver the right batches?"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchlib.base import display, progress
from benchlib.base.errors import BenchlibError, WrongData, check_int, check_positive
from benchlib.base.signatures import takes_options_of
from benchlib.data.datasets import OPAQUE
from benchlib.data.decoding.decode import from_array, to_array
from benchlib.data.fetching import fetched_together
from benchlib.data.formats.location import Source
from benchlib.data.formats.storage import Storage
from benchlib.data.not_pictures import no_pictures
from benchlib.data.samples import Samples
from benchlib.loading.engine import Engine
from benchlib.loading.load import load
from benchlib.loading.plan import Plan
from benchlib.loading.planning import make_plan
from benchlib.order.quality import shuffle_quality
from benchlib.order.spread import LANDMARKS, spread, spread_over_landmarks
from benchlib.results.records import Verification
from benchlib.transforms.as_torchvision import in_torchvision, view_in_torchvision
from benchlib.transforms.recipe import Recipe
from benchlib.verification.bands import check_bands
from benchlib.verification.datasets import check_dataset
from benchlib.verification.delivery import Epoch, collect, count_whole_epoch
from benchlib.verification.judge import Judge, judge_of
from benchlib.verification.overlays import overlay
from benchlib.verification.pictures import colour_mismatch, identify, render, thumbnail
from benchlib.verification.training import check_training

SAMPLES = 250  # no multiple of a usual batch size, so the last batch is short
FEW_SAMPLES = 70  # where time is short; still enough for every check
_ENOUGH = 32  # samples, for a statistical check
_POOR_SHUFFLE = 0.5


@dataclass(frozen=True)
class Verdict(Verification):
    """True if nothing is wrong."""

    first_images: np.ndarray | None = field(default=None, repr=False, compare=False)  # (N, H, W, C) uint8

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def _repr_html_(self) -> str:
        found = {
            "samples recognised": f"{self.samples_compared:,}",
            "whole epoch counted": "yes" if self.whole_epoch_counted else "no",
            "augmentation checked": "yes" if self.training_checked else "no",
            "pixel error, of 255": None if self.pixel_error is None else f"{self.pixel_error:.2f}",
            "shuffle quality": None if self.shuffle_quality is None else f"{self.shuffle_quality:.2f}",
            "loses": ", ".join(self.loses or ()),
            "judge's agreement": None if self.agreement is None else f"{self.agreement:.1%}",
            "caveats": "; ".join(self.caveats),
        }
        finding = [f"Wrong: {problem}." for problem in self.problems] or [
            "The loader delivers the right batches."
        ]
        return display.paragraphs(finding) + display.facts(
            {name: text for name, text in found.items() if text}
        )

    def as_stored(self) -> Verification:
        return Verification(**{name: value for name, value in vars(self).items() if name != "first_images"})


class _Truth:
    """What torchvision makes of some samples of the source."""

    def __init__(
        self, source: Samples, indices: np.ndarray, storage: Storage | None, recipe: Recipe | None
    ) -> None:
        evaluate, self._recipe = in_torchvision(recipe, training=False), recipe
        self.loses: dict[str, None] = {}

        def versions(index: int) -> list[Image.Image]:
            progress.heartbeat()
            original = source.image(index)
            self.loses.update(dict.fromkeys(storage.loses(source, original) if storage else ()))
            stored = storage.fitted(original) if storage else original
            reference = evaluate(original if recipe else stored)
            expected = evaluate(stored) if storage and recipe else reference
            # For the control below only: at full size, a few hundred photos would take gigabytes.
            return [
                reference,
                expected,
                stored.reduce(max(1, min(stored.size) // 128) if recipe and recipe.crops else 1),
            ]

        with fetched_together(source, indices):
            self.references, expected, self._small = render(versions, indices)
        source.close()
        # Samples are recognised against what the conversion was asked to store: fit="stretch" is no mistake.
        self.thumbs = np.array([thumbnail(pixels) for pixels in expected])
        self.shape, self.labels = expected[0].shape, source.targets.take(indices).kinds

    def augmented_thumbs(self) -> np.ndarray:
        assert self._recipe
        augment = view_in_torchvision(self._recipe, self._recipe.steps())
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return np.array([thumbnail(to_array(augment(from_array(pixels)))) for pixels in self._small])


def _check_order(loader: Engine, plain: Epoch, truth: _Truth, identities: np.ndarray) -> None:
    count = len(identities)
    if not loader.settings.shuffle:
        in_place, best = (
            np.abs(plain.thumbs - truth.thumbs[i]).mean(axis=(1, 2, 3)) for i in (slice(None), identities)
        )
        if (in_place > 2 * best + 1).any():
            raise WrongData("the samples are out of order, although shuffle is off")
    elif count >= 2 * _ENOUGH and loader.order.fully_random and loader.settings.shuffle:
        # Stretches of the stored order stand in for classes, which a few samples out of many cannot show.
        quality = shuffle_quality(identities * 16 // count, 16)
        if quality < _POOR_SHUFFLE:
            raise WrongData(f"the order is barely shuffled (quality {quality:.2f} of 1)")


def _check_augmentation(timed: Epoch, plain: Epoch, control: np.ndarray) -> None:
    """Raises unless training images are augmented, and their own.

    `control` is torchvision's augmentation of the same samples, which sets the scale for this data.
    """
    if not np.array_equal(timed.labels, plain.labels):
        raise WrongData("the order does not follow from the seed and the epoch")
    if len(control) < _ENOUGH:
        return
    change, usual_change = (np.abs(thumbs - plain.thumbs).mean() for thumbs in (timed.thumbs, control))
    if usual_change > 4 and change < usual_change / 3:
        raise WrongData("training images are not augmented")
    mismatch, usual = (colour_mismatch(thumbs, plain.thumbs) for thumbs in (timed.thumbs, control))
    if usual < 0.6 and mismatch > (1 + usual) / 2:
        raise WrongData("training images do not belong to their labels")


def _check_epochs_differ(first: Epoch, second: Epoch) -> None:
    """Objects to two epochs that begin alike only where chance cannot explain it."""
    count = len(second.labels)
    if count < _ENOUGH or not np.array_equal(first.labels[:count], second.labels):
        return
    same_pixels = np.array_equal(first.thumbs[:count], second.thumbs)
    varied_pixels = len(np.unique(second.thumbs, axis=0)) > count / 2
    varied_labels = np.count_nonzero(np.diff(second.labels)) > count / 3
    if varied_labels or (same_pixels and varied_pixels):
        raise WrongData("every epoch has the same order")


def _open(plan: Plan) -> Engine:
    loader = plan.open()
    loader.order.unshard()  # the whole dataset is checked, also under torch.distributed
    return loader


def _first_images(epoch: Epoch, places: np.ndarray, source: Samples) -> np.ndarray:
    """Returns the images at those places of the epoch, each with any caption that it came with."""
    if (annotations := source.targets.annotations) is None:
        return np.array([epoch.pixels[place] for place in places])
    captions = [
        annotations.captions(int(epoch.labels[place]) % len(annotations.cells))[0] for place in places
    ]
    return np.array([overlay(epoch.pixels[n], text, ()) for n, text in zip(places, captions, strict=True)])


def _check(plan: Plan, samples: int, seconds: float, judge: Judge | None) -> Verdict:
    source, settings = plan.source(), plan.settings
    storage = plan.storage(source)
    if settings.paired:
        if judge:
            raise BenchlibError("A judge is a classifier, and so is not for masks or objects. Leave it out.")
        from benchlib.verification.annotated import check_annotated  # and with it torchvision

        found, shown = check_annotated(plan, samples)
        return Verdict(**vars(found), first_images=shown)
    if not source.are_pictures:
        if judge:
            raise no_pictures(source, "a judge")
        found, shown = check_bands(plan, source, _open, samples, seconds)
        return Verdict(**vars(found), first_images=shown)
    with ExitStack() as stack:
        loader = stack.enter_context(_open(plan))
        if loader.classes != source.classes:
            raise WrongData("its classes are not those of the source")
        kinds, images_per_s = count_whole_epoch(loader, source.targets, seconds)
        whole, caveats = len(kinds) == len(source), loader.caveats
        count = int(min(samples, len(source), max(_ENOUGH, images_per_s * seconds)))
        if (
            plan.backend.owns_order
        ):  # it cannot be told which samples to load, so it gets a source of just those
            quality = shuffle_quality(kinds, settings.batch_size, source.targets.kinds)
            plan = replace(plan, stand_in=(source := source.sample(count)))
            storage, loader = plan.storage(source), stack.enter_context(_open(plan))
            loader.order.fully_random = False
        else:
            quality = loader.shuffle_quality()
        rows = storage.rows(len(source)) if storage else np.arange(len(source))
        chosen = np.flatnonzero(np.isin(rows, spread_over_landmarks(len(source), count)))
        origins = rows[chosen]
        targets = source.targets.take(origins)
        loader.order.restrict(chosen)
        timed = plain = collect(loader, targets, epoch=0)
        later = collect(loader, targets, epoch=1, batches=-(-_ENOUGH // settings.batch_size))
    augments = settings.augment and settings.recipe is not None
    if augments:  # a random crop cannot be told from a wrong one, so the same order is loaded without
        with _open(plan.with_settings(augment=False)) as other:
            other.order.restrict(chosen)
            plain = collect(other, targets, epoch=0)
    truth = _Truth(source, origins, storage, settings.recipe)
    if plain.pixels[0].shape != truth.shape:
        raise WrongData(f"images are shaped {plain.pixels[0].shape}, not {truth.shape}")
    identities, problems = identify(plain.thumbs, plain.labels, truth.thumbs, truth.labels)
    training_checked = False
    try:
        if not problems:
            _check_order(loader, plain, truth, identities)
            if augments:
                _check_augmentation(timed, plain, truth.augmented_thumbs()[identities])
            if settings.shuffle:
                _check_epochs_differ(timed, later)
            training_checked = check_training(plan, source, seconds)
    except WrongData as finding:
        problems = [str(finding)]
    references = [truth.references[i] for i in identities]
    pairs = zip(plain.pixels, references, strict=True)
    errors = [float(np.abs(got.astype(np.int16) - wanted).mean()) for got, wanted in pairs]
    return Verdict(
        problems=tuple(problems),
        samples_compared=count,
        whole_epoch_counted=whole,
        pixel_error=float(np.mean(errors)),
        pixel_error_worst=max(errors),
        shuffle_quality=quality,
        training_checked=training_checked,
        caveats=caveats,
        loses=tuple(sorted(truth.loses, key=str.lower, reverse=True)),
        agreement=judge.agreement(plain.pixels, references, settings) if judge and not problems else None,
        first_images=_first_images(timed, np.argsort(origins[identities])[spread(count, LANDMARKS)], source),
    )


def verify_plan(plan: Plan, samples: int, seconds: float, judge: Judge | None = None) -> Verdict:
    plan.check_available()
    if plan.where.format == OPAQUE:
        if judge:
            raise BenchlibError(
                "A judge cannot tell which part of a Dataset's samples it is for. Leave it out."
            )
        return Verdict(**vars(check_dataset(plan, samples)))
    source = plan.source()
    if source.used is not None:  # both sides of a carved file are checked, but no bad samples
        source = source.in_use() if source.skipped else copy.copy(source)
        source.used = None
    if source.wanted_columns:
        source = copy.copy(source)
        source.wanted_columns = {}
    plan = plan.with_samples(source)
    plan.check_available()
    # There is no yardstick for a user's own code, so the backend is checked without it.
    plan = plan.with_settings(drop_last=False).without_own_code()
    try:
        return _check(plan, samples, seconds, judge)
    except WrongData as finding:
        return Verdict((str(finding),))


@takes_options_of(load)
def verify(
    source: Source,
    *,
    backend: str = "auto",
    samples: int = SAMPLES,
    seconds: float = 30.0,
    judge: Callable[..., Any] | str | None = None,
    **options: Any,
) -> Verdict:
    """Checks that `load` delivers the right batches with these arguments. The verdict is true if it does.

    Samples are recognised by their pixels. Each must come once, with its own label, in a well shuffled order,
    and look as torchvision makes it. Probe images then check the augmentation. A Dataset of your own
    is compared with itself, run untouched.

    Args:
        source: Whatever `load` takes.
        samples: How many images to recognise, or as many as load in `seconds`.
        seconds: The labels of a whole epoch are counted too, if that takes less than this.
        judge: A classifier, or a timm model's name. `agreement` says how often its answer stays.
    """
    samples, seconds = check_int("samples", samples, 1, 10_000), check_positive("seconds", seconds)
    return verify_plan(make_plan(source, backend, options), samples, seconds, judge_of(judge))
