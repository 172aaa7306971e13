"""The data of sampling.ipynb as HDF5, whatever it came as."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.data.formats.location import as_path
from benchlib.data.precision import Precision
from benchlib.data.samples import file_stamp
from benchlib.data.tables import read_table
from benchlib.regression.table_columns import TableColumns, other_columns


def _generated() -> tuple[np.ndarray, np.ndarray]:
    """Returns inputs, and a target with a long right tail that they explain up to noise."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((20_000, 8))
    signal = 0.8 * inputs[:, 0] + 0.5 * np.sin(2 * inputs[:, 1]) + 0.4 * inputs[:, 2] * inputs[:, 3]
    return inputs.astype(np.float32), 10 * np.logaddexp(
        0, 2 * (signal + 0.6 * rng.standard_normal(len(signal))) - 1
    )


def _table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        for number, line in enumerate(lines, 1):
            cells = [cell.strip() for cell in line.partition("#")[0].split("\t")]
            if any(cells) and not all(cells[: -1 if "#" in line else None]):  # it would shift the columns
                raise ValueError(f"line {number} has an empty cell in column {cells.index('') + 1}")
        table = np.loadtxt(lines, ndmin=2)
        if table.shape[1] < 2:
            raise ValueError("it has fewer than two columns")
    except (OSError, ValueError) as error:
        raise BenchlibError(
            f"Cannot read {path}: {error}. Give an HDF5 file, a table with a header, or plain numbers "
            "separated by white space with the target last."
        ) from error
    return table[:, :-1], table[:, -1]


def _has_header(path: Path) -> bool:
    if path.suffix.lower() in (".parquet", ".jsonl", ".ndjson"):
        return True
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        first = next((text for line in file if (text := line.partition("#")[0].strip())), "")
        return bool(re.search(r"[^\s\d.,;eE+-]", re.sub(r"(?i)\b(nan|inf)\b", "", first)))
    return False


def _named_columns(path: Path, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the inputs and the target. By default those are the last column, and all others."""
    table = read_table(path)
    if y is None:
        y = table.names[-1]
        if y.lower() != "y" and table.columns().has("y"):
            raise BenchlibError(
                f"The target of {path} could be its column y, or its last column, {y}. Say which with y."
            )
    if x is None:
        x = other_columns(table, y)
    inputs, targets = (
        TableColumns(*named, [table], Precision("float64")).read_all(np.dtype(float))
        for named in (("x", x), ("y", y))
    )
    return inputs, targets


def as_hdf5(file: str, x: Any, y: Any) -> tuple[Path, dict[str, Any]]:
    """Returns an HDF5 file of the data, and its datasets as `x` and `y`. A table is converted once."""
    path = None if file == "demo" else as_path("file", file)
    if path and h5py.is_hdf5(path):
        return path, {"x": x or "X", "y": y or "Y"}
    named = path is not None and _has_header(path)

    def build(dest: Path) -> None:
        inputs, targets = _generated() if not path else _named_columns(path, x, y) if named else _table(path)
        with h5py.File(dest, "w") as stored:
            stored["X"], stored["Y"] = inputs, targets

    if path and not path.is_file():
        raise BenchlibError(f"Cannot read {path}: it is no file. Check the path.")
    name = f"{digest(file_stamp(path), x, y)}/{path.stem}.h5" if path else "demo.h5"
    columns = {"x": "X", "y": "Y"} if named else {"x": x or "X", "y": y or "Y"}
    return derived(cache_dir("tables") / name, build).path, columns
