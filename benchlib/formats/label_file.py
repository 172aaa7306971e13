"""Labels in a second file: HDF5, `.npy` or a table, with a row for each image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchlib.errors import BenchlibError
from benchlib.formats.hdf5.file import is_hdf5, open_file, reading
from benchlib.formats.hdf5.labels import LabelDatasets, groups_in
from benchlib.sources import tables
from benchlib.sources.local_files import open_bytes
from benchlib.sources.options import SourceOptions
from benchlib.sources.remote.address import is_url
from benchlib.sources.table_targets import target_columns, targets_in
from benchlib.sources.targets import Targets, targets_of

_SUFFIXES = (".h5", ".hdf5", ".nc", ".npy", *tables.SUFFIXES)


@dataclass(frozen=True)
class LabelFile:
    path: Path
    column: str | None

    @classmethod
    def named_by(cls, y: object, beside: Path) -> "LabelFile | None":
        """`y` may be "labels.h5", or "labels.h5:dataset". It may lie beside the images."""
        text = y if isinstance(y, str) else ""
        if is_url(text) and not text.startswith(beside.anchor):
            raise BenchlibError("y is a URL in another bucket than the images. Download that file.")
        for name, column in ((text, None), text.rpartition(":")[::2]):
            if name.lower().endswith(_SUFFIXES):
                places = Path(name).expanduser().absolute(), beside.parent / name
                if not (found := [path for path in places if path.is_file()]):
                    raise BenchlibError(
                        f"y={y!r} names a file that is not here, or beside {beside}. Check the path."
                    )
                return cls(found[0], column)
        return None

    def _check_length(self, rows: int, count: int) -> None:
        if rows != count:
            raise BenchlibError(f"{self.path} has {rows:,} labels, but there are {count:,} images. Check y.")

    def _of_npy(self, options: SourceOptions, count: int) -> tuple[Targets, np.ndarray]:
        try:
            with open_bytes(self.path) as file:
                values = np.atleast_1d(np.load(file, allow_pickle=False))
        except (ValueError, EOFError, OSError) as error:
            raise BenchlibError(f"Cannot read {self.path}: {error}. Save it as numbers or text.") from error
        self._check_length(len(values), count)
        if options.group or self.column:
            raise BenchlibError(f"{self.path} has no columns to choose from. Keep the labels in a table.")
        if values.dtype.kind in "US" and values.size == count and options.target in (None, "class"):
            names = np.char.decode(values, errors="surrogateescape") if values.dtype.kind == "S" else values
            classes, numbers = np.unique(names.reshape(-1), return_inverse=True)
            return Targets.of_classes(numbers, classes.tolist()), np.zeros(count, bool)
        if values.dtype.kind not in "biuf":
            raise BenchlibError(
                f"{self.path} holds {values.dtype}, shaped {values.shape}. Save it as numbers."
            )
        return targets_of(values, options.target, str(self.path))

    def read(self, options: SourceOptions, count: int) -> tuple[Targets, np.ndarray, np.ndarray | None]:
        """The targets, which rows have none, and the groups if they are asked for and it has them."""
        if self.path.suffix.lower() == ".npy":
            return *self._of_npy(options, count), None
        if not is_hdf5(self.path):
            self._check_length(len(table := tables.read_table(self.path)), count)
            group = table.column("group", options.group) if table.has(options.group) else None
            found = targets_in(table, target_columns(table, self.column, [group or ""]), options.target)
            return *found, table.text(group).to_numpy(object) if group else None
        with reading(self.path), open_file(self.path) as file:
            labels = LabelDatasets(file, self.path, self.column, count, kind=options.target)
            self._check_length(len(labels.datasets[0]), count)
            groups = (
                groups_in(file, self.path, options.group, count)
                if options.group and options.group in file
                else None
            )
            return *labels.read(count, options.target), groups
