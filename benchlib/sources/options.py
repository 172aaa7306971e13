"""The arguments of `load` that say how a source is read."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from benchlib.errors import BenchlibError, check_bool, check_choice
from benchlib.sources.targets import KINDS

# The folders that serve each split, best first.
SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "test", "testing"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
SPLIT_NAMES = {name for names in SPLIT_FOLDERS.values() for name in names}


@dataclass(frozen=True)
class SourceOptions:
    split: str = "train"
    exif: bool = True
    on_error: str = "raise"
    x: str | None = None
    y: str | Sequence[str] | None = None
    unlabelled: bool = False
    target: str | None = None
    val_fraction: float | None = None
    group: str | None = None
    axes: str | None = None
    swmr: bool = False
    prefer_beton: bool = False  # a named dataset's ready-made one, even if its own files are there

    def __post_init__(self) -> None:
        check_choice("split", self.split, SPLIT_FOLDERS)
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_choice("target", self.target, (None, *KINDS))
        check_choice("axes", self.axes, (None, "nhwc", "nchw"))
        check_bool("exif", self.exif)
        check_bool("unlabelled", self.unlabelled)
        y: Any = self.y
        y = (
            tuple(map(str, y))
            if isinstance(y, list | tuple)
            else os.fspath(y)
            if isinstance(y, os.PathLike)
            else y
        )
        object.__setattr__(self, "y", y)
        if self.unlabelled and (self.y is not None or self.target):
            raise BenchlibError("With unlabelled=True, y and target have no effect. Leave them out.")
        if self.val_fraction is None:
            if self.group is not None:
                raise BenchlibError("group would have no effect. Add val_fraction.")
        elif not isinstance(self.val_fraction, Real) or not 0 < self.val_fraction < 1:
            raise BenchlibError(
                f"val_fraction={self.val_fraction!r} is not valid. Give a number between 0 and 1."
            )
        elif self.split == "test":
            raise BenchlibError("val_fraction carves 'train' and 'val'. Leave it out for split='test'.")


# Those that users give, beside `split`.
SOURCE_OPTIONS = {
    f.name: f.default for f in fields(SourceOptions) if f.name not in ("split", "swmr", "prefer_beton")
}
