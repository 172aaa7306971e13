"""What the kernels are told about a source and a recipe: one job for each view."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from benchlib.data.decoding import turbojpeg
from benchlib.data.limits import MOST_PIXELS
from benchlib.native.kernels import layout
from benchlib.native.program import Compiled
from benchlib.native.store import READS_FILES, Store
from benchlib.transforms.colour import starts_gray
from benchlib.transforms.steps import Steps, shape_after

DTYPE_CODES = {
    "float32": layout.FLOAT32,
    "float16": layout.FLOAT16,
    "bfloat16": layout.BFLOAT16,
    "uint8": layout.UINT8,
}


def shared_fields() -> dict[str, Any]:
    """Returns the fields that every job has: a limit, and the addresses of C functions."""
    fields: dict[str, Any] = {"most_pixels": MOST_PIXELS}
    libraries = {"libc": ctypes.CDLL(None), "turbojpeg": turbojpeg.library()} if READS_FILES else {}
    for name, library in libraries.items():
        found = {function: getattr(library, function, None) for function in layout.FUNCTIONS[name]}
        fields |= {function: ctypes.cast(at, ctypes.c_void_p).value for function, at in found.items() if at}
    return fields


_without_source = cache(shared_fields)


def _of_source(store: Store | None) -> dict[str, Any]:
    if store is None:
        return _without_source()
    return shared_fields() | {
        "file": store.extents.file.fileno() if store.extents.file and not store.samples.is_remote else 0,
        "exif": store.samples.exif,
        "folder": np.frombuffer(store.folder, np.uint8).ctypes.data,
        "folder_size": len(store.folder),
    }


class Jobs:
    """The records hold addresses of its arrays, so keep it for as long as they are in use."""

    def __init__(
        self,
        store: Store | None,
        views: Sequence[Steps],
        mean_std: tuple[tuple[float, ...], tuple[float, ...]],
        dtype: str = "uint8",
        planar: bool = False,
        any_shape: bool = False,
    ) -> None:
        """Compiles each view's steps.

        With `any_shape`, an image stays in the worker's memory, and goes into no batch.
        """
        channels, self._terms = len(mean_std[0]), layout.normalisation_terms(*mean_std)
        self._compiled = {
            steps: Compiled(steps, starts_gray(steps, channels), any_shape) for steps in dict.fromkeys(views)
        }
        self.writes_twice = any(view.writes_twice for view in self._compiled.values())
        self.records = np.zeros(len(views), layout.JOB)
        batch = {"channels": channels, "planar": planar, "dtype": DTYPE_CODES[dtype], "views": len(views)}
        for record, steps in zip(self.records, views, strict=True):
            height, width = (None if any_shape else shape_after(steps)) or (0, 0)
            own = {"height": height, "width": width, "terms": self._terms.ctypes.data}
            for name, value in (_of_source(store) | batch | own | self._compiled[steps].fields).items():
                record[name] = value

    def for_epoch(self, seed: int, epoch: int) -> np.ndarray:
        records = self.records.copy()
        records["key"] = np.random.SeedSequence([seed, epoch, 1]).generate_state(len(records), np.uint64)
        return records
