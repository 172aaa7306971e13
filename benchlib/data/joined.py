"""A dataset that is spread over several files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.data.extents import Blocks, Extents
from benchlib.data.image_files import ImageFiles
from benchlib.data.remote.path import ByteRange
from benchlib.data.rows import Rows
from benchlib.data.samples import GivenRows, Samples
from benchlib.data.targets import Targets

_MUST_AGREE = ("channels", "dtype", "row_shape", "layout", "are_encoded", "bits")


class Joined(Rows):
    def __init__(self, path: Path, parts: Sequence[Samples]) -> None:
        self.path, self.parts, first = path, parts, parts[0]
        for part in parts:
            for name in _MUST_AGREE:
                if (own := getattr(part, name, None)) != (usual := getattr(first, name, None)):
                    raise BenchlibError(
                        f"{part.path} has the {name} {own}, but {first.path} has {usual}. Load them apart."
                    )
            if repr(part.attributes) != repr(first.attributes):
                raise BenchlibError(f"{part.path} is packed otherwise than {first.path}. Load them apart.")
            if part.exif != first.exif and part.encoded(0):
                raise BenchlibError(
                    f"Only one of {first.path} and {part.path} was converted with exif=False. "
                    "Convert both alike, or give exif=False."
                )
        for name in (*_MUST_AGREE, "are_features", "attributes", "reads", "exif", "bits", "x", "y"):
            setattr(self, name, getattr(first, name, None))
        self.format = first.format if isinstance(first, Rows) else "part"
        self.are_encoded = self.are_encoded or not isinstance(first, Rows)
        self.shapes_differ, self.are_originals = self.are_encoded, first.are_originals
        self._starts = np.cumsum([0, *map(len, parts)])
        self.targets = Targets.concatenated([part.targets for part in parts], path)
        self.disk_bytes, self.stamp = (
            sum(part.disk_bytes for part in parts),
            digest(*(p.stamp for p in parts)),
        )
        self.skipped = tuple(chain(*(part.skipped for part in parts)))
        if all(part.stored_hashes is not None for part in parts):
            self.stored_hashes = np.concatenate([part.name_hashes() for part in parts])
        if first.groups is not None:
            self.groups = np.concatenate([np.asarray(part.groups) for part in parts])
        if any(part.used is not None for part in parts):
            self.used = np.concatenate([np.ones(len(p), bool) if p.used is None else p.used for p in parts])

    def _place(self, index: int) -> tuple[int, int]:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return number, int(index - self._starts[number])

    def _ask(self, method: str, index: int, *more: Any) -> Any:
        number, row = self._place(index)
        return getattr(self.parts[number], method)(row, *more)

    def image(self, index: int) -> Image.Image:
        return self._ask("image", index) if self.memory is None else super().image(index)

    def encoded(self, index: int) -> bytes | None:
        return self._ask("encoded", index)

    def byte_ranges(self, index: int) -> list[ByteRange]:
        return self._ask("byte_ranges", index)

    def name(self, index: int) -> str:
        return self._ask("name", index)

    def key(self, index: int) -> str:
        number, row = self._place(index)
        part = self.parts[number]
        return f"{part.path.name}:{row}" if part.key(row) == str(row) else part.key(row)

    def read_into(self, start: int, out: np.ndarray) -> None:
        while len(out):
            count = min(len(out), int(self._starts[self._place(start)[0] + 1]) - start)
            self._ask("read_into", start, out[:count])
            start, out = start + count, out[count:]

    def hold_in_memory(self, memory: Any) -> None:
        if self.are_encoded:
            raise BenchlibError("mode='memory' needs encoded images to be in one file. Convert them first.")
        super().hold_in_memory(memory)

    def blocks(self) -> Blocks | None:
        each = [blocks for part in self.parts if (blocks := part.blocks())]
        if len(each) < len(self.parts) or self.memory is not None:
            return None
        starts = [
            np.arange(a, b, blocks.rows)
            for a, b, blocks in zip(self._starts, self._starts[1:], each, strict=False)
        ]
        costly = any(blocks.costly for blocks in each)
        return replace(each[0], rows=max(b.rows for b in each), costly=costly, starts=np.concatenate(starts))

    def will_read_blocks(self) -> None:
        for part in self.parts:
            part.will_read_blocks()

    def extents(self) -> Extents | None:
        """Returns extents by which each sample is fetched, since they lie in no single file."""
        nowhere = np.full(len(self), -1)
        if self.are_encoded:
            return Extents.nowhere(len(self)) if self.encoded(0) else None
        each = [extents for part in self.parts if (extents := part.extents())]
        files = ExitStack()
        for extents in each:
            files.callback(extents.close)

        def read_rows(start: int, out: np.ndarray) -> None:
            number, row = self._place(start)
            (each[number].read_rows or self.read_into)(row, out)

        return Extents(nowhere, each[0].sizes, each[0].shapes, read_rows=read_rows, on_close=files.close)

    def paths(self) -> list[Path]:
        return [path for part in self.parts for path in part.paths()]

    def files(self) -> Iterator[str]:
        return chain(*(part.files() for part in self.parts))

    def check_files_of(self, indices: np.ndarray) -> None:
        for number in np.unique(self._starts.searchsorted(indices, "right") - 1).tolist() * (
            self.memory is None
        ):
            self.parts[number].check_unchanged()

    def close(self) -> None:
        for part in self.parts:
            part.close()


def _joined_files(path: Path, parts: Sequence[ImageFiles]) -> ImageFiles:
    root = path if path.is_dir() else path.parent
    names = [os.path.relpath(part.name(index), str(root)) for part in parts for index in range(len(part))]
    targets = Targets.concatenated([part.targets for part in parts], path)
    files = ImageFiles.named(root, names, targets, exif=parts[0].exif, bits=parts[0].bits)
    files.x, files.y, files.skipped = parts[0].x, parts[0].y, tuple(chain(*(part.skipped for part in parts)))
    if parts[0].groups is not None:
        files.groups = np.concatenate([np.asarray(part.groups) for part in parts])
    return files


def join(path: Path, parts: Sequence[Samples]) -> Samples:
    """Returns the samples of several listings as those of one source, in the order given."""
    if len(parts) == 1:
        return parts[0]
    if any(part.given for part in parts):  # so that indices count the rows that were left out too
        givens = [part.given or GivenRows(part, np.arange(len(part))) for part in parts]
        starts = np.cumsum([0, *(len(given.whole) for given in givens)])
        rows = np.concatenate([start + given.rows for start, given in zip(starts, givens, strict=False)])
        whole = join(path, [given.whole for given in givens])
    else:
        whole = None
    files = [part for part in parts if isinstance(part, ImageFiles)]
    samples = _joined_files(path, files) if files else Joined(path, parts)
    samples.wanted_columns = {
        name: np.concatenate([part.wanted_columns[name] for part in parts])
        for name in parts[0].wanted_columns
    }
    samples.given = None if whole is None else GivenRows(whole, rows)
    return samples
