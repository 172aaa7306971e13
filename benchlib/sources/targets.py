"""What each sample is labelled with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from benchlib.errors import BenchlibError

# With more classes than this, the labels are ids or measurements.
_MOST_UNNAMED_CLASSES = 10_000_000


@dataclass(frozen=True, eq=False)
class Targets:
    """Batches, files and checks take their type and shape from `values`, which has a row per sample."""

    values: np.ndarray
    classes: list[str]

    @classmethod
    def of_classes(cls, numbers: ArrayLike, names: Sequence[str]) -> "Targets":
        return cls(np.asarray(numbers, np.int64), list(names))

    def take(self, indices: np.ndarray) -> "Targets":
        return replace(self, values=self.values[indices])

    @property
    def kinds(self) -> np.ndarray:
        """A whole number per sample, which is the same for samples with the same target."""
        return self.kinds_of(self.values)

    def kinds_of(self, delivered: np.ndarray) -> np.ndarray:
        """Those numbers for a loader's labels. One that no sample has gets a number that none has."""
        if self.values.ndim == 1 and self.values.dtype.kind == "i":
            return delivered
        numbers = {row.tobytes(): number for number, row in enumerate(np.unique(self.values, axis=0))}
        return np.array([numbers.get(row.tobytes(), -1) for row in delivered])


def numbered_classes(labels: np.ndarray, path: Path) -> list[str]:
    """Class names for a file that stores none."""
    count = int(labels.max()) + 1
    if count > _MOST_UNNAMED_CLASSES:
        raise BenchlibError(
            f"The labels in {path} go up to {count - 1:,}, so they are not class numbers. Count them from 0."
        )
    return [str(label) for label in range(count)]
