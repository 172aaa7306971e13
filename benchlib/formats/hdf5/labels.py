"""Finding and reading the labels in an HDF5 file, whoever wrote it."""

import math
import posixpath
import warnings
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

from benchlib.errors import BenchlibError
from benchlib.formats.hdf5.file import broken_links, check_filters, datasets_in, packing_of
from benchlib.sources.label_column import label_column
from benchlib.sources.targets import Targets, targets_of

_MAGIC_NUMBERS = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"II*\0", b"MM\0*")


def row_as_bytes(row: object) -> bytes:
    return row if isinstance(row, bytes) else np.asarray(row).tobytes()


def holds_image_files(dataset: h5py.Dataset) -> bool:
    """Whether each row has the bytes of one."""
    if dataset.ndim != 1 or not len(dataset) or dataset.dtype.kind not in "OSV" or dataset.dtype.names:
        return False
    readable = not dataset.dtype.hasobject or h5py.check_vlen_dtype(dataset.dtype) is not None
    return readable and row_as_bytes(dataset[0]).startswith(_MAGIC_NUMBERS)


def _is_column(dataset: h5py.Dataset) -> bool:
    return dataset.ndim > 0 and math.prod(dataset.shape[1:]) == 1


def _is_text(dataset: h5py.Dataset) -> bool:
    return bool(h5py.check_string_dtype(dataset.dtype)) and not holds_image_files(dataset)


def _has_whole_numbers(dataset: h5py.Dataset) -> bool:
    return dataset.dtype.kind in "uib" and _is_column(dataset)


def _is_column_of_labels(dataset: h5py.Dataset) -> bool:
    return _is_column(dataset) and (dataset.dtype.kind in "uibf" or _is_text(dataset))


def _could_be_labels(dataset: h5py.Dataset) -> bool:
    return _is_column_of_labels(dataset) or (dataset.ndim == 2 and dataset.dtype.kind in "uibf")


def _variables_in(file: h5py.File) -> dict[str, h5py.Dataset]:
    """netCDF also makes an empty dataset for each dimension."""
    marker = b"This is a netCDF dimension but not"
    return {
        n: d
        for n, d in datasets_in(file).items()
        if not row_as_bytes(d.attrs.get("NAME", b"")).startswith(marker)
    }


def find(
    file: h5py.File,
    path: Path,
    argument: str,
    given: object,
    suits: Callable[[h5py.Dataset], bool],
    likely: Callable[[h5py.Dataset], bool] = lambda dataset: True,
) -> str:
    """The path of the dataset that was `given`, or of the only one that `suits`, or that is `likely` too."""
    role, wanted = {
        "x": ("images", "numbers in 3 or 4 dimensions, or an image file in each row"),
        "y": ("labels", "numbers or names, with a row for each image"),
        "group": ("groups", "numbers or names, with a row for each image"),
    }[argument]
    if isinstance(given, str) and isinstance(file.get(given), h5py.Dataset) and suits(file[given]):
        return f"/{given.lstrip('/')}"
    datasets = _variables_in(file)
    candidates = {name: dataset for name, dataset in datasets.items() if suits(dataset)}
    candidates = {name: d for name, d in candidates.items() if likely(d)} or candidates
    if given is None and len(candidates) == 1:
        return f"/{next(iter(candidates))}"
    if given is not None:
        problem = f"{argument}={given!r} is not a dataset of {role} ({wanted}) in {path}"
    elif candidates:
        problem = f"Several datasets in {path} could be the {role}"
    else:
        problem = f"No dataset in {path} holds {role} ({wanted})"
    listed = ", ".join(f"{name} {d.shape} {d.dtype}" for name, d in (candidates or datasets).items())
    fix = f"Choose with {argument}= from" if candidates else "It has"
    elsewhere = " y= may also name a second file." * (argument == "y" and not candidates)
    raise BenchlibError(f"{problem}. {fix}: {listed or 'no datasets'}.{broken_links(file)}{elsewhere}")


