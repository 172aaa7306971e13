"""One listing, with the split of each of its samples and the cells that hold its target."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benchlib.base.errors import BenchlibError, counted
from benchlib.data.class_names import plain_spelling
from benchlib.data.columns import Column, Columns
from benchlib.data.listing import Folder, Listing
from benchlib.data.meaning.folder_layout import Layout, class_level, read_layout
from benchlib.data.meaning.label_column import named_label_column, only_other_column
from benchlib.data.meaning.labels import TargetCells
from benchlib.data.meaning.splits import sides_by_column, split_column
from benchlib.data.options import SourceOptions
from benchlib.data.split_words import SIDES

FOLDER = "folder"  # as `y`, it takes the folders for the classes


@dataclass(frozen=True, eq=False)
class Listed:
    listing: Listing
    options: SourceOptions
    side: str = ""  # that the name of its file or folder says
    trusts_paths: bool = True  # False where the user's own tables or DataFrames are the splits

    @property
    def columns(self) -> Columns:
        return self.listing.columns

    @cached_property
    def layout(self) -> Layout | None:
        folders = self.listing.folders
        return None if folders is None else read_layout(folders, self.side, self.options.classes or ())

    @cached_property
    def group_column(self) -> str | None:
        return self.options.group and self.columns.name_of("group", self.options.group)

    @cached_property
    def split_column(self) -> str | None:
        y = self.listing.y
        named = [y] if isinstance(y, str) else y or ()
        return split_column(
            self.columns, [self.columns.name_of("y", n) for n in named if self.columns.has(n)]
        )

    @cached_property
    def inner_sides(self) -> np.ndarray | None:
        """Each sample's index into SIDES, where a column or the paths inside tell them apart."""
        if self.split_column:
            return sides_by_column(self.columns, self.split_column, self.options.split != "all")
        folders, layout = self.listing.folders, self.layout
        if folders is None or layout is None or layout.sides is None:
            return None
        if not folders.is_tree and (not self.trusts_paths or (self.side and len({*layout.sides} - {""}) < 2)):
            return None
        return np.array([SIDES.index(side) for side in layout.sides], np.int8)[folders.of_sample]

    @property
    def only_side(self) -> str:
        """The side of all its samples, where nothing inside tells them apart."""
        around_all = self.layout.only_side if self.layout and self.trusts_paths else ""
        recorded = self.listing.samples.record.get("split") if self.listing.samples else None
        return self.side or around_all or self.listing.side or (recorded if recorded in SIDES else "")

    @property
    def sides(self) -> np.ndarray:
        """Each sample's index into SIDES."""
        assert self.listing.samples is not None
        if self.inner_sides is not None:
            return self.inner_sides
        return np.full(len(self.listing.samples), SIDES.index(self.only_side), np.int8)

    @property
    def used_folders(self) -> list[Folder]:
        """Returns the folders that hold samples, without the names of splits.

        They are training's, if it is here.
        """
        if self.layout is None:
            return []
        sides = self.layout.sides or [""] * len(self.layout.paths)
        used = [
            (p, side)
            for p, side, holds in zip(self.layout.paths, sides, self.layout.holds_samples, strict=True)
            if holds and p
        ]
        return [path for path, side in used if side == "train"] or [path for path, _ in used]

    def _other_columns(self) -> list[str]:
        return [name for name in self.columns.names if name not in (self.split_column, self.group_column)]

    def target_names(self) -> tuple[str, ...] | None:
        """Returns the columns of the target, or None where the folders are the classes."""
        y, columns = self.listing.y, self.columns
        if y is not None and not isinstance(y, str):
            return tuple(columns.name_of("y", name) for name in y) or columns.refuse(
                "y is an empty list", "y"
            )
        if y is not None:
            is_folder = y == FOLDER and self.listing.folders is not None and not columns.has(y)
            return None if is_folder else (columns.name_of("y", y),)
        taken = set(columns.names) - set(self._other_columns())
        if name := named_label_column(columns, taken):
            return (name,)
        is_tree = self.listing.folders is not None and self.listing.folders.is_tree
        if is_tree and (not self._other_columns() or self.has_class_folders()):
            return None
        return (only_other_column(columns, taken),)

    def has_class_folders(self) -> bool:
        level = class_level([self.used_folders])
        return len({path[level] for path in self.used_folders if len(path) > level}) > 1

    def folder_column(self, level: int) -> Column:
        """Returns each sample's folder at that level. Empty folders are among its texts too."""
        assert self.layout is not None
        assert self.listing.folders is not None
        wrappers = {
            path[:level]
            for path, holds in zip(self.layout.paths, self.layout.holds_samples, strict=True)
            if holds
        }
        places: dict[str, int] = {}
        of_folder = [
            places.setdefault(
                path[level] if len(path) > level and path[:level] in wrappers else "", len(places)
            )
            for path in self.layout.paths
        ]
        return Column(FOLDER, np.array(of_folder, np.int64)[self.listing.folders.of_sample], list(places))

    def target_cells(self, names: Sequence[str], is_own: bool) -> TargetCells:
        is_list = self.listing.y is not None and not isinstance(self.listing.y, str)
        return TargetCells(
            self.columns, tuple(names), is_list, is_own, image_numbers=self.listing.image_numbers
        )

    def refuse_loose_images(self, count: int) -> BenchlibError:
        return BenchlibError(
            f"Cannot load {self.columns.where}: its {counted(count, 'image')} are not in class folders."
            f"{self.columns.advice} Put images in one folder per class, as in cat/1.jpg. To load them "
            "without labels, pass unlabelled=True."
        )

    def check_labels_repeat_folders(self) -> None:
        """Refuses a metadata table whose labels contradict the class folders that it lies among."""
        name = named_label_column(self.columns, [self.split_column or ""])
        if name is None:
            return
        folders, labels = self.folder_column(class_level([self.used_folders])), self.columns[name]
        if not labels.holds_lists and labels.values.ndim == 1:
            pairs = set(zip(folders.text_of_each(), labels.text_of_each(), strict=True))
            numbers = {folder: str(number) for number, folder in enumerate(sorted(folders.texts or ()))}
            if all(plain_spelling(a) == plain_spelling(b) for a, b in pairs) or pairs <= set(numbers.items()):
                return
        raise BenchlibError(
            f"The column {name} of {self.columns.where} contradicts the folders that the images are in. "
            f"Choose the labels with y={name!r} or y={FOLDER!r}."
        )
