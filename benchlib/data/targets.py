"""What each sample is labelled with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from benchlib.base.errors import BenchlibError, counted
from benchlib.data.annotations.cells import Annotations, JoinedCells
from benchlib.data.annotations.kinds import ANNOTATED_KINDS
from benchlib.data.tag_rows import TagRows, ones_at
from benchlib.order.histogram import magnitudes

_QUANTILES, _MOST_RANKED = 16, 1 << 16


def kinds_of_target() -> tuple[str, ...]:
    """Returns the values of `target=`."""
    return ("class", "multilabel", "float", *ANNOTATED_KINDS)


def _whole_rows(values: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(values).reshape(len(values), values[:1].size or 1)
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


@dataclass(frozen=True, eq=False)
class Targets:
    """The targets of all samples. Batches, files and checks take their type and shape from `values`."""

    values: np.ndarray  # or `TagRows`, which stand in for one
    classes: list[str]  # for several labels, one for each column. Floats have none
    annotations: Annotations | None = None  # then `values` are each sample's row in those
    annotated_kind: str = ""

    @classmethod
    def of_classes(cls, numbers: ArrayLike, names: Sequence[str]) -> "Targets":
        return cls(np.asarray(numbers, np.int64), list(names))

    @classmethod
    def unlabelled(cls, count: int) -> "Targets":
        return cls.of_classes(np.zeros(count), ["unlabelled"])

    @property
    def kind(self) -> str:
        if self.annotated_kind:
            return self.annotated_kind
        return "class" if self.values.dtype.kind != "f" else "multilabel" if self.classes else "float"

    @property
    def follow_geometry(self) -> bool:
        """Whether they are masks or objects, which must be cropped and flipped with their image."""
        return bool(self.annotated_kind and ANNOTATED_KINDS[self.annotated_kind].follows_with)

    @property
    def stamp(self) -> bytes:
        return (
            ascii((self.values.shape, self.values.dtype.str, self.classes)).encode() + self.values.tobytes()
        )

    def take(self, indices: np.ndarray) -> "Targets":
        if isinstance(self.values, TagRows):
            return replace(self, values=TagRows(self.values.ones[indices]))
        return replace(self, values=self.values[indices])

    @property
    def kinds(self) -> np.ndarray:
        """A whole number per sample, which is the same for samples with the same target."""
        return self.kinds_of(self.values)

    @property
    def strata(self) -> np.ndarray:
        """Each sample's group, for judging how well batches mix: its `kinds`, or a float's quantile."""
        if self.kind != "float":
            return self.kinds
        values = magnitudes(self.values)
        some = np.sort(values[:: 1 + len(values) // _MOST_RANKED])
        return some[np.arange(1, _QUANTILES) * len(some) // _QUANTILES].searchsorted(values)

    def _keys(self, rows: np.ndarray) -> np.ndarray:
        return self.values.signatures(rows) if isinstance(self.values, TagRows) else _whole_rows(rows)

    @cached_property
    def _distinct(self) -> np.ndarray:
        return np.unique(self._keys(self.values))

    def kinds_of(self, delivered: np.ndarray) -> np.ndarray:
        """Returns the `kinds` of a loader's labels. One that no sample has gets a number that none has."""
        if self.values.ndim == 1 and self.values.dtype.kind == "i":
            return delivered
        if not len(delivered):
            return np.zeros(0, np.int64)
        rows = self._keys(delivered)
        places = self._distinct.searchsorted(rows).clip(max=len(self._distinct) - 1)
        return np.where(self._distinct[places] == rows, places, -1)

    def __str__(self) -> str:
        if self.annotated_kind:
            named = sum(map(bool, self.classes))
            things = {"mask": "masks", "text": "captions"}.get(self.kind, self.kind)
            return f"with {things}" + (f" of {counted(named, 'class')}" if named else "")
        count = self.values[0].size if self.kind == "float" else len(self.classes)
        words = {
            "class": f"in {counted(count, 'class')}",
            "multilabel": f"with any of {counted(count, 'label')}",
            "float": "with a float each" if count == 1 else f"with {count:,} floats each",
        }
        return words[self.kind]

    @classmethod
    def concatenated(cls, parts: Sequence["Targets"], where: object) -> "Targets":
        """Returns the targets of several listings, whose classes have been numbered together."""
        if len({(part.kind, part.values.shape[1:]) for part in parts}) > 1:
            raise BenchlibError(
                f"The files of {where} have different kinds of target. Choose with y= or target=."
            )
        if first := parts[0].annotations:
            cells = JoinedCells([part.annotations.cells for part in parts if part.annotations])
            rows = np.concatenate(
                [start + part.values for start, part in zip(cells.starts, parts, strict=False)]
            )
            outlines = any(part.annotations and part.annotations.has_outlines for part in parts)
            joined = replace(first, cells=cells, has_outlines=outlines, is_missing=None)
            return replace(parts[0], values=rows, annotations=joined)
        if parts[0].kind == "multilabel":
            starts, ones = (
                np.cumsum([0, *(len(part.values) for part in parts)]),
                [p.values.nonzero() for p in parts],
            )
            rows = np.concatenate([start + own[0] for start, own in zip(starts, ones, strict=False)])
            places, shape = np.concatenate([own[1] for own in ones]), (int(starts[-1]), len(parts[0].classes))
            return cls(ones_at(rows, places, shape), parts[0].classes)
        return cls(np.concatenate([part.values for part in parts]), parts[0].classes)
