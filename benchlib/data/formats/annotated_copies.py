"""How tar and Parquet copies keep masks, objects and captions. docs/formats.md has the layout."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from benchlib.data.annotations.cells import (
    CAPTIONS,
    MASK_FILES,
    OBJECTS,
    Annotations,
    CachedCells,
    PackedCells,
    captions_cell,
)
from benchlib.data.formats.record import Record
from benchlib.data.samples import Samples

FIELDS = {MASK_FILES: "mask", OBJECTS: "objects", CAPTIONS: "captions"}  # the column for each


def recorded_holding(record: Record) -> str | None:
    """Returns what a copy's cells hold, or None for a copy without annotations."""
    return record.get("annotations", {}).get("holds")


def cell_of(samples: Samples, index: int) -> bytes:
    assert samples.targets.annotations
    return samples.targets.annotations.cells[int(samples.labels[index])]


def captions_of(samples: Samples, index: int) -> list[str]:
    assert samples.targets.annotations
    return samples.targets.annotations.captions(int(samples.labels[index]))


def as_recorded(record: Record, annotations: Annotations) -> Annotations:
    """Returns a copy's annotations, with what its record says about them."""
    noted = record["annotations"]
    about = {name: noted.get(name) for name in ("palette", "mirrored_keypoints", "has_outlines")}
    return replace(annotations, classes=record["classes"], **about)


def from_cells(record: Record, cells: Iterable[Any]) -> Annotations:
    """Returns a copy's objects from their JSON, or its captions from lists of them."""
    holds = record["annotations"]["holds"]
    if holds == CAPTIONS:
        listed = [captions_cell(() if cell is None else cell) for cell in cells]
    else:
        listed = [
            cell.encode() if isinstance(cell, str) else cell if isinstance(cell, bytes) else b""
            for cell in cells
        ]
    return as_recorded(
        record, Annotations(holds, PackedCells(listed), is_missing=np.array([not c for c in listed]))
    )


def cached_masks(masks: Samples) -> Annotations:
    """Returns masks that cannot be read one at a time, from a copy in the cache."""

    def read() -> tuple[Iterable[bytes], dict[str, Any]]:
        return (masks.encoded(index) or b"" for index in range(len(masks))), {}

    cells = CachedCells(masks.path, masks.stamp, read)
    return Annotations(MASK_FILES, cells, is_missing=cells.are_empty())
