"""Tables as people save them: CSV, TSV, Parquet, JSON lines, or a DataFrame."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from benchlib.base.errors import BenchlibError, excerpt
from benchlib.data.columns import NUMBER, Column, Columns
from benchlib.data.limits import MOST_LINE_CHARACTERS
from benchlib.data.local_files import open_bytes
from benchlib.data.parquet_sizes import check_columns

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".parquet")
_SEPARATORS = "\t;,|"
_FIRST_LINES = 60
_LONGEST_PROBED_LINE = 100_000
_SURPLUS = "\0"  # the name of a column beyond the header


def is_frame(source: object) -> bool:
    return hasattr(source, "iloc") and hasattr(source, "columns")


def is_table(source: Any) -> bool:
    return is_frame(source) or source.suffix.lower() in SUFFIXES


def _as_strings(cells: "pd.Series") -> "pd.Series":
    import pandas as pd

    if cells.dtype.kind == "f" and (cells.dropna() % 1 == 0).all():  # ids that pandas made floats of
        cells = cells.astype("Int64")
    # Arrow's strings are quicker, but cannot hold a file name that is not UTF-8.
    kind = pd.StringDtype("python") if cells.dtype == object else "string"
    return cells.astype(kind).fillna("").str.strip()


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple | np.ndarray)


@dataclass(frozen=True)
class Table:
    frame: "pd.DataFrame"  # whose index numbers the rows as their owner would
    where: str
    decimal_comma: bool = False
    is_untyped: bool = False

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        """The columns, without the one that pandas writes its index into."""
        return self.without_index(self.frame.columns)

    @staticmethod
    def without_index(names: Iterable[str]) -> list[str]:
        return [name for name in names if not re.fullmatch(r"|Unnamed: \d+", name)]

    def row(self, position: int) -> str:
        return f"row {self.frame.index[position]} of {self.where}"

    def text(self, name: str) -> "pd.Series":
        return _as_strings(self.frame[name])

    def column(self, name: str, class_names: Sequence[str] = (), kind: str | None = None) -> Column:
        cells = self.frame[name]
        if cells.dtype.kind in "iuf":
            whole = cells.dtype.kind != "f" and not cells.hasnans
            values = cells.to_numpy(np.int64) if whole else cells.to_numpy(np.float64, na_value=np.nan)
            return Column(name, values, None, class_names, kind)
        if cells.dtype == object and any(map(_is_list, cells)):
            lists = np.fromiter((cell if _is_list(cell) else None for cell in cells), object, len(cells))
            return Column(name, lists, None, class_names, kind)
        if cells.dtype == object:  # pandas would take names that are not UTF-8 for equal
            return replace(Column.of_texts(name, self.text(name)), class_names=class_names, kind=kind)
        values, texts = self.text(name).factorize()
        return Column(name, values, texts.tolist(), class_names, kind, self.decimal_comma, self.is_untyped)

    def columns(
        self,
        without: Collection[str] = (),
        class_names: Mapping[str, Sequence[str]] | None = None,
        kinds: Mapping[str, str] | None = None,
    ) -> Columns:
        """Returns its columns for a listing. `class_names` and `kinds` are what the file says of some."""
        names, class_names, kinds = (
            [n for n in self.names if n not in without],
            class_names or {},
            kinds or {},
        )
        readers = {
            name: partial(self.column, name, class_names.get(name, ()), kinds.get(name)) for name in names
        }
        firsts = {name: self.frame[name].iloc[0] for name in names}
        texts = {
            name: cell if isinstance(cell, str) else ""
            for name, cell in firsts.items()
            if self.frame[name].dtype.kind not in "iufb"
        }
        return Columns(
            self.where,
            readers,
            texts,
            [name for name in names if class_names.get(name)],
            self.row,
            of_images={name: partial(self.column, name) for name in without},
        )


def _cells_in(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_PROBED_LINE]], delimiter=separator), [])


def _is_numbers(cell: str) -> bool:
    return all(re.fullmatch(NUMBER, word) for word in cell.split())


def _header_in(lines: list[str], path: Path) -> tuple[str, int]:
    """Returns the separator that gives the most lines one width, and the first such line that is no title."""
    found = [(0, "\t" if path.suffix.lower() == ".tsv" else ",", 1, [[line.strip()] for line in lines])]
    for separator in _SEPARATORS:
        rows = [_cells_in(line, separator) for line in lines]
        widths = Counter(len(row) for row in rows if any(row))
        found += [(n, separator, width, rows) for width, n in widths.most_common(1) if width > 1]
    _, separator, width, rows = max(found, key=lambda candidate: candidate[0])
    # Some programs end each row, or only the header, with a separator.
    filled = max(
        (
            len(row) - row[::-1].index(next(filter(str.strip, row[::-1])))
            for row in rows
            if any(map(str.strip, row))
        ),
        default=1,
    )
    width = min(width, filled)
    named = [sum(bool(cell.strip()) for cell in row) for row in rows]
    least = max(min(2, width), width - 1) if width > 2 or width in named else 1
    headers = [n for n, row in enumerate(rows) if named[n] >= least and not row[0].startswith("# ")]
    fitting = (n for n in headers if named[n] <= width <= len(rows[n]))
    header = next(fitting, next(iter(headers), None))
    if header is None:
        header = next((n for n, count in enumerate(named) if count > 1), 0)
    cells = [cell.strip() for cell in rows[header] if cell.strip()] if rows else []
    if all(map(_is_numbers, cells)):
        raise BenchlibError(f"{path} has no header, or no rows. Start it with a line that names the columns.")
    return separator, header


def _refuse_swallowed_rows(table: Table, separator: str) -> None:
    """Refuses a table with a stray quote.

    A quote that is never closed on its line makes one cell of the rows up to the next quote.
    """
    for name in table.frame.columns:
        cells = table.frame[name]
        for position in np.flatnonzero(
            cells.str.contains("\n", regex=False).to_numpy(bool, na_value=False)
        ).tolist():
            for line in cells.iloc[position].splitlines()[1:]:
                parts = line.split(separator)
                is_a_row = len(parts) > list(table.frame.columns).index(name) and len(parts) > 1
                if is_a_row and len(parts) <= table.frame.shape[1] and " " not in parts[0] + parts[1][:1]:
                    raise BenchlibError(
                        f"The {name} in {table.row(position)} opens a quote that takes in later rows, "
                        f"such as {excerpt(line)}. Close that quote, or remove it."
                    )


def _next_line(file: IO[str]) -> str:
    if len(line := file.readline(MOST_LINE_CHARACTERS + 1)) > MOST_LINE_CHARACTERS:
        raise ValueError(f"a line is over the limit of {MOST_LINE_CHARACTERS:,} characters")
    return line


def _read_text(path: Path) -> Table:
    import pandas as pd

    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(iter(partial(_next_line, file), ""), _FIRST_LINES))
    separator, header = _header_in(lines, path)
    options: dict[str, Any] = {
        "sep": separator,
        "dtype": "string",
        "encoding": "utf-8-sig",
        "index_col": False,
        "keep_default_na": False,
        "skip_blank_lines": False,
        "skipinitialspace": separator != "\t",
    }
    names = list(pd.read_csv(io.StringIO("".join(lines[header:])), nrows=0, **options).columns)
    strict = warnings.catch_warnings(action="error", category=pd.errors.ParserWarning)  # of dropped cells
    with strict, open_bytes(path, in_order=True) as data:
        frame = pd.read_csv(data, skiprows=header + 1, names=[*names, _SURPLUS], **options)
    frame.index += header + 2
    if (too_long := (frame.pop(_SURPLUS).fillna("").str.strip() != "").to_numpy(bool)).any():
        raise ValueError(f"line {frame.index[too_long.argmax()]} has more cells than the header")
    table = Table(frame, str(path), decimal_comma=separator == ";", is_untyped=True)
    _refuse_swallowed_rows(table, separator)
    return table


def _with_paths(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Returns the table with plain paths.

    Hugging Face keeps an image's path in a struct, beside bytes that may be absent.
    """
    for name in frame.columns:
        first = frame[name].iloc[0] if len(frame) else None
        if isinstance(first, dict) and "path" in first and not first.get("bytes"):
            frame[name] = [cell and cell.get("path") for cell in frame[name]]
    return frame


