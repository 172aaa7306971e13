"""What a format finds in a source. `meaning` decides what its splits, labels and classes are."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from benchlib.data.annotations.cells import Annotations
from benchlib.data.columns import Columns

if TYPE_CHECKING:
    from benchlib.data.samples import Samples

Folder = tuple[str, ...]  # the names on the way to it


@dataclass(frozen=True)
class Folders:
    """The folders that samples lie in, on disk, inside a tar, or by the paths in a table."""

    paths: list[Folder]  # each once, and also those that hold no sample
    of_sample: np.ndarray  # indices into `paths`
    is_tree: bool  # False for paths that a table only mentions, whose folders are never taken for classes

    @classmethod
    def of(cls, folders: Iterable[str], is_tree: bool, empty: Iterable[str] = ()) -> "Folders":
        """Returns them from each sample's folder, written with slashes."""
        places: dict[str, int] = {}
        of_sample = np.array([places.setdefault(folder, len(places)) for folder in folders], np.int64)
        for folder in empty:
            places.setdefault(folder, len(places))
        paths = [tuple(name for name in path.split("/") if name not in ("", ".", "..")) for path in places]
        return cls(paths, of_sample, is_tree)

    @property
    def holds_samples(self) -> list[bool]:
        """A boolean for each of `paths`."""
        return (np.bincount(self.of_sample, minlength=len(self.paths)) > 0).tolist()


@dataclass(frozen=True)
class Listing:
    """A source's samples, not yet labelled, and all that it says about them."""

    samples: "Samples | None"  # None where only the labels were asked for
    columns: Columns
    y: str | Sequence[str] | None = None  # the target's column, as the user or the format's convention says
    folders: Folders | None = None
    # Which samples have no image, and what to say about one of them.
    lacks_image: np.ndarray | None = None
    describe_lack: Callable[[int], str] = str
    # Gives a number for each row, which is equal for rows that name the same image.
    image_numbers: Callable[[], np.ndarray] | None = None
    side: str = ""  # a split that it hints at, which counts only where nothing else names one
    annotations: Annotations | None = None  # where the format says which they are
    masks_in: Callable[[str], Annotations | None] | None = None  # gives those in a column, if it has that one
