"""Which column of a file holds its labels, where the user has not said."""

import posixpath
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchlib.errors import BenchlibError

LABEL_NAME = re.compile(r"label|lbl|class|^cls$|target|categor|(?<![a-z])y(?![a-z])", re.IGNORECASE)
ID_NAME = re.compile(r"(?i:(?<![a-z])(u?ids?|idx|index|indices|keys?)(?![a-z]))|(?<=[a-z])I[dD]s?$")


def label_column(guess: str, values: np.ndarray, others: Mapping[str, bool], path: Path) -> str:
    """`guess` is the file's only column of integers, and has these `values`. It may hold ids.

    `others` has the other columns with a row for each image, and whether each could serve as labels.
    """
    name = posixpath.basename(guess)
    if not others or LABEL_NAME.search(name):
        return guess
    named = [
        other for other, serves in others.items() if serves and LABEL_NAME.search(posixpath.basename(other))
    ]
    if not (ID_NAME.search(name) or 2 < len(values) == len(np.unique(values))):
        warnings.warn(
            f"Taking {guess} in {path} for the labels. It also has {', '.join(others)}. Choose with y=.",
            stacklevel=2,
        )
        return guess
    if len(named) != 1:
        raise BenchlibError(
            f"The only integers in {path} are {guess}, which look like ids. It also has {', '.join(others)}. "
            "Choose the labels with y=."
        )
    return named[0]
