"""What a source says about each sample beside its image: the columns of a table, a shard or a file."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NoReturn

import numpy as np

from benchlib.base.errors import BenchlibError, excerpt, listed

NUMBER = r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_NO_VALUE = ("", "na", "nan", "n/a", "#n/a", "null", "none")  # in a column of numbers
_TRUTHS = {"true": "1", "false": "0"}
_COMMA_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(\.\d+)?")
_POINT_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+,\d+")


def _without_thin_separators(text: str) -> str:
    """Spreadsheets in France and Switzerland group thousands with fixed spaces and with apostrophes."""
    return re.sub(r"(?<=\d)[\xa0\u2009\u202f'\u2019](?=\d{3}(?!\d))", "", text)


def _number_or_nan(text: str) -> float:
    try:
        return float(text) if "_" not in text else np.nan
    except ValueError:
        return np.nan


@dataclass(frozen=True, eq=False)
class Column:
    """One value for each sample: a number, a row of numbers, a text or a list."""

    name: str
    values: np.ndarray  # numbers shaped (N,) or (N, k), indices into `texts`, or objects that are lists
    texts: list[str] | None = None  # the distinct ones, where "" is an empty cell
    class_names: Sequence[str] = ()  # that the file stores for the numbers, or for the k places of a row
    kind: str | None = None  # of target, where the file says so
    decimal_comma: bool = False
    is_untyped: bool = False  # True in a text file, where numbers are text too

    @classmethod
    def of_texts(cls, name: str, cells: Iterable[str]) -> "Column":
        places: dict[str, int] = {}
        values = np.array([places.setdefault(cell.strip(), len(places)) for cell in cells], np.int64)
        return cls(name, values, list(places))

    @property
    def holds_lists(self) -> bool:
        return self.values.dtype == object

    def as_text(self) -> "Column":
        """Returns this column with its numbers written out. Whole ones get no decimal point."""
        if self.texts is not None:
            return self
        if self.holds_lists or self.values.ndim > 1:
            raise BenchlibError(f"{self.name} has several values for each sample. Choose another column.")
        distinct, values = np.unique(self.values, return_inverse=True)
        texts = ["" if n != n else str(int(n) if n % 1 == 0 else n) for n in distinct.tolist()]
        return Column(self.name, values, texts)

    def text_of_each(self) -> np.ndarray:
        column = self.as_text()
        return np.array(column.texts, object)[column.values]

    def cells(self) -> np.ndarray:
        """Returns each sample's value. Untyped text gives numbers if it can, unless they look like ids."""
        if self.texts is None:
            return self.values
        is_ids = any(re.match(r"0\d|\d{16}", text) for text in self.texts)
        if not self.is_untyped or is_ids or self.parsed[1].any() or np.isnan(self.parsed[0]).all():
            return self.text_of_each()
        are_whole = all(re.fullmatch(r"[-+]?\d+", text) for text in self.texts)
        return self.parsed[0].astype(np.int64) if are_whole else self.parsed[0]

    def _with_decimal_points(self, texts: list[str]) -> list[str]:
        with_commas = [text for text in texts if "," in text]
        if not with_commas:
            return texts
        thousands = [_COMMA_THOUSANDS.fullmatch(text) for text in with_commas]
        if all(thousands) and any(found[1] or found[0].count(",") > 1 for found in thousands if found):
            return [text.replace(",", "") for text in texts]
        if any(map(_POINT_THOUSANDS.fullmatch, with_commas)):
            return [text.replace(".", "").replace(",", ".") for text in texts]
        if not all(re.fullmatch(NUMBER, text) for text in with_commas):
            return texts
        if all(thousands) and not self.decimal_comma:
            raise BenchlibError(
                f"In the column {self.name}, the comma in {with_commas[0]} may mark decimals or thousands. "
                "Save it with decimal points, and no other commas."
            )
        return [text.replace(",", ".") for text in texts]

    @cached_property
    def parsed(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cell as a number or NaN, and whether it holds text that is no number."""
        if self.texts is None:
            return self.values, np.zeros(len(self.values), bool)
        texts = [_TRUTHS.get(lower := text.lower(), lower).replace("\u2212", "-") for text in self.texts]
        texts = [
            text if text.isascii() and "'" not in text else _without_thin_separators(text) for text in texts
        ]
        numbers = np.array([_number_or_nan(text) for text in self._with_decimal_points(texts)], np.float64)
        is_text = np.isnan(numbers)
        is_text[is_text] = [texts[place] not in _NO_VALUE for place in np.flatnonzero(is_text)]
        return numbers[self.values], is_text[self.values]


def _plain(name: object) -> str:
    return str(name).strip().strip("/").casefold()


@dataclass(frozen=True, eq=False)
class Columns:
    """The columns of a listing, each read when it is first asked for."""

    where: str
    readers: Mapping[str, Callable[[], Column]] = field(default_factory=dict)
    first_texts: Mapping[str, str] = field(default_factory=dict)  # the first cell of each column of text
    with_class_names: Sequence[str] = ()  # the columns whose numbers the file has names for
    row_name: Callable[[int], str] | None = None
    advice: str = ""  # for a message that finds no labels here
    of_images: Mapping[str, Callable[[], Column]] = field(default_factory=dict)  # which is no target
    _read: dict[str, Column] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, where: object, *columns: Column) -> "Columns":
        """Returns columns that have been read already."""
        readers = {column.name: lambda column=column: column for column in columns}
        texts = {column.name: column.texts[column.values[0]] for column in columns if column.texts}
        return cls(str(where), readers, texts, [column.name for column in columns if column.class_names])

    @property
    def names(self) -> list[str]:
        return list(self.readers)

    def __getitem__(self, name: str) -> Column:
        if name not in self._read:
            self._read[name] = self.readers[name]()
        return self._read[name]

    def row(self, position: int) -> str:
        """Returns what messages call that row."""
        return self.row_name(position) if self.row_name else f"row {position} of {self.where}"

    def refuse(self, problem: str, argument: str, among: Sequence[str] = ()) -> NoReturn:
        choices = f"Choose with {argument}= from: {listed(among or self.names, 30)}." if self.names else ""
        raise BenchlibError(f"{problem} in {self.where}. {choices}{self.advice}".strip())

    def has(self, given: object) -> bool:
        return _plain(given) in map(_plain, self.names)

    def name_of(self, argument: str, given: object) -> str:
        """Returns the name of the column that the user gave, as the source spells it."""
        found = [name for name in self.names if name == str(given)]
        found = found or [name for name in self.names if _plain(name) == _plain(given)]
        if len(found) != 1 or f"{found[0]}.1" in self.names:  # as pandas renames a second one
            self.refuse(
                f"{'Several columns are' if found else 'No column is'} called {excerpt(given)}", argument
            )
        return found[0]

    def cells_of(self, given: str) -> np.ndarray:
        """Returns each sample's value in the column that the user gave, which may be that of the images."""
        every = replace(self, readers={**self.readers, **self.of_images})
        return every[every.name_of("columns", given)].cells()

    def numbers(self, name: str, remedy: str = "") -> np.ndarray:
        """Returns a column as numbers, with NaN for an empty cell."""
        column = self[name]
        if column.holds_lists:
            raise BenchlibError(
                f"The column {name} of {self.where} holds lists, not numbers. Mend it{remedy}."
            )
        numbers, is_text = column.parsed
        if is_text.any():
            first = int(is_text.argmax())
            raise BenchlibError(
                f"The {name} in {self.row(first)} is {excerpt(column.text_of_each()[first])}, which is no "
                f"number. Mend it{remedy}."
            )
        return numbers
