"""What each sample is labelled with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from benchlib.errors import BenchlibError, counted

KINDS = ("class", "multilabel", "float")
# With more classes than this, the labels are ids or measurements.
_MOST_UNNAMED_CLASSES = 10_000_000


def _whole_rows(values: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(values).reshape(len(values), values[:1].size or 1)
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


@dataclass(frozen=True, eq=False)
class Targets:
    """Batches, files and checks take their type and shape from `values`, which has a row per sample."""

    values: np.ndarray
    classes: list[str]  # for several labels, one for each column. Floats have none

    @classmethod
    def of_classes(cls, numbers: ArrayLike, names: Sequence[str]) -> "Targets":
        return cls(np.asarray(numbers, np.int64), list(names))

    @classmethod
    def unlabelled(cls, count: int) -> "Targets":
        return cls.of_classes(np.zeros(count), ["unlabelled"])

    @property
    def kind(self) -> str:
        return "class" if self.values.dtype.kind != "f" else "multilabel" if self.classes else "float"

    @property
    def stamp(self) -> bytes:
        return (
            ascii((self.values.shape, self.values.dtype.str, self.classes)).encode() + self.values.tobytes()
        )

    def take(self, indices: np.ndarray) -> "Targets":
        return replace(self, values=self.values[indices])

    @property
    def kinds(self) -> np.ndarray:
        """A whole number per sample, which is the same for samples with the same target."""
        return self.kinds_of(self.values)

    @cached_property
    def _distinct(self) -> np.ndarray:
        return np.unique(_whole_rows(self.values))

    def kinds_of(self, delivered: np.ndarray) -> np.ndarray:
        """Those numbers for a loader's labels. One that no sample has gets a number that none has."""
        if self.values.ndim == 1 and self.values.dtype.kind == "i":
            return delivered
        if not len(delivered):
            return np.zeros(0, np.int64)
        rows = _whole_rows(delivered)
        places = self._distinct.searchsorted(rows).clip(max=len(self._distinct) - 1)
        return np.where(self._distinct[places] == rows, places, -1)

    def __str__(self) -> str:
        count = self.values[0].size if self.kind == "float" else len(self.classes)
        words = {
            "class": f"in {counted(count, 'class')}",
            "multilabel": f"with any of {counted(count, 'label')}",
            "float": "with a float each" if count == 1 else f"with {count:,} floats each",
        }
        return words[self.kind]

    def to_record(self) -> dict[str, Any]:
        return {"classes": self.classes} | ({} if self.kind == "class" else {"target": self.kind})


def numbered_classes(labels: np.ndarray, path: object) -> list[str]:
    """Class names for a file that stores none."""
    count = int(labels.max()) + 1
    if count > _MOST_UNNAMED_CLASSES:
        raise BenchlibError(
            f"The labels in {path} go up to {count - 1:,}, so they are not class numbers. Count them from 0, "
            "or give target='float'."
        )
    return [str(label) for label in range(count)]


def _kind_by_values(known: np.ndarray, several_columns: bool) -> str:
    if several_columns:
        return "float"
    if known.ndim == 1:
        return "class" if (known == np.rint(known)).all() else "float"
    if not np.isin(known, (0, 1)).all():
        return "float"
    return "class" if (known.sum(axis=1) == 1).all() else "multilabel"


def targets_of(
    values: np.ndarray, kind: str | None, what: str, names: Sequence[str] = (), several_columns: bool = False
) -> tuple[Targets, np.ndarray]:
    """From numbers, with NaN for a missing one. Also says which samples have no target, and get a 0."""
    values = values.reshape(len(values), -1).astype(np.float64 if values.dtype.kind in "fb" else np.int64)
    empty = ~(np.abs(values) <= np.finfo(np.float32).max).all(axis=1)
    values[empty] = 0
    values = values[:, 0] if values.shape[1] == 1 and not several_columns else values
    kind, known = kind or _kind_by_values(values[~empty], several_columns), values[~empty]
    if kind == "float":
        return Targets(values.astype(np.float32), []), empty
    if kind == "class" and values.ndim == 1:
        if (known != np.rint(known)).any():
            raise BenchlibError(f"{what} has numbers that are not whole. Give target='float'.")
        named = len(names) > values.max()
        return Targets.of_classes(values, names if named else numbered_classes(values, what)), empty
    values = values.reshape(len(values), -1)
    names = list(names) if len(names) == values.shape[1] else [str(n) for n in range(values.shape[1])]
    if not np.isin(known, (0, 1)).all() or (kind == "class" and (known.sum(axis=1) != 1).any()):
        needs = "a single 1 among 0s in each row" if kind == "class" else "only 0 and 1"
        raise BenchlibError(f"With target={kind!r}, {what} must have {needs}. Give target='float'.")
    if kind == "class":
        return Targets.of_classes(values.argmax(axis=1), names), empty
    return Targets(values.astype(np.float32), names), empty


def recorded_kind(record: Mapping[str, Any], asked: str | None) -> str | None:
    """For the labels of a file that benchlib may have written."""
    return asked or (record.get("target", "class") if record else None)


def joined(parts: Sequence[Targets], where: object) -> Targets:
    """Of several files. Classes that each file has named for itself are numbered anew."""
    first, every = parts[0], [part.classes for part in parts]
    if any((part.kind, part.values.shape[1:]) != (first.kind, first.values.shape[1:]) for part in parts) or (
        first.kind != "class" and any(names != first.classes for names in every)
    ):
        raise BenchlibError(
            f"The files of {where} have different kinds of target. Choose with y= or target=."
        )
    longest = max(every, key=len)
    if all(names == longest[: len(names)] for names in every):
        return Targets(np.concatenate([part.values for part in parts]), longest)
    classes = sorted(set().union(*every))
    renumbered = [
        np.where(p.values < 0, p.values, np.searchsorted(classes, p.classes)[p.values]) for p in parts
    ]
    return Targets.of_classes(np.concatenate(renumbered), classes)
