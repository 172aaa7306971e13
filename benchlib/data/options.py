"""The arguments that say how a source is read, which `load`, `convert` and `inspect` share."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from benchlib.base.errors import BenchlibError, check_bool, check_choice, check_int
from benchlib.data.annotations.kinds import ANNOTATED_KINDS
from benchlib.data.class_names import checked_classes
from benchlib.data.split_words import SPLITS
from benchlib.data.targets import kinds_of_target


@dataclass(frozen=True, kw_only=True)
class _Reading:
    """Which samples of a source are read, and what they mean.

    Args:
        split: train, val, test or all. By default train, unless the source's name says val or test.
        exif: Whether photos are turned upright. By default they are, except for an ImageFolder.
        on_error: raise, or skip to leave out unreadable files and bad rows.
        x: The column, dataset or field with the images, where several could be.
        y: The one with the labels, a list of columns, or a second file.
        unlabelled: Takes every image as one class.
        target: class, multilabel, float, mask, boxes, instances or text. By default it follows from the data.
        masks: The folder or pattern of the images' masks, or their column in a table or shard.
        palette: For masks in colours: the RGB of each class, in the order of their numbers.
        classes: The names of the classes in their order, as in classes=train.classes.
        val_fraction: The share to carve out as split="val", from a source that has no splits.
        group: A column whose samples all stay on one side of that split.
        columns: Each batch gains a dict of these columns of the table, shard or file.
        axes: nhwc or nchw, for an array whose shape does not tell.
        bits: How many bits of a 16-bit image are in use, such as 12.
        allow_outside: Lets an HDF5 file take its data from files outside its own folder.
    """

    split: str | None = None
    exif: bool | None = None
    on_error: str = "raise"
    x: str | None = None
    y: str | Sequence[str] | None = None
    unlabelled: bool = False
    target: str | None = None
    masks: Any = None
    palette: Sequence[Sequence[int]] | None = None
    classes: Sequence[str] | None = None
    val_fraction: float | None = None
    group: str | None = None
    columns: Sequence[str] | None = None
    axes: str | None = None
    bits: int | None = None
    allow_outside: bool = False

    def __post_init__(self) -> None:
        if self.split is not None:
            check_choice("split", self.split, (*SPLITS, "all"))
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_choice("target", self.target, (None, *kinds_of_target()))
        check_choice("axes", self.axes, (None, "nhwc", "nchw"))
        check_bool("allow_outside", self.allow_outside)
        if self.bits is not None:
            object.__setattr__(self, "bits", check_int("bits", self.bits, 1, 16))
        check_choice("exif", self.exif, (None, True, False))
        check_bool("unlabelled", self.unlabelled)
        if isinstance(self.y, list | tuple):
            object.__setattr__(self, "y", tuple(map(str, self.y)))
        elif self.y is not None:
            object.__setattr__(
                self, "y", os.fspath(self.y) if isinstance(self.y, os.PathLike) else str(self.y)
            )
        if self.columns is not None:
            names = [self.columns] if isinstance(self.columns, str) else self.columns
            object.__setattr__(self, "columns", tuple(map(str, names)))
        if self.classes is not None:
            object.__setattr__(self, "classes", checked_classes(self.classes))
        self._check_masks()
        if self.unlabelled and (self.y is not None or self.target or self.classes):
            raise BenchlibError("With unlabelled=True, y, target and classes have no effect. Leave them out.")
        if self.val_fraction is None:
            if self.group is not None:
                raise BenchlibError("group would have no effect. Add val_fraction.")
        elif not isinstance(self.val_fraction, Real) or not 0 < self.val_fraction < 1:
            raise BenchlibError(
                f"val_fraction={self.val_fraction!r} is not valid. Give a number between 0 and 1."
            )
        elif self.split in ("test", "all"):
            raise BenchlibError(
                f"val_fraction carves 'train' and 'val'. Leave it out for split={self.split!r}."
            )

    def _check_masks(self) -> None:
        if self.masks is not None:
            if not isinstance(self.masks, str | os.PathLike):
                raise BenchlibError(
                    f"masks={self.masks!r} is not valid. Give a folder, a pattern or a column."
                )
            if self.unlabelled or self.target not in (None, "mask"):
                raise BenchlibError("With masks=, they are the target. Leave out target and unlabelled.")
            object.__setattr__(self, "masks", os.fspath(self.masks))
        if self.palette is not None:
            try:
                colours = tuple(tuple(check_int("palette", v, 0, 255) for v in rgb) for rgb in self.palette)
            except TypeError:
                colours = ()
            if not colours or {*map(len, colours)} != {3}:
                raise BenchlibError(
                    "palette is not valid. Give each class's colour, as in [(0, 0, 0), (128, 0, 0)]."
                )
            object.__setattr__(self, "palette", colours)

    @property
    def annotated_kind(self) -> str | None:
        """The kind of target, if masks, objects or captions were asked for."""
        if self.masks is not None:
            return "mask"
        return self.target if self.target in ANNOTATED_KINDS else None


@dataclass(frozen=True, kw_only=True)
class SourceOptions(_Reading):
    """The options that a format's reader gets, when it opens a source."""

    exif: bool = True
    # The rest follows from other arguments.
    swmr: bool = False
    prefer_beton: bool = False  # a named dataset's ready-made one, even if its own files are there
    is_chosen: bool = False  # whether a subset or a sampler says which samples to load
    is_frame: bool = False  # whether the source is a DataFrame, whose rows the user chose


@dataclass(frozen=True, kw_only=True)
class SourceArguments(_Reading):
    """How a source is reached and read.

    Args:
        root: Where a table's images are, or where a named dataset is kept.
        storage_options: For a URL: a dictionary of fsspec's options, such as its credentials.
    """

    root: Any = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def for_reader(self, **derived: Any) -> SourceOptions:
        """Returns these arguments as a reader takes them, with what follows from the others of the call."""
        given = {each.name: getattr(self, each.name) for each in fields(_Reading)}
        return SourceOptions(**given | {"exif": self.exif is not False} | derived)


SOURCE_ARGUMENTS = tuple(each.name for each in fields(SourceArguments))
