"""From the target's cells in all splits to its kind, its classes and each sample's label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from benchlib.base.errors import BenchlibError, excerpt, listed
from benchlib.data.class_names import all_classes, class_numbers, share_a_name
from benchlib.data.columns import Column, Columns
from benchlib.data.limits import MOST_CLASSES
from benchlib.data.meaning.plausible_classes import check_names_are_classes, check_numbers_are_classes
from benchlib.data.precision import blurred, too_large
from benchlib.data.tag_rows import TagRows, ones_at
from benchlib.data.targets import Targets

_TAG_SEPARATORS = "|;,"


@dataclass(frozen=True, eq=False)
class TargetCells:
    """The target of one listing, as its source has it."""

    columns: Columns
    names: tuple[str, ...]  # of the target's columns
    is_list: bool = False  # whether the user gave a list of columns, even of one
    is_own: bool = True  # False for another split, which only has a say in the kind and the classes
    are_folders: bool = False
    image_numbers: Callable[[], np.ndarray] | None = None

    @property
    def column(self) -> Column:
        return self.columns[self.names[0]]

    @property
    def what(self) -> str:
        return f"{listed(self.names)} in {self.columns.where}"


@dataclass(frozen=True, eq=False)
class _Labels:
    """The target of one listing, read."""

    cells: TargetCells
    values: np.ndarray  # shaped (N,) or (N, k), with 0 in an empty row
    empty: np.ndarray
    names: Sequence[str] = ()  # that the values, or their k places, stand for
    are_stored: bool = False  # whether the file stores those names as a list, with an order of its own


def _is_text(cells: TargetCells, kind: str | None) -> bool:
    """Returns True if the cells are names, not numbers with a few mistakes among them."""
    column = cells.column
    if cells.is_list or column.texts is None or kind == "float":
        return False
    texts = {text.lower() for text in column.texts} - {""}
    if cells.are_folders or (texts and texts <= {"true", "false"}):
        return True
    numbers, is_text = column.parsed
    if kind == "class":
        return bool(is_text.any()) or "none" in texts
    return bool(is_text.any()) and is_text.sum() >= np.isfinite(numbers).sum()


def _as_matrix(column: Column, kind: str | None) -> np.ndarray | None:
    """Returns a column of lists as rows of numbers. None where the lists name labels."""
    try:
        known = [np.asarray(cell) for cell in column.values if cell is not None]
    except ValueError:
        raise BenchlibError(f"{column.name} holds lists of lists. Choose another column with y=.") from None
    if len({cell.shape for cell in known}) != 1 or any(cell.dtype.kind not in "biuf" for cell in known):
        return None
    are_whole = kind not in ("float", "class") and known[0].dtype.kind in "iu"
    if are_whole and (column.class_names or known[0].size < 2 or np.max(known) > 1):
        return None
    absent = np.full(known[0].shape, np.nan)
    return np.array([absent if cell is None else cell for cell in column.values], np.float64)


def _are_tags(cells: TargetCells, kind: str | None) -> bool:
    column = cells.column
    if cells.is_list or column.values.ndim > 1:
        return False
    return _as_matrix(column, kind) is None if column.holds_lists else kind == "multilabel"


def _read_names(cells: TargetCells) -> _Labels:
    if cells.column.class_names:
        return _read_numbers(cells, "class")
    column = cells.column.as_text()
    texts = column.texts or []
    is_empty = np.array([not text for text in texts], bool)
    values = (np.cumsum(~is_empty) - 1).clip(0)[column.values]
    return _Labels(cells, values, is_empty[column.values], [text for text in texts if text])


def _read_numbers(cells: TargetCells, kind: str | None) -> _Labels:
    column, remedy = cells.column, ", or give target='class' if these are names" if kind is None else ""
    if cells.is_list:
        values = np.column_stack([cells.columns.numbers(name) for name in cells.names])
    elif column.holds_lists:
        if (matrix := _as_matrix(column, kind or "float")) is None:
            raise BenchlibError(f"The lists of {cells.what} are not numbers of one length. Choose with y=.")
        values = matrix
    else:
        values = cells.columns.numbers(column.name, remedy)
        if kind is None and "None" in (column.texts or ()) and not np.nansum(values % 1):
            raise BenchlibError(
                f"{cells.what} has whole numbers and the word None, which may be a class or no value. Give "
                "target='class' if it is a class, or empty those cells."
            )
    if values.ndim > 1:
        values = values.reshape(len(values), -1)
        if values.shape[1] == 1 and not cells.is_list and column.kind in (None, "class"):
            values = values[:, 0]
    values = values.astype(np.float64 if values.dtype.kind in "fb" else np.int64)
    empty = ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
    values[empty] = 0
    if cells.is_list:
        names = [name.rpartition("/")[2] if name.startswith("/") else name for name in cells.names]
        return _Labels(cells, values, empty, names if len(names) == values.shape[1] else (), True)
    return _Labels(cells, values, empty, column.class_names, True)


def _has_a_row_for_each_label(cells: TargetCells) -> bool:
    if cells.image_numbers is None or cells.column.holds_lists:
        return False
    images = cells.image_numbers()
    return len(np.unique(np.column_stack([images, cells.column.values]), axis=0)) > len(np.unique(images))


def _tag_separator(every: Sequence[TargetCells]) -> str | None:
    """Returns None for any white space, and a newline where each cell is one tag."""
    text = "\n".join(chain(*(cells.column.texts or () for cells in every)))
    if any(map(_has_a_row_for_each_label, every)):
        return "|" if "|" in text else "\n"
    return next((sign for sign in _TAG_SEPARATORS if sign in text), None)


def _read_tags(cells: TargetCells, separator: str | None) -> _Labels:
    column = cells.column
    if column.holds_lists:
        rows = [cell if cell is None else [str(tag) for tag in cell] for cell in column.values]
    else:
        column = column.as_text()
        split = [
            [tag.strip(" '\"") for tag in text.strip("[]").split(separator)] for text in column.texts or ()
        ]
        tags = [
            [tag for tag in some if tag] if text else None
            for text, some in zip(column.texts or (), split, strict=True)
        ]
        rows = [tags[place] for place in column.values.tolist()]
    found = list(dict.fromkeys(tag for row in rows for tag in row or ()))
    numbered = bool(found) and all(tag.isascii() and tag.isdecimal() for tag in found)
    names, places = found, {tag: place for place, tag in enumerate(found)}
    if numbered:
        places = {tag: int(tag) for tag in found}
        names = _numbered(max(places.values()) + 1, [cells.column.class_names], cells.what)
    row_of_tag = np.repeat(np.arange(len(rows)), [len(row or ()) for row in rows])
    values = ones_at(row_of_tag, [places[tag] for row in rows for tag in row or ()], (len(rows), len(names)))
    return _Labels(cells, values, np.array([row is None for row in rows]), names, numbered)


def _numbered(count: int, stored: Sequence[Sequence[str]], what: str) -> list[str]:
    """Returns names for that many class numbers: a stored list that is long enough, or else the numbers."""
    if count > MOST_CLASSES:
        raise BenchlibError(
            f"The labels of {what} go up to {count - 1:,}, so they are not class numbers. Give "
            "classes=[...] to number them from 0, or target='float'."
        )
    return next((list(names) for names in stored if len(names) >= count > 0), [*map(str, range(count))])


def _kind_by_values(every: Sequence[_Labels], own: _Labels) -> str:
    alike = [labels for labels in every if labels.values.ndim == own.values.ndim]
    known = [labels.values[~labels.empty] for labels in alike]
    if own.cells.is_list:
        return "float"
    if own.values.ndim == 1:
        return "class" if all((values == np.rint(values)).all() for values in known) else "float"
    if not all(np.isin(values, (0, 1)).all() for values in known):
        return "float"
    return "class" if all((values.sum(axis=1) == 1).all() for values in known) else "multilabel"


def _as_floats(labels: _Labels) -> Targets:
    known = labels.values[~labels.empty]
    if problem := too_large(known) or blurred(known):
        raise BenchlibError(f"{labels.cells.what} has {problem}. Subtract their mean, or rescale them.")
    return Targets(labels.values.astype(np.float32), [])


def _as_indicators(labels: _Labels, kind: str) -> _Labels:
    """Checks rows of 0 and 1, and names their places."""
    if isinstance(labels.values, TagRows):
        return labels
    values = labels.values.reshape(len(labels.values), -1)
    known = values[~labels.empty]
    if not np.isin(known, (0, 1)).all() or (kind == "class" and (known.sum(axis=1) != 1).any()):
        needs = "a single 1 among 0s in each row" if kind == "class" else "only 0 and 1"
        raise BenchlibError(
            f"With target={kind!r}, {labels.cells.what} must have {needs}. Give target='float'."
        )
    names = labels.names if len(labels.names) == values.shape[1] else [*map(str, range(values.shape[1]))]
    return replace(labels, values=values.argmax(axis=1) if kind == "class" else values, names=names)


def _as_class_numbers(labels: _Labels) -> _Labels:
    if labels.values.ndim > 1:
        return _as_indicators(labels, "class")
    if (labels.values != np.rint(labels.values)).any():
        raise BenchlibError(f"{labels.cells.what} has numbers that are not whole. Give target='float'.")
    values = labels.values.astype(np.int64)
    if labels.names and values.max(initial=0) >= len(labels.names):
        raise BenchlibError(
            f"{labels.cells.what} has the label {values.max()}, but there are {len(labels.names)} classes. "
            "Write it again."
        )
    return replace(labels, values=values)


def _with_names_for_numbers(every: Sequence[_Labels], classes: Sequence[str] | None) -> list[_Labels]:
    """Gives class names to labels that are bare numbers.

    Whole numbers stay as they are, unless the user's `classes` are such numbers themselves.
    """
    bare = [labels for labels in every if not labels.names and labels.are_stored]
    if not bare:
        return list(every)
    by_name = classes is not None and any(name.lstrip("-").isdecimal() for name in classes)
    count = 1 + max(int(labels.values.max(initial=0)) for labels in bare)
    stored = [classes] if classes else [labels.names for labels in every if labels.are_stored]

    def named(labels: _Labels) -> _Labels:
        if not by_name:
            return replace(labels, names=_numbered(count, stored, labels.cells.what))
        distinct, values = np.unique(labels.values, return_inverse=True)
        return replace(labels, values=values, names=[*map(str, distinct)], are_stored=False)

    return [named(labels) if labels in bare else labels for labels in every]


def _classes_of(every: Sequence[_Labels]) -> list[str]:
    """Folders and stored lists that share no class with the training split's are of something else."""

    def has_a_say(labels: _Labels, anchor: _Labels) -> bool:
        is_a_list = labels.are_stored or labels.cells.are_folders
        return labels is anchor or not is_a_list or share_a_name(labels.names, anchor.names)

    own = next(labels for labels in every if labels.cells.is_own)
    anchor = every[0] if has_a_say(own, every[0]) else own
    related = [labels for labels in every if labels.cells.is_own or has_a_say(labels, anchor)]
    found = [labels.names for labels in related if not labels.are_stored]
    return all_classes(found, [labels.names for labels in related if labels.are_stored])


