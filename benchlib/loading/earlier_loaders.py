"""Compares a new loader with the earlier ones of this process, for mistakes that no single call shows.

One is a validation set that lies inside the training set. The other is a label that has one number in
training and another in validation, since a DataFrame knows only its own rows.
"""

import gc
import weakref
from dataclasses import dataclass
from typing import Any

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, excerpt
from benchlib.data.class_names import plain_spelling
from benchlib.data.image_files import ImageFiles
from benchlib.data.options import SourceOptions
from benchlib.data.samples import Samples


@dataclass(frozen=True, eq=False)
class _Use:
    """What one loader took of its source."""

    images: str  # the same for loaders over the same samples, before any were held out
    root: str
    y: str
    options: SourceOptions
    numbers: dict[str, int]  # of its classes, unless they are plain numbers
    loader: "weakref.ref[Any]"

    @property
    def is_open(self) -> bool:
        loader = self.loader()
        return loader is not None and not loader.closed

    @property
    def numbers_its_own_rows(self) -> bool:
        return self.options.is_frame and not self.options.classes


_training: dict[str, _Use] = {}  # the latest for each set of images
_validating: list[_Use] = []  # those that have no training loader yet
_numberings: list[_Use] = []


def _use_of(loader: Any, samples: Samples, options: SourceOptions) -> _Use:
    whole = samples.given.whole if samples.given else samples
    are_named = not all(name.isdecimal() for name in samples.classes) and not options.unlabelled
    numbers = {plain_spelling(name): n for n, name in enumerate(samples.classes)} if are_named else {}
    images = digest(
        [*map(str, whole.paths())], whole.chosen_rows(), whole.x if not isinstance(whole, ImageFiles) else ""
    )
    return _Use(images, str(samples.path), samples.y, options, numbers, weakref.ref(loader))


def _overlap(training: _Use, validating: _Use, has_splits: bool) -> str | None:
    """Returns why the validation samples are among those for training, if they are."""
    ours, theirs = validating.options, training.options
    if training.images != validating.images:
        return None
    if ours.val_fraction and (ours.val_fraction > (theirs.val_fraction or 0) or ours.group != theirs.group):
        return (
            f"The validation loader holds out val_fraction={ours.val_fraction}, but the training loader of "
            f"{training.root} has val_fraction={theirs.val_fraction}, and so trains on those samples. "
            "Give both the same val_fraction and group, the training loader first."
        )
    if ours.is_frame and not ours.val_fraction and not has_splits:
        return (
            "This DataFrame is given whole for training and for validation. Give each its own rows, or both "
            "the same val_fraction. To evaluate on the training rows, give split='all'."
        )
    return None


def _check_no_leak(use: _Use, split: str, has_splits: bool) -> None:
    _validating[:] = [other for other in _validating if other.is_open]
    if split == "train":
        problems = [_overlap(use, other, has_splits) for other in _validating if not use.options.val_fraction]
    else:
        problems = [_overlap(_training[use.images], use, has_splits)] if use.images in _training else []
    if problem := next(filter(None, problems), None):
        raise BenchlibError(problem)


def _note_split(use: _Use, split: str) -> None:
    """Remembers which side a loader has.

    Two loaders that make a proper pair are done with, so that the next fold may swap their rows.
    """
    if split == "train":
        partners = [other for other in _validating if other.root == use.root]
        _validating[:] = [other for other in _validating if other not in partners]
        if use.options.val_fraction or not (partners and use.options.is_frame):
            _training[use.images] = use
        return
    partners = [other for other in _training.values() if other.root == use.root]
    for other in partners:
        if other.options.is_frame and other.images != use.images:
            del _training[other.images]
    if not partners:
        _validating.append(use)


def _disagreement(use: _Use, other: _Use) -> str | None:
    """Returns a label that the two number differently, where that may mix up training and validation."""
    if not (use.numbers_its_own_rows or other.numbers_its_own_rows):
        return None
    if (use.root == other.root and use.y != other.y) or not (other.is_open or use.root == other.root):
        return None
    return next(
        (name for name, number in use.numbers.items() if other.numbers.get(name, number) != number), None
    )


def _check_same_numbers(use: _Use) -> None:
    if use.options.classes:  # the user has said what they are, so what was guessed here before is void
        _numberings[:] = [other for other in _numberings if other.root != use.root]
        return
    if any(_disagreement(use, other) for other in _numberings):
        gc.collect()  # a loader that was dropped may still be in a cycle
    for other in _numberings:
        if name := _disagreement(use, other):
            raise BenchlibError(
                f"The label {excerpt(name)} would be {use.numbers[name]} here, but is "
                f"{other.numbers[name]} in an earlier loader, since a DataFrame knows only the classes of "
                "its own rows. Give all loaders the same classes=, such as the sorted labels of the whole "
                "table."
            )


def check_against_earlier_loaders(loader: Any, samples: Samples, options: SourceOptions) -> None:
    """Refuses a loader that contradicts an earlier one, and otherwise remembers it."""
    use = _use_of(loader, samples, options)
    has_a_side = samples.split != "all" and not options.is_chosen
    if has_a_side:
        _check_no_leak(use, samples.split, bool(samples.splits) and not options.val_fraction)
    _check_same_numbers(use)
    if has_a_side:
        _note_split(use, samples.split)
    if use.numbers:
        repeats = [
            o
            for o in _numberings
            if not o.is_open and (o.root, o.y, o.numbers) == (use.root, use.y, use.numbers)
        ]
        _numberings[:] = [*(other for other in _numberings if other not in repeats), use]
