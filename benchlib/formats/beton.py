"""FFCV's `.beton` format, version 2, read and written without FFCV. docs/formats.md has the layout.

FFCV's own writer waits for ever when one of its workers dies, and its reader trusts every offset in a file.
"""

import struct
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from benchlib.errors import BenchlibError
from benchlib.formats.format import Format, SourceOptions
from benchlib.formats.storage import ImageStorage, describe
from benchlib.formats.version import read_record, write_record
from benchlib.parallel import ordered_map, spans
from benchlib.progress import ConversionBar
from benchlib.sources.decode import decode, from_array, with_channels
from benchlib.sources.extents import ENCODED, RGB, Extents
from benchlib.sources.label_column import label_column
from benchlib.sources.local_files import FileVersions, open_bytes
from benchlib.sources.samples import Samples, file_stamp
from benchlib.sources.targets import Targets, numbered_classes

JPEG, RAW = 0, 1

_VERSION = 2
_HEADER = struct.Struct("<HHIQQ")  # version, fields, page size, samples, offset of the allocation table
_FIELD = struct.Struct("<B16s1024x")  # type, name, arguments
_ALLOCATION = np.dtype([("sample", "<u8"), ("offset", "<u8"), ("size", "<u8")])
_IMAGE = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("offset", "<u8")])
_INT_FIELD, _IMAGE_FIELD = 1, 2
_SPAN = np.dtype([("offset", "<u8"), ("size", "<u8")])
# What each sample's row holds for FFCV's field types: float, int, image, bytes, array, JSON, tensor.
_ROW_TYPES = dict(enumerate(("<f8", "<i8", _IMAGE, _SPAN, "<u8", _SPAN, "<u8")))
# Follows benchlib's record, which sits just before the allocation table, where FFCV never looks.
_TRAILER = struct.Struct("<Q8s")
_MAGIC = b"benchlib"
_PAGE_BYTES = 8 << 20
_IMAGES_PER_TASK = 32


def _row_type(field_types: list[int]) -> np.dtype:
    return np.dtype([(f"f{i}", _ROW_TYPES[kind]) for i, kind in enumerate(field_types)], align=True)


class Beton(Samples):
    format = "beton"

    def __init__(self, path: Path, x: str | None = None, y: str | None = None) -> None:
        self.path, self.stamp, self.disk_bytes = path, f"{file_stamp(path)}{x}{y}", path.stat().st_size
        self.versions = FileVersions(path)
        with self.open() as file:
            version, field_count, _, count, table_at = _HEADER.unpack(self._read(file, 0, _HEADER.size))
            self._require(version == _VERSION, f"its header says version {version}, not {_VERSION}")
            self._require(count > 0, "it holds no samples")
            self._require(0 < table_at < self.disk_bytes, "it was cut short or never finished")
            described = self._read(file, _HEADER.size, field_count * _FIELD.size)
            kinds = {n.split(b"\0")[0].decode("latin-1"): k for k, n in _FIELD.iter_unpack(described)}
            self._require(len(kinds) == field_count, "two fields have one name")
            self._require(set(kinds.values()) <= set(_ROW_TYPES), "it has a field of a custom type")
            self.fields = list(kinds)
            self.image_field = self._field(kinds, _IMAGE_FIELD, "x", x, "image")
            self.y = self._field(kinds, _INT_FIELD, "y", y, "label")
            self.other_columns = tuple(
                name for name in kinds if name != self.y and kinds[name] != _IMAGE_FIELD
            )

            row = _row_type(list(kinds.values()))
            rows = np.frombuffer(self._read(file, _HEADER.size + len(described), count * row.itemsize), row)
            self.images = rows[f"f{self.fields.index(self.image_field)}"]
            labels = rows[f"f{self.fields.index(self.y)}"].copy()
            if y is None:  # raises for an index, since no other type of field can serve
                label_column(self.y, labels, dict.fromkeys(self.other_columns, False), path)
            self.sizes = self._checked_sizes(file, table_at)
            self.record = self._record(file, table_at)

        self.targets = Targets.of_classes(
            labels, self.record.get("classes") or numbered_classes(labels, path)
        )
        self._require(
            self.labels.max() < len(self.classes),
            f"sample {self.labels.argmax()} has the label {self.labels.max()}, but there are "
            f"{len(self.classes)} classes",
        )
        self.channels = self.record.get("channels", 3)
        self.shapes_differ = any(np.ptp(self.images[side]) for side in ("width", "height"))
        longest = int(max(self.images["width"].max(), self.images["height"].max()))
        encodings = [name for name, mode in (("JPEG", JPEG), ("raw", RAW)) if mode in self.images["mode"]]
        self.reads = describe(self.record.get("size") or longest, " and ".join(encodings))

    def _require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise BenchlibError(f"Cannot read {self.path} as a beton: {otherwise}. Write it again.")

    def _read(self, file: BinaryIO, offset: int, size: int) -> bytes:
        self._require(offset >= 0 and offset + size <= self.disk_bytes, "it was cut short")
        file.seek(offset)
        data = file.read(size)
        self._require(len(data) == size, "it was cut short")
        return data

    def _field(self, kinds: dict[str, int], kind: int, argument: str, given: str | None, usual: str) -> str:
        candidates = [name for name in kinds if kinds[name] == kind]
        choice = given or (candidates[0] if len(candidates) == 1 else usual)
        if choice not in candidates:
            raise BenchlibError(
                f"{self.path} has no {usual} field {choice!r}. Its fields of that type: "
                f"{', '.join(candidates) or 'none'}. Choose with {argument}=."
            )
        return choice

    def _checked_sizes(self, file: BinaryIO, table_at: int) -> np.ndarray:
        """Each image's size in bytes. FFCV's compiled code would follow a bad offset anywhere."""
        data = self._read(file, table_at, self.disk_bytes - table_at)
        self._require(len(data) % _ALLOCATION.itemsize == 0, "it was cut short")
        table = np.frombuffer(data, _ALLOCATION)
        table = table[
            np.lexsort((~table["size"], table["offset"]))
        ]  # an empty field shares the next one's offset
        offsets = self.images["offset"]
        entries = table[np.searchsorted(table["offset"], offsets).clip(max=len(table) - 1)]
        pixels = self.images["width"].astype(np.uint64) * self.images["height"] * 3
        sound = (entries["offset"] == offsets) & (entries["sample"] == np.arange(len(offsets)))
        sound &= (offsets < table_at) & (entries["size"] <= table_at - offsets) & (pixels > 0)
        sound &= (self.images["mode"] == JPEG) | ((self.images["mode"] == RAW) & (entries["size"] == pixels))
        self._require(sound.all(), f"it was cut short or damaged at sample {sound.argmin()}")
        return entries["size"].astype(np.int64)

    def _record(self, file: BinaryIO, table_at: int) -> dict[str, Any]:
        size, magic = _TRAILER.unpack(self._read(file, table_at - _TRAILER.size, _TRAILER.size))
        if magic != _MAGIC:
            return {}
        return read_record(self._read(file, table_at - _TRAILER.size - size, size), self.path)

    def open(self) -> BinaryIO:
        try:
            file = open_bytes(self.path)
        finally:
            self.versions.check(opening=True)
        return file

    def extents(self) -> Extents:
        coding = np.where(self.images["mode"] == JPEG, ENCODED, RGB)
        shapes = coding, self.images["height"], self.images["width"]
        return Extents(self.images["offset"], self.sizes, shapes, file=self.open())

    def check_unchanged(self) -> None:
        self.versions.check()

    def _stored(self, index: int) -> bytes:
        with self.open() as file:
            return self._read(file, int(self.images["offset"][index]), int(self.sizes[index]))

    def encoded(self, index: int) -> bytes | None:
        return self._stored(index) if self.images["mode"][index] == JPEG else None

    def image(self, index: int) -> Image.Image:
        mode, width, height, _ = self.images[index]
        if mode == JPEG:
            return decode(self._stored(index), self.name(index), exif=False, channels=self.channels)
        pixels = np.frombuffer(self._stored(index), np.uint8).reshape(height, width, 3)
        return with_channels(from_array(pixels), self.channels)