def _renumbered(labels: _Labels, classes: list[str], in_use: np.ndarray) -> Targets:
    numbers, values = class_numbers(labels.names, classes), labels.values
    known = in_use & ~labels.empty
    rows, places = values.nonzero() if values.ndim > 1 else (np.arange(len(values)), values)
    occurring = np.unique(places[known[rows]])
    if outside := [labels.names[place] for place in occurring.tolist() if place >= 0 and numbers[place] < 0]:
        raise BenchlibError(
            f"{labels.cells.what} has the label {excerpt(outside[0])}, which is not among classes=: "
            f"{listed(classes)}. Add it there, or leave out its samples."
        )
    if values.ndim == 1:
        renumbered = np.append(numbers, 0)[values.clip(0)].clip(0)
        return Targets.of_classes(np.where(values < 0, values, renumbered), classes)
    kept = numbers[places] >= 0
    return Targets(ones_at(rows[kept], numbers[places[kept]], (len(values), len(classes))), classes)


def _each(step: Callable[..., _Labels], every: Sequence[TargetCells] | Sequence[_Labels]) -> list[_Labels]:
    """Applies `step`. Another split that fails has no say, and is refused when it is loaded itself."""
    results = []
    for one in every:
        try:
            results.append(step(one))
        except BenchlibError:
            if (one if isinstance(one, TargetCells) else one.cells).is_own:
                raise
    return results


