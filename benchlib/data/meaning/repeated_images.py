"""A table that names one image in several rows."""

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.meaning.listed import Listed
from benchlib.data.split_words import SIDES
from benchlib.data.tag_rows import ones_at
from benchlib.data.targets import Targets


def check_splits_apart(one: Listed) -> None:
    """Refuses a table that names an image for training and for another split."""
    if one.listing.image_numbers and one.inner_sides is not None and one.options.split != "all":
        images, trains = one.listing.image_numbers(), one.inner_sides == SIDES.index("train")
        if (leaked := ~trains & np.isin(images, images[trains])).any():
            raise BenchlibError(
                f"{one.columns.row(int(leaked.argmax()))} names an image that a training row names too, so "
                "the splits overlap. Keep one of the two rows."
            )


def merge_repeated_images(
    one: Listed, targets: Targets, wanted: np.ndarray, empty: np.ndarray
) -> tuple[Targets, np.ndarray]:
    """Returns the targets, and the rows to load. A row for each label becomes one sample with all of them.

    Refuses an image that is in training and in another split, or that has two classes.
    """
    assert one.listing.image_numbers is not None
    images = one.listing.image_numbers()
    if images.max() + 1 == len(images):
        return targets, wanted
    check_splits_apart(one)
    rows = np.flatnonzero(wanted & ~empty)
    _, firsts, places = np.unique(images[rows], return_index=True, return_inverse=True)
    first_row, kinds = rows[firsts][places], targets.kinds
    differs = kinds[rows] != kinds[first_row]
    if not differs.any() or targets.kind == "float" or one.options.target == "class":
        return targets, wanted
    if targets.kind == "class":
        raise BenchlibError(
            f"{one.columns.row(int(rows[differs][0]))} gives another label to an image that an earlier row "
            "names. Give target='multilabel' for one sample with all its labels, or target='class' for a "
            "sample from each row."
        )
    owner, kept, (tagged, tags) = np.arange(len(images)), wanted.copy(), targets.values.nonzero()
    owner[rows] = first_row
    values = ones_at(owner[tagged], tags, (len(images), len(targets.classes)))
    kept[rows[rows != first_row]] = False
    return Targets(values, targets.classes), kept
