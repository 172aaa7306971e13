"""Labels in a second file: HDF5, `.npy` or a table, with a row for each image."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data import tables
from benchlib.data.columns import Column, Columns
from benchlib.data.formats.hdf5.columns import columns_in
from benchlib.data.formats.hdf5.file import Handle, is_hdf5, reading
from benchlib.data.formats.hdf5.links import refuse_outside_files
from benchlib.data.listing import Listing
from benchlib.data.local_files import open_bytes
from benchlib.data.options import SourceOptions
from benchlib.data.remote.address import is_url
from benchlib.data.remote.path import is_remote
from benchlib.data.samples import Samples

_SUFFIXES = (".h5", ".hdf5", ".nc", ".npy", *tables.SUFFIXES)


@dataclass(frozen=True)
class LabelFile:
    path: Path
    column: str | None

    @classmethod
    def named_by(cls, y: object, beside: Path) -> "LabelFile | None":
        """Returns the file of labels that `y` names, if it does.

        `y` may be "labels.h5", or "labels.h5:dataset". It may lie beside the images.
        """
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

    def _of_npy(self, count: int) -> Columns:
        try:
            with open_bytes(self.path) as file:
                values = np.atleast_1d(np.load(file, allow_pickle=False))
        except (ValueError, EOFError, OSError) as error:
            raise BenchlibError(f"Cannot read {self.path}: {error}. Save it as numbers or text.") from error
        self._check_length(len(values), count)
        if self.column:
            raise BenchlibError(f"{self.path} has no columns to choose from. Keep the labels in a table.")
        if values.dtype.kind in "US" and values.size == count:
            names = np.char.decode(values, errors="surrogateescape") if values.dtype.kind == "S" else values
            return Columns.of(self.path, Column.of_texts(self.path.stem, names.reshape(-1).tolist()))
        if values.dtype.kind not in "biuf":
            raise BenchlibError(
                f"{self.path} holds {values.dtype}, shaped {values.shape}. Save it as numbers."
            )
        return Columns.of(self.path, Column(self.path.stem, values))

    def listing(self, samples: Samples, options: SourceOptions) -> Listing:
        """Returns those samples with this file's columns."""
        if self.path.suffix.lower() == ".npy":
            return Listing(samples, self._of_npy(len(samples)), self.path.stem)
        if not is_hdf5(self.path):
            self._check_length(len(table := tables.read_table(self.path)), len(samples))
            return Listing(samples, table.columns(), self.column)
        with reading(self.path), closing(Handle(self.path)) as handle:
            if not (options.allow_outside or is_remote(self.path)):
                refuse_outside_files(handle.file, self.path)
            named = [name for name in (self.column, options.group) if name and name in handle.file]
            columns = columns_in(handle, len(samples), "", named, {})
        return Listing(samples, columns, self.column)