def _check_plausible(every: Sequence[_Labels], own: _Labels) -> None:
    column, where = own.cells.names[0], own.cells.columns.where
    if own.cells.are_folders or own.values.ndim > 1 or (own.names and own.are_stored):
        return
    if own.are_stored:
        numbers = [
            labels.values[~labels.empty] for labels in every if labels.are_stored and labels.values.ndim == 1
        ]
        check_numbers_are_classes(np.concatenate(numbers), column, where)
    else:
        names = [*chain(*(labels.names for labels in every))]
        check_names_are_classes(names, sum(int((~labels.empty).sum()) for labels in every), column, where)


def read_targets(
    every: Sequence[TargetCells],
    kind: str | None,
    classes: Sequence[str] | None,
    in_use: Sequence[np.ndarray],
) -> list[tuple[Targets, np.ndarray]]:
    """Returns the targets of each own listing, and which of its rows have none.

    `every` starts with the training split. `kind` and `classes` are the user's. `in_use` has a boolean for
    each row of each own listing, and only those rows must be among `classes`.
    """
    first_own = next(cells for cells in every if cells.is_own)
    kind = kind or first_own.column.kind
    if classes and kind == "float":
        raise BenchlibError("A float target has no classes. Leave out classes.")
    is_guess = kind is None and not classes
    reads_as = "class" if classes and not kind else kind
    deciding = every if reads_as == "class" else every[:1]

    if _are_tags(every[0], kind) and kind not in ("float", "class"):
        separator = _tag_separator(every)
        kind, read = "multilabel", _each(lambda cells: _read_tags(cells, separator), every)
    elif any(_is_text(cells, reads_as) for cells in deciding):
        kind, read = "class", _each(_read_names, every)
    else:
        read = _each(lambda cells: _read_numbers(cells, kind), every)
    own = next(labels for labels in read if labels.cells.is_own)
    kind = kind or _kind_by_values(read, own)
    if kind == "float":
        if classes:
            raise BenchlibError(f"{own.cells.what} is a float target, and has no classes. Leave out classes.")
        return [(_as_floats(labels), labels.empty) for labels in read if labels.cells.is_own]

    if is_guess and kind == "class":
        _check_plausible(read, own)
    if kind == "class":
        read = _with_names_for_numbers(_each(_as_class_numbers, read), classes)
    else:
        read = _each(lambda labels: _as_indicators(labels, "multilabel"), read)
    names = list(classes) if classes else _classes_of(read)
    if not names and kind == "multilabel":
        raise BenchlibError(f"{own.cells.what} has no labels. Choose another column with y=.")
    owns = [labels for labels in read if labels.cells.is_own]
    return [
        (_renumbered(labels, names, used), labels.empty) for labels, used in zip(owns, in_use, strict=True)
    ]


def with_classes(targets: Targets, classes: Sequence[str], where: str) -> Targets:
    """Returns class targets that have names already, numbered by the user's `classes`."""
    column = Column("the labels", targets.values, class_names=targets.classes)
    cells = TargetCells(Columns.of(where, column), (column.name,))
    return read_targets([cells], "class", classes, [np.ones(len(targets.values), bool)])[0][0]
