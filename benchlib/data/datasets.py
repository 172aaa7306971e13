"""A PyTorch Dataset as a source. An ImageFolder is read from its files, and any other runs as it is."""

import os
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.data.image_files import ImageFiles
from benchlib.data.samples import Samples
from benchlib.data.tables import is_frame
from benchlib.data.targets import Targets
from benchlib.order.spread import spread

OPAQUE = "dataset"  # the format of a Dataset that can only be asked for its items
_ROWS_COMPARED, _CELLS_COMPARED = 500, 8


def is_dataset(source: object) -> bool:
    if isinstance(source, str | os.PathLike | list | tuple) or is_frame(source):
        return False
    from torch.utils.data import Dataset

    builtin = isinstance(source, bytes | list | tuple | dict | np.ndarray)
    return isinstance(source, Dataset) or (
        hasattr(source, "__getitem__") and hasattr(source, "__len__") and not builtin
    )


def is_stream(dataset: object) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(dataset, IterableDataset)


def _works_like(dataset: object, kind: type) -> bool:
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None)
        for name in ("__getitem__", "__getitems__", "__len__")
    )


def within_subsets(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Returns the dataset inside any Subsets, and which of its samples they leave."""
    from torch.utils.data import Subset

    chosen = None
    while _works_like(dataset, Subset):
        indices = np.asarray(dataset.indices, np.int64)
        dataset, chosen = dataset.dataset, indices if chosen is None else indices[chosen]
    return dataset, chosen


def image_folder_in(dataset: Any) -> Any:
    """Returns the ImageFolder in a Dataset, if reading its files gives what it would give itself."""
    from torchvision.datasets import folder

    inner, _ = within_subsets(dataset)
    plain = _works_like(inner, folder.DatasetFolder) and inner.loader in (
        folder.default_loader,
        folder.pil_loader,
    )
    return inner if plain and all(isinstance(label, Integral) for _, label in inner.samples) else None


def _check_not_empty(dataset: Any) -> None:
    if not is_stream(dataset) and not len(dataset):
        raise BenchlibError(f"This {type(dataset).__name__} has no samples.")


def files_of(dataset: Any, exif: bool) -> ImageFiles:
    _check_not_empty(dataset)
    inner, chosen = within_subsets(dataset)
    samples = inner.samples if chosen is None else [inner.samples[index] for index in chosen.tolist()]
    given, root = os.path.join(inner.root, ""), Path(inner.root).absolute()

    def below_root(path: str) -> str:
        return path[len(given) :] if path.startswith(given) else os.path.abspath(path)

    targets = Targets.of_classes([label for _, label in samples], inner.classes)
    return ImageFiles.named(root, [below_root(os.fspath(path)) for path, _ in samples], targets, exif=exif)


def _targets_of(dataset: Any) -> np.ndarray | None:
    """Returns a Dataset's targets, if it keeps them where torchvision's datasets do."""
    inner, chosen = within_subsets(dataset)
    for name in ("targets", "labels"):
        found = getattr(inner, name, None)
        if hasattr(found, "__len__") and not is_stream(inner) and len(found) == len(inner):  # type: ignore[arg-type]
            try:
                values = np.asarray(found)
            except (TypeError, ValueError):  # as boxes, whose number varies
                continue
            if values.dtype.kind in "iuf":
                return values if chosen is None else values[chosen]
    return None


def _lists_of_samples(dataset: Any) -> list[Any]:
    """Returns plain values that tell one fold of a Dataset from another, as far as they can be seen."""
    inner, chosen = within_subsets(dataset)
    found: list[Any] = [chosen]
    for value in getattr(inner, "__dict__", {}).values():
        has_rows = is_frame(value) or hasattr(value, "iloc") or isinstance(value, list | tuple | np.ndarray)
        if has_rows and getattr(value, "shape", True) != () and len(value) == len(inner):
            some = spread(len(value), _ROWS_COMPARED).tolist()
            rows = (
                value.iloc[some].to_numpy().tolist() if hasattr(value, "iloc") else [value[n] for n in some]
            )
            found += [*chain(*map(_plain_cells, rows))]
    return found


def _plain_cells(row: Any) -> list[Any]:
    cells = row.values() if isinstance(row, dict) else row if isinstance(row, list | tuple) else [row]
    return [
        int(cell) if isinstance(cell, Integral) else os.path.basename(cell)
        for cell in islice(cells, _CELLS_COMPARED)
        if isinstance(cell, Integral | str | Path)
    ]


class Opaque(Samples):
    format, reads, channels, disk_bytes, stamp = OPAQUE, "its own data", 3, 0, ""

    def __init__(self, dataset: Any) -> None:
        _check_not_empty(dataset)
        self.dataset, self.path, values = dataset, Path(type(dataset).__name__), _targets_of(dataset)
        self.has_targets = values is not None
        if values is None:
            values = np.zeros(0 if is_stream(dataset) else len(dataset), np.int64)
        classes = getattr(within_subsets(dataset)[0], "classes", None) if values.dtype.kind != "f" else None
        self.targets = Targets(values, list(classes or ()))
        self.digest = None if is_stream(dataset) else digest(values, *_lists_of_samples(dataset))

    def image(self, index: int) -> NoReturn:
        raise BenchlibError(
            f"This {self.path} reads its own data, so its images cannot be converted or shown. "
            "Give it to load, verify, diagnose or recommend, or give its folder or table."
        )

    encoded = image
