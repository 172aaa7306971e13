"""Reads CIFAR's pickles. torchvision's reader would run any code that one of them holds."""

import pickle
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.data.local_files import open_bytes

_FOR_ARRAYS = {
    "numpy.ndarray",
    "numpy.dtype",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.numeric._frombuffer",
    "_codecs.encode",
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}".replace("numpy.core.", "numpy._core.") not in _FOR_ARRAYS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, which CIFAR's own files do not")
        return super().find_class(module, name)


def _unpickled(path: Path) -> Any:
    with open_bytes(path) as file, warnings.catch_warnings(action="ignore"):  # NumPy's, about old pickles
        return _ArraysOnly(file, encoding="latin1").load()


def read_cifar(
    folder: Path, files: Sequence[Sequence[str]], meta: Mapping[str, str]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Returns the pixels, labels and class names. `files` and `meta` are as torchvision lists them."""
    batches = [_unpickled(folder / name) for name, _ in files]
    pixels = np.vstack([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    labels = [label for batch in batches for label in batch["labels" if "labels" in batch else "fine_labels"]]
    return pixels, np.asarray(labels), list(_unpickled(folder / meta["filename"])[meta["key"]])