def _read_file(path: Path) -> Table:
    import pandas as pd

    suffix = path.suffix.lower()
    if suffix not in (".parquet", ".jsonl", ".ndjson"):
        return _read_text(path)
    options: dict[str, Any] = {"dtype": False, "convert_dates": False, "precise_float": True}
    with open_bytes(path) as file:
        if suffix == ".parquet":
            import pyarrow.parquet

            check_columns(file, pyarrow.parquet.read_metadata(file), path)
            frame = pd.read_parquet(file)
        else:
            frame = pd.read_json(file, lines=True, encoding="utf-8-sig", **options)
    frame = _with_paths(frame).reset_index(drop=frame.index.name is None)
    return Table(frame.set_axis(frame.index + 1), str(path))


def read_table(source: "Path | pd.DataFrame") -> Table:
    """Reads a table, without its empty rows."""
    import pandas as pd

    try:
        table = Table(source, "the DataFrame") if is_frame(source) else _read_file(source)
    except UnicodeDecodeError as error:
        raise BenchlibError(f"Cannot read {source}: it is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError, csv.Error, pd.errors.ParserWarning) as error:
        cause = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
        raise BenchlibError(f"Cannot read {source} as a table: {cause}. Check it.") from error
    frame = table.frame.rename(columns=lambda name: str(name).strip())
    if frame.columns.duplicated().any():
        raise BenchlibError(f"Two columns of {table.where} have one name. Rename one.")
    filled = np.zeros(len(frame), bool)
    for _, column in frame.items():
        if not filled.all():
            filled |= (_as_strings(column) != "").to_numpy(bool)
    if not filled.any():
        raise BenchlibError(f"{table.where} has no rows.")
    return replace(table, frame=frame if filled.all() else frame[filled])
