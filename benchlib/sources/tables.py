"""Tables as people save them: CSV, TSV, Parquet, JSON lines, or a DataFrame."""

import csv
import re
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from benchlib.errors import BenchlibError
from benchlib.sources.local_files import open_bytes

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".parquet")
_SEPARATORS = "\t;,|"
_FIRST_LINES = 60
_NO_VALUE = ("", "na", "nan", "n/a", "#n/a", "null", "none")  # in a column of numbers
_NUMBER = r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?"


def is_frame(source: object) -> bool:
    return hasattr(source, "iloc") and hasattr(source, "columns")


def is_table(source: Any) -> bool:
    return is_frame(source) or source.suffix.lower() in SUFFIXES


def _plain(name: object) -> str:
    return str(name).strip().casefold()


@dataclass(frozen=True)
class Table:
    frame: "pd.DataFrame"  # whose index numbers the rows as their owner would
    where: str
    decimal_comma: bool = False

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def columns(self) -> list[str]:
        """Without the one that pandas writes its index into."""
        return [name for name in self.frame.columns if not re.fullmatch(r"|Unnamed: \d+", name)]

    def row(self, position: int) -> str:
        return f"row {self.frame.index[position]} of {self.where}"

    def take(self, rows: np.ndarray) -> "Table":
        return replace(self, frame=self.frame[rows])

    def unclear(self, problem: str, argument: str) -> NoReturn:
        raise BenchlibError(
            f"{problem} in {self.where}. Choose with {argument}= from: {', '.join(self.columns)}."
        )

    def has(self, given: object) -> bool:
        return _plain(given) in map(_plain, self.columns)

    def column(self, argument: str, given: object) -> str:
        """Its name as the table spells it."""
        found = [name for name in self.columns if name == str(given)]
        found = found or [name for name in self.columns if _plain(name) == _plain(given)]
        if len(found) != 1 or f"{found[0]}.1" in self.columns:  # as pandas renames a second one
            self.unclear(f"{'Several columns are' if found else 'No column is'} called {given!r}", argument)
        return found[0]

    def text(self, name: str) -> "pd.Series":
        column = self.frame[name]
        if column.dtype.kind == "f" and (column.dropna() % 1 == 0).all():  # ids that pandas made floats of
            column = column.astype("Int64")
        return column.astype("string").fillna("").str.strip()

    def parsed(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Its numbers, with NaN for other cells, and which cells hold text that is no number."""
        import pandas as pd

        if self.frame[name].dtype.kind in "biuf":
            return self.frame[name].to_numpy(np.float64, na_value=np.nan), np.zeros(len(self), bool)
        codes, cells = pd.factorize(self.text(name))
        cells = pd.Series(cells).str.lower().str.replace("\u2212", "-").replace({"true": "1", "false": "0"})
        commas = cells[cells.str.contains(",", regex=False)]
        if len(commas) and commas.str.fullmatch(_NUMBER).all():
            if not self.decimal_comma and commas.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
                raise BenchlibError(
                    f"In the column {name} of {self.where}, the comma in {commas.iloc[0]} may mark decimals "
                    "or "
                    "thousands. Save it with decimal points, and no other commas."
                )
            cells = cells.str.replace(",", ".")
        numbers = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        return numbers[codes], (np.isnan(numbers) & ~cells.isin(_NO_VALUE).to_numpy())[codes]

    def numbers(self, name: str, remedy: str = "") -> np.ndarray:
        """NaN for an empty cell."""
        numbers, is_text = self.parsed(name)
        if is_text.any():
            first = int(is_text.argmax())
            raise BenchlibError(
                f"The {name} in {self.row(first)} is {self.frame[name].iloc[first]!r}, which is no number. "
                f"Mend it{remedy}."
            )
        return numbers


def _header_in(lines: list[str], path: Path) -> tuple[str, int]:
    """The separator that gives the most lines one width, and the first such line that is no title."""
    found = [(0, "\t" if path.suffix.lower() == ".tsv" else ",", 1, [[line.strip()] for line in lines])]
    for separator in _SEPARATORS:
        rows = [next(csv.reader([line], delimiter=separator), []) for line in lines]
        widths = Counter(len(row) for row in rows if any(row))
        found += [(n, separator, width, rows) for width, n in widths.most_common(1) if width > 1]
    _, separator, width, rows = max(found, key=lambda candidate: candidate[0])
    named = [sum(bool(cell.strip()) for cell in row) for row in rows]
    least = max(min(2, width), width - 1) if width > 2 or width in named else 1
    headers = [n for n, row in enumerate(rows) if named[n] >= least and not row[0].startswith("# ")]
    header = next((n for n in headers if len(rows[n]) == width), next(iter(headers), None))
    if header is None:
        header = next((n for n, count in enumerate(named) if count > 1), 0)
    cells = [cell.strip() for cell in rows[header] if cell.strip()] if rows else []
    if all(re.fullmatch(rf"({_NUMBER}\s*)+", cell) for cell in cells):
        raise BenchlibError(f"{path} has no header, or no rows. Start it with a line that names the columns.")
    return separator, header


def _read_text(path: Path) -> Table:
    import pandas as pd

    with path.open(encoding="utf-8-sig") as file:
        separator, header = _header_in(list(islice(file, _FIRST_LINES)), path)
    strict = warnings.catch_warnings(action="error", category=pd.errors.ParserWarning)  # of dropped cells
    with strict, open_bytes(path, in_order=True) as data:
        frame = pd.read_csv(
            data,
            sep=separator,
            skiprows=header,
            dtype="string",
            encoding="utf-8-sig",
            index_col=False,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=separator != "\t",
        )
    frame.index += header + 2
    return Table(frame, str(path), decimal_comma=separator == ";")


def _read_file(path: Path) -> Table:
    import pandas as pd

    suffix = path.suffix.lower()
    if suffix not in (".parquet", ".jsonl", ".ndjson"):
        return _read_text(path)
    options: dict[str, Any] = {"dtype": False, "convert_dates": False, "precise_float": True}
    with open_bytes(path) as file:
        frame = (
            pd.read_parquet(file)
            if suffix == ".parquet"
            else pd.read_json(file, lines=True, encoding="utf-8-sig", **options)
        )
    frame = frame.reset_index(drop=frame.index.name is None)
    return Table(frame.set_axis(frame.index + 1), str(path))


def read_table(source: "Path | pd.DataFrame") -> Table:
    """Without its empty rows."""
    import pandas as pd

    try:
        table = Table(source, "the DataFrame") if is_frame(source) else _read_file(source)
    except UnicodeDecodeError as error:
        raise BenchlibError(f"Cannot read {source}: it is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, csv.Error, pd.errors.ParserWarning) as error:
        cause = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
        raise BenchlibError(f"Cannot read {source} as a table: {cause}. Check it.") from error
    frame = table.frame.rename(columns=lambda name: str(name).strip())
    if frame.columns.duplicated().any():
        raise BenchlibError(f"Two columns of {table.where} have one name. Rename one.")
    filled = np.zeros(len(frame), bool)
    for _, column in frame.items():
        if not filled.all():
            filled |= (column.astype("string").fillna("").str.strip() != "").to_numpy(bool)
    if not filled.any():
        raise BenchlibError(f"{table.where} has no rows.")
    return replace(table, frame=frame if filled.all() else frame[filled])
