"""The annotations of a source, as one cell of bytes for each sample."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest

# What a cell holds: a mask's image file, JSON as `objects` describes it, or captions between zero bytes.
MASK_FILES, OBJECTS, CAPTIONS = "mask files", "objects", "captions"
_VERSION = 1


class Cells(ABC):
    """A cell is read only when it is needed, and none is a Python object before that."""

    stamp: str  # changes whenever a cell may have

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, row: int) -> bytes: ...

    def name(self, row: int) -> str:
        """Returns the name of the cell's file, if it has one of its own."""
        return ""


class PackedCells(Cells):
    """Cells that lie end to end in memory."""

    def __init__(self, cells: Iterable[bytes]) -> None:
        listed = list(cells)
        self._data, self._ends = b"".join(listed), np.cumsum([0, *map(len, listed)])
        self.stamp = digest(self._data, self._ends)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> bytes:
        return self._data[self._ends[row] : self._ends[row + 1]]


class CachedCells(Cells):
    """Cells in a file of the cache, which all processes map and so share. `about` has other facts."""

    def __init__(
        self, source: Path, stamp: str, read: Callable[[], tuple[Iterable[bytes], Mapping[str, Any]]]
    ) -> None:
        """Opens the cells in the cache.

        `read` gives the cells and `about`. It is called unless the cache has them for that stamp.
        """

        def build(dest: Path) -> None:
            (cells, about), ends = read(), [0]
            dest.mkdir()
            with (dest / "cells").open("wb") as file:
                for cell in cells:
                    ends.append(ends[-1] + file.write(cell))
                file.write(b"\0")  # an empty file cannot be mapped
            np.save(dest / "ends.npy", np.array(ends))
            (dest / "about").write_text(json.dumps(about))

        self.stamp = digest(_VERSION, stamp)
        self._folder = derived(cache_dir("indexes") / f"{self.stamp}.cells", build, source=str(source)).path
        self._arrays  # noqa: B018 - so that they stay readable if the cache is cleared

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.memmap(self._folder / "cells", np.uint8, "r"), np.load(self._folder / "ends.npy", "r")

    def are_empty(self) -> np.ndarray:
        return np.diff(self._arrays[1]) == 0

    def about(self) -> dict[str, Any]:
        return dict(json.loads((self._folder / "about").read_text()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    def __len__(self) -> int:
        return len(self._arrays[1]) - 1

    def __getitem__(self, row: int) -> bytes:
        data, ends = self._arrays
        return data[ends[row] : ends[row + 1]].tobytes()


class FileCells(Cells):
    """Cells that are the stored bytes of other samples, such as the files in a folder of masks."""

    def __init__(self, files: Any) -> None:
        self._files = files

    @property
    def stamp(self) -> str:  # type: ignore[override]
        return str(self._files.stamp)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, row: int) -> bytes:
        return bytes(self._files.encoded(row))

    def name(self, row: int) -> str:
        return str(self._files.name(row))


class JoinedCells(Cells):
    """The cells of several listings, one after another."""

    def __init__(self, parts: Sequence[Cells]) -> None:
        self._parts, self.starts = parts, np.cumsum([0, *map(len, parts)])

    @property
    def stamp(self) -> str:  # type: ignore[override]
        return digest(*(part.stamp for part in self._parts))

    def _place(self, row: int) -> tuple[Cells, int]:
        number = int(self.starts.searchsorted(row, "right")) - 1
        return self._parts[number], int(row - self.starts[number])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, row: int) -> bytes:
        part, own = self._place(row)
        return part[own]

    def name(self, row: int) -> str:
        part, own = self._place(row)
        return part.name(own)


@dataclass(frozen=True)
class Annotations:
    """A source's cells, and what it takes to read them."""

    holds: str  # MASK_FILES, OBJECTS or CAPTIONS
    cells: Cells
    classes: Sequence[str] = ()  # by their numbers
    palette: Sequence[Sequence[int]] | None = None  # of colour masks: the RGB of each class
    mirrored_keypoints: Sequence[int] = ()  # for each keypoint, the one that it is in a mirror
    has_outlines: bool = False  # whether objects have polygons or run-length masks
    is_missing: np.ndarray | None = field(default=None, compare=False)  # a boolean for each sample

    def captions(self, row: int) -> list[str]:
        return self.cells[row].decode(errors="surrogateescape").split("\0")


def captions_cell(captions: Iterable[str]) -> bytes:
    texts = [text for caption in captions if (text := caption.replace("\0", "").strip())]
    return "\0".join(texts).encode(errors="surrogateescape")
