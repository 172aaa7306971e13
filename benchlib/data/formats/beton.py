"""FFCV's `.beton` format, version 2, read and written without FFCV. docs/formats.md has the layout.

FFCV's own writer waits for ever when one of its workers dies, and its reader trusts every offset in a file.
"""

import json
import math
import re
import struct
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import ordered_map, spans
from benchlib.base.progress import ConversionBar
from benchlib.data.columns import Column, Columns
from benchlib.data.decoding.decode import from_array, with_channels
from benchlib.data.extents import ENCODED, RGB, Extents
from benchlib.data.fetching import fetched_in_turn
from benchlib.data.formats.format import Format
from benchlib.data.formats.record import Record, hashes_in, read_record, recorded_kind
from benchlib.data.formats.storage import ImageStorage, describe
from benchlib.data.limits import check_sample_bytes
from benchlib.data.listing import Listing
from benchlib.data.local_files import FileVersions, open_bytes, read_at
from benchlib.data.options import SourceOptions
from benchlib.data.remote.path import ByteRange, fetching
from benchlib.data.samples import Samples, file_stamp
from benchlib.data.targets import Targets

JPEG, RAW = 0, 1

_VERSION = 2
_HEADER = struct.Struct("<HHIQQ")  # version, fields, page size, samples, offset of the allocation table
_FIELD = struct.Struct("<B16s1024s")
_ARRAY_ARGUMENTS = struct.Struct("<32QQ")  # its shape, and the length of the JSON that describes its dtype
_ALLOCATION = np.dtype([("sample", "<u8"), ("offset", "<u8"), ("size", "<u8")])
_IMAGE = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("offset", "<u8")])
_FLOAT_FIELD, _INT_FIELD, _IMAGE_FIELD, _ARRAY_FIELD = 0, 1, 2, 4
_NUMBERS = (_FLOAT_FIELD, _INT_FIELD, _ARRAY_FIELD)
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

    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path, self.disk_bytes = path, path.stat().st_size
        self.versions = FileVersions(path)
        with self.open() as file:
            version, field_count, _, count, table_at = _HEADER.unpack(self._read(file, 0, _HEADER.size))
            self._require(version == _VERSION, f"its header says version {version}, not {_VERSION}")
            self._require(count > 0, "it holds no samples")
            self._require(0 < table_at < self.disk_bytes, "it was cut short or never finished")
            described = self._read(file, _HEADER.size, field_count * _FIELD.size)
            fields = {
                n.split(b"\0")[0].decode("latin-1"): (k, a) for k, n, a in _FIELD.iter_unpack(described)
            }
            kinds = {name: kind for name, (kind, _) in fields.items()}
            self._require(len(kinds) == field_count, "two fields have one name")
            self._require(set(kinds.values()) <= set(_ROW_TYPES), "it has a field of a custom type")
            self.fields = list(kinds)
            self.x = self.image_field = self._image_field(kinds, options.x)
            row = _row_type(list(kinds.values()))
            rows = np.frombuffer(self._read(file, _HEADER.size + len(described), count * row.itemsize), row)
            columns = {name: rows[f"f{number}"] for number, name in enumerate(self.fields)}
            self.images = columns[self.image_field]
            self.sizes = self._checked_sizes(file, table_at)
            self.record = self._record(file, table_at)
        self._fields = {name: (*fields[name], columns[name]) for name in fields if kinds[name] in _NUMBERS}
        self.targets, self.stamp = Targets.unlabelled(count), digest(file_stamp(path), self.x)
        self.stored_hashes = hashes_in([self.record], count)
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
        data = read_at(file, offset, size)
        self._require(len(data) == size, "it was cut short")
        return data

    def _arrays(self, file: BinaryIO, arguments: bytes, offsets: np.ndarray) -> np.ndarray:
        *shape, length = _ARRAY_ARGUMENTS.unpack_from(arguments)
        described = re.fullmatch(
            rb'\[\["", "([<>|][biuf][1248])"\]\]', arguments[_ARRAY_ARGUMENTS.size :][:length]
        )
        self._require(described and described[1][1:] != b"f1", "its labels are no plain numbers")
        dtype = np.dtype(described[1].decode() if described else "u1")
        size = math.prod(filter(None, shape)) * dtype.itemsize
        with fetching((self.path, offset, size) for offset in (offsets if self.is_remote else ())):
            data = b"".join(self._read(file, offset, size) for offset in offsets.tolist())
        return np.frombuffer(data, dtype).reshape(len(offsets), -1)

    def _image_field(self, kinds: dict[str, int], x: str | None) -> str:
        candidates = [name for name in kinds if kinds[name] == _IMAGE_FIELD]
        choice = x or (candidates[0] if len(candidates) == 1 else "image")
        if choice not in candidates:
            raise BenchlibError(
                f"{self.path} has no image field {choice!r}. Its fields of that type: "
                f"{', '.join(candidates) or 'none'}. Choose with x=."
            )
        return choice

    def _column(self, name: str) -> Column:
        kind, arguments, values = self._fields[name]
        if kind == _ARRAY_FIELD:
            with self.open() as file:
                values = self._arrays(file, arguments, values)
        return Column(name, values, None, self.record.get("classes", ()), recorded_kind(self.record))

    def columns(self) -> Columns:
        readers = {name: partial(self._column, name) for name in self._fields}
        return Columns(str(self.path), readers, row_name=self.name)

    def _checked_sizes(self, file: BinaryIO, table_at: int) -> np.ndarray:
        """Returns each image's size in bytes. FFCV's compiled code would follow a bad offset anywhere."""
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
        if (encoded := np.where(self.images["mode"] == JPEG, entries["size"], 0)).any():
            check_sample_bytes(int(encoded.max()), self.name(int(encoded.argmax())))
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

    def byte_ranges(self, index: int) -> list[ByteRange]:
        return [(self.path, self.images["offset"][index], self.sizes[index])]

    def encoded(self, index: int) -> bytes | None:
        return self._stored(index) if self.images["mode"][index] == JPEG else None

    def image(self, index: int) -> Image.Image:
        mode, width, height, _ = self.images[index]
        if mode == JPEG:
            return self.decoded(index, self._stored(index))
        pixels = np.frombuffer(self._stored(index), np.uint8).reshape(height, width, 3)
        return with_channels(from_array(pixels), self.channels)