class LabelDatasets:
    """Those that hold the labels of `count` images."""

    def __init__(
        self, file: h5py.File, path: Path, y: object, count: int, x: str = "", kind: str | None = None
    ) -> None:
        self._file, self._path, self._several = file, path, isinstance(y, tuple)
        datasets = {f"/{name}": d for name, d in _variables_in(file).items() if f"/{name}" != x}
        columns = {name: d for name, d in datasets.items() if d.shape and len(d) == count and d.ndim < 3}
        # Floats and strings are more often something else, so they count only if named, or as a last resort.
        whole = y is None and kind in (None, "class") and any(map(_has_whole_numbers, datasets.values()))
        single = y is None and kind != "multilabel" and any(map(_is_column_of_labels, columns.values()))
        suits = _has_whole_numbers if whole else _is_column_of_labels if single else _could_be_labels
        self.names = [
            find(
                file,
                path,
                "y",
                one,
                lambda d: suits(d) and d != file.get(x or "/"),
                lambda d: len(d) == count,
            )
            for one in (y if isinstance(y, tuple) else [y])
        ]
        guess = self.names[0]
        if whole:
            others = {name: _could_be_labels(dataset) for name, dataset in columns.items() if name != guess}
            self.names = [label_column(guess, file[guess][:count], others, path)]
        self.overruled = self.names[0] != guess
        self.others = tuple(name for name in columns if name not in self.names)
        if y is None and (broken := broken_links(file)):
            warnings.warn(f"Taking {self.names[0]} in {path} for the labels.{broken}", stacklevel=2)
        self.datasets = [file[name] for name in self.names]
        for dataset in self.datasets:
            check_filters(dataset, path)

    def read(self, count: int, kind: str | None) -> tuple[Targets, np.ndarray]:
        """Also says which rows have no target."""
        first, what = self.datasets[0], f"{', '.join(self.names)} in {self._path}"
        if any(map(_is_text, self.datasets)):
            if self._several or kind not in (None, "class"):
                raise BenchlibError(f"{what} holds names, which can only be classes. Choose numbers with y=.")
            classes, numbers = np.unique(text_of(first, count), return_inverse=True)
            return Targets.of_classes(numbers, classes.tolist()), np.zeros(count, bool)
        values = np.hstack([packing_of(d).unpack(d[:count]).reshape(count, -1) for d in self.datasets])
        targets, empty = targets_of(
            values, kind, what, [*map(posixpath.basename, self.names)] * self._several, self._several
        )
        if not self._several and targets.kind != "float":
            targets = Targets(targets.values, self._class_names(targets) or targets.classes)
        return targets, empty

    def _class_names(self, targets: Targets) -> list[str]:
        named = [
            item
            for place in dict.fromkeys((self._file[posixpath.dirname(self.names[0])], self._file["/"]))
            for name in place
            if "class" in name.lower() and isinstance(item := place.get(name), h5py.Dataset)
            if item.ndim == 1 and _is_text(item)
        ]
        if not named:
            return []
        dataset = min(named, key=lambda item: posixpath.basename(item.name) != "classes")
        names, least = text_of(dataset, len(dataset)).tolist(), len(targets.classes)
        fits = len(names) >= least if targets.kind == "class" else len(names) == least
        if not fits or len(set(names)) < len(names):
            warnings.warn(
                f"Ignoring {dataset.name} in {self._path}: it is not one name for each label from 0 to "
                f"{least - 1}.",
                stacklevel=2,
            )
            return []
        return names


def text_of(dataset: h5py.Dataset, count: int) -> np.ndarray:
    values = dataset.asstr("utf-8", "surrogateescape") if _is_text(dataset) else dataset
    return values[:count].reshape(-1).astype(object)


def groups_in(file: h5py.File, path: Path, group: str, count: int) -> np.ndarray:
    name = find(file, path, "group", group, lambda d: _is_column_of_labels(d) and len(d) == count)
    return text_of(file[name], count)
