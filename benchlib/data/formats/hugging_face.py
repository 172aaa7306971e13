"""A Hugging Face `Dataset` or `DatasetDict` with a column of images, in memory or saved to a folder."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchlib.base.digest import digest
from benchlib.base.errors import BadImage, BenchlibError, listed
from benchlib.data.annotations.cells import MASK_FILES, Annotations, FileCells
from benchlib.data.extents import Extents
from benchlib.data.formats.parquet_file import class_names_in
from benchlib.data.limits import check_sample_bytes
from benchlib.data.listing import Listing
from benchlib.data.meaning.other_splits import SourceParts
from benchlib.data.meaning.parts import Part, parts_and_siblings
from benchlib.data.options import SourceOptions
from benchlib.data.remote.address import is_url
from benchlib.data.remote.path import is_remote
from benchlib.data.samples import Samples
from benchlib.data.split_words import side_of
from benchlib.data.tables import Table
from benchlib.data.targets import Targets

ARROW = "arrow"  # the name of this format
_OF_A_DICT, _OF_A_DATASET = "dataset_dict.json", ("state.json", "dataset_info.json")


def _image_columns(dataset: Any) -> list[str]:
    return [
        name
        for name, feature in dataset.features.items()
        if isinstance(feature, sys.modules["datasets"].Image)
    ]


def is_plain_dataset(source: object) -> bool:
    """Returns True for a DatasetDict, and for a Dataset that gives PIL images, which no batch can hold."""
    library = sys.modules.get("datasets")
    if not hasattr(library, "DatasetDict") or library is None:
        return False
    if not isinstance(source, library.Dataset):
        return isinstance(source, library.DatasetDict)
    return source.format["type"] is None and any(
        source.features[name].decode for name in _image_columns(source)
    )


def is_saved_dataset(folder: Path) -> bool:
    if is_remote(folder):
        return False
    return (folder / _OF_A_DICT).is_file() or all((folder / name).is_file() for name in _OF_A_DATASET)


def _from_disk(folder: Path) -> Any:
    try:
        import datasets
    except ImportError:
        raise BenchlibError(
            f"{folder} needs Hugging Face's library. To get it: pip install datasets"
        ) from None
    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BenchlibError(f"Cannot read {folder} as a saved dataset: {error}. Save it again.") from error


class ArrowImages(Samples):
    """The images of one Dataset, each as bytes in its table or as a file that it names."""

    format, reads, channels, are_originals, shapes_differ = ARROW, "original bytes", 3, True, True

    def __init__(self, dataset: Any, path: Path, x: str, options: SourceOptions) -> None:
        self.path, self.x, self.exif, self.bits = path, x, options.exif, options.bits
        self._table, self.targets = dataset.data, Targets.unlabelled(len(dataset))
        # Shuffling or selecting leaves the table as it is, and notes the rows.
        self._rows = np.arange(len(dataset)) if dataset._indices is None else dataset._indices[0].to_numpy()
        self._files = [file["filename"] for file in dataset.cache_files]
        self.disk_bytes = self._table[x].nbytes * len(dataset) // len(self._table)
        self._fingerprint = dataset._fingerprint
        self.stamp = digest(self._fingerprint, x, self.exif, self.bits)

    def _cell(self, index: int, field: str) -> Any:
        cell = self._table[self.x][int(self._rows[index])]
        return cell[field].as_py() if cell.is_valid else None

    def encoded(self, index: int) -> bytes:
        if (data := self._cell(index, "bytes")) is None and (file := self._cell(index, "path")):
            if is_url(file):
                raise BenchlibError(
                    f"{self.name(index)} is only named by a URL. Download the dataset's images."
                )
            try:
                data = Path(file).read_bytes()
            except OSError as error:
                raise BadImage(
                    f"Cannot read {self.name(index)}: {error.strerror}. Replace or remove it."
                ) from error
        check_sample_bytes(len(data or b""), f"Row {index} of {self.path}")
        return data or b""

    def image(self, index: int) -> Image.Image:
        return self.decoded(index, self.encoded(index))

    def extents(self) -> Extents:
        return Extents(np.full(len(self), -1), 0)

    def chosen_rows(self) -> str:
        return self._fingerprint

    def key(self, index: int) -> str:
        return self._cell(index, "path") or str(self._rows[index])

    def name(self, index: int) -> str:
        file = self._cell(index, "path")
        return f"row {index} of {self.path}" + (f" ({file})" if file else "")

    def files(self) -> Iterator[str]:
        return iter(self._files)


def _listing(dataset: Any, path: Path, options: SourceOptions) -> Listing:
    import pandas as pd

    if dataset.format["type"] == "custom":
        raise BenchlibError(
            f"{path} has a transform. Give one split of it as the source, such as ds['train']."
        )
    images = _image_columns(dataset)
    chosen = [
        name for name in images if (options.x or name).lower() == name.lower() and name != options.masks
    ]
    if len(chosen) != 1:
        raise BenchlibError(
            f"Cannot tell the images in {path}. Choose with x= from: {listed(images) or 'none'}."
        )
    if not len(dataset):
        raise BenchlibError(f"{path} has no rows.")
    samples, others = ArrowImages(dataset, path, chosen[0], options), dataset.remove_columns(images)
    frame = (
        others.with_format("arrow")[:].to_pandas(ignore_metadata=True)
        if others.column_names
        else pd.DataFrame()
    )
    columns = Table(frame.reindex(range(len(dataset))), str(path)).columns(
        class_names=class_names_in(others.features.arrow_schema)
    )

    def masks_in(column: str) -> Annotations | None:
        return (
            Annotations(MASK_FILES, FileCells(ArrowImages(dataset, path, column, options)))
            if column in images
            else None
        )

    return Listing(samples, columns, options.y, masks_in=masks_in)


def dataset_parts(given: Any, path: Path) -> SourceParts:
    """Returns the splits of the dataset that was `given`, or else of the one that is saved at `path`."""
    source = _from_disk(path) if given is None else given
    known: Mapping[Path, Any] = {path: source}
    own: Sequence[Part] = [Part(path)]
    beside: Sequence[Part] = ()
    if isinstance(source, dict):
        known = {path / str(name): dataset for name, dataset in source.items()}
        own = [Part(split, side_of(split.name)) for split in known]
    elif given is None:
        own, beside = parts_and_siblings([path], path, are_files=False)
    if not own:
        raise BenchlibError(f"{path} has no splits.")

    def list_one(paths: Sequence[Path], options: SourceOptions) -> Listing:
        return _listing(known[paths[0]] if paths[0] in known else _from_disk(paths[0]), paths[0], options)

    return SourceParts(path, own, beside, list_one, list_one)