@dataclass(frozen=True)
class BetonStorage(ImageStorage):
    fit: str = "long"


def _encode(samples: Samples, storage: BetonStorage, indices: np.ndarray) -> list[tuple[bytes, int, int]]:
    encoded = []
    for index in fetched_in_turn(samples, indices):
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


def _label_field(labels: np.ndarray) -> tuple[int, bytes]:
    """Returns the type and the arguments of the beton field for these labels."""
    if labels.ndim == 1:
        return _INT_FIELD if labels.dtype.kind == "i" else _FLOAT_FIELD, b""
    described = json.dumps(labels.dtype.descr).encode()
    return _ARRAY_FIELD, _ARRAY_ARGUMENTS.pack(labels.shape[1], *[0] * 31, len(described)) + described


def write_beton(samples: Samples, path: Path, storage: BetonStorage, workers: int, record: Record) -> None:
    count, order = len(samples), storage.rows(len(samples))
    (kind, arguments), labels = _label_field(samples.labels), samples.labels[order]
    rows, beside = np.zeros(count, _row_type([_IMAGE_FIELD, kind])), labels[0].nbytes * (kind == _ARRAY_FIELD)
    rows["f1"] = 0 if beside else labels  # an array lies just after its image
    table = np.zeros((count, 2 if beside else 1), _ALLOCATION)
    fields = _FIELD.pack(_IMAGE_FIELD, b"image", b"") + _FIELD.pack(kind, b"label", arguments)
    mode = JPEG if storage.encoding == "jpeg" else RAW
    page, offset, row = _PAGE_BYTES, _HEADER.size + len(fields) + rows.nbytes, 0

    tasks = [order[span] for span in spans(count, _IMAGES_PER_TASK)]
    with path.open("wb") as file, ConversionBar(count) as bar:
        for images in ordered_map(partial(_encode, samples, storage), tasks, min(workers, len(tasks))):
            with bar.saving(len(images), sum(len(data) for data, _, _ in images)):
                for data, width, height in images:
                    # No sample may cross a page border. Doubling the page keeps that true of earlier ones.
                    while len(data) + beside > page:
                        page *= 2
                    if offset % page + len(data) + beside > page:
                        offset += -offset % page
                    file.seek(offset)
                    file.write(data)
                    rows["f0"][row], table[row] = (mode, width, height, offset), (row, offset, len(data))
                    if beside:
                        file.write(labels[row].tobytes())
                        rows["f1"][row], table[row, 1] = offset + len(data), (row, offset + len(data), beside)
                    offset, row = offset + len(data) + beside, row + 1
        text = json.dumps(record).encode()
        file.write(text + _TRAILER.pack(len(text), _MAGIC))
        table_at = file.tell()
        file.write(table.tobytes())
        file.seek(0)
        file.write(_HEADER.pack(_VERSION, 2, page, count, table_at) + fields + rows.tobytes())


def _list(path: Path, options: SourceOptions) -> Listing:
    beton = Beton(path, options)
    return Listing(beton, beton.columns(), options.y)


BETON = Format("beton", _list, write_beton, BetonStorage, (".beton",))