@dataclass(frozen=True)
class BetonStorage(ImageStorage):
    fit: str = "long"


def _encode(samples: Samples, storage: BetonStorage, indices: np.ndarray) -> list[tuple[bytes, int, int]]:
    encoded = []
    for index in indices:
        if storage.encoding == "jpeg":
            data, image = storage.jpeg(samples, index, plain=True)
        else:
            image = storage.fitted(samples.image(index))
            data = with_channels(image, 3).tobytes()  # FFCV knows only RGB
        if max(image.size) > 0xFFFF:
            raise BenchlibError(
                f"{samples.name(index)} is over 65,535 px, the most for a beton. Give a size."
            )
        encoded.append((data, *image.size))
    return encoded


def write_beton(samples: Samples, path: Path, storage: BetonStorage, workers: int) -> None:
    count, order = len(samples), storage.rows(len(samples))
    rows = np.zeros(count, _row_type([_IMAGE_FIELD, _INT_FIELD]))
    rows["f1"] = samples.labels[order]
    table = np.zeros(count, _ALLOCATION)
    fields = _FIELD.pack(_IMAGE_FIELD, b"image") + _FIELD.pack(_INT_FIELD, b"label")
    mode = JPEG if storage.encoding == "jpeg" else RAW
    page, offset, row = _PAGE_BYTES, _HEADER.size + len(fields) + rows.nbytes, 0

    tasks = [order[span] for span in spans(count, _IMAGES_PER_TASK)]
    with path.open("wb") as file, ConversionBar(count) as bar:
        for images in ordered_map(partial(_encode, samples, storage), tasks, min(workers, len(tasks))):
            with bar.saving(len(images), sum(len(data) for data, _, _ in images)):
                for data, width, height in images:
                    # No sample may cross a page border. Doubling the page keeps that true of earlier ones.
                    while len(data) > page:
                        page *= 2
                    if offset % page + len(data) > page:
                        offset += -offset % page
                    file.seek(offset)
                    file.write(data)
                    rows["f0"][row], table[row] = (mode, width, height, offset), (row, offset, len(data))
                    offset, row = offset + len(data), row + 1
        record = write_record(classes=samples.classes, **asdict(storage)).encode()
        file.write(record + _TRAILER.pack(len(record), _MAGIC))
        table_at = file.tell()
        file.write(table.tobytes())
        file.seek(0)
        file.write(_HEADER.pack(_VERSION, 2, page, count, table_at) + fields + rows.tobytes())


def _open(path: Path, options: SourceOptions) -> Beton:
    return Beton(path, options.x, options.y)


BETON = Format("beton", _open, write_beton, BetonStorage, (".beton",))
