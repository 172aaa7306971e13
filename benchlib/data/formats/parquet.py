"""Parquet as Hugging Face has it: a column of image bytes and paths, and class names in the metadata."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.annotations.cells import CAPTIONS, MASK_FILES, OBJECTS, Annotations
from benchlib.data.columns import Columns
from benchlib.data.extents import Blocks, Extents
from benchlib.data.formats.annotated_copies import (
    FIELDS,
    as_recorded,
    cached_masks,
    captions_of,
    cell_of,
    from_cells,
    recorded_holding,
)
from benchlib.data.formats.format import Format
from benchlib.data.formats.record import Record, read_record
from benchlib.data.formats.shards import Sharded, ShardStorage, image_files_in_turn
from benchlib.data.limits import (
    MOST_COLUMN_BYTES,
    MOST_ROW_GROUP_BYTES,
    MOST_SAMPLE_BYTES,
    check_sample_bytes,
)
from benchlib.data.listing import Folders, Listing
from benchlib.data.local_files import open_bytes
from benchlib.data.options import SourceOptions
from benchlib.data.parquet_sizes import check_columns, column_chunks, may_expand
from benchlib.data.remote.path import ByteRange, fetching
from benchlib.data.samples import Samples
from benchlib.data.tables import Table
from benchlib.data.targets import Targets

_ROWS_PER_GROUP = 100  # as Hugging Face writes images


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise BenchlibError(f"Cannot read {path} as Parquet: {cause}. Write or fetch it again.") from error


def _image_columns(schema: Any) -> dict[str, str]:
    """Each column of bytes by its name, with the path of those bytes."""
    import pyarrow

    def is_bytes(kind: Any) -> bool:
        return kind in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())

    structs = [f for f in schema if pyarrow.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    return {f.name: f"{f.name}.bytes" for f in structs} | {f.name: f.name for f in schema if is_bytes(f.type)}


def _holds_no_bytes(metadata: Any, column: str) -> bool:
    chunks = [
        chunk
        for group in range(metadata.num_row_groups)
        for chunk in column_chunks(metadata, group)
        if chunk.path_in_schema == column
    ]
    counts = [chunk.statistics and chunk.statistics.null_count for chunk in chunks]
    return bool(metadata.num_rows) and None not in counts and sum(counts) == metadata.num_rows


def holds_images(path: Path) -> bool:
    """Returns False for a Parquet file without the bytes of images, which may be a table that names them."""
    import pyarrow.parquet

    with _reading(path), open_bytes(path) as file:
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        columns = _image_columns(parquet.schema_arrow).values()
        return not all(_holds_no_bytes(parquet.metadata, column) for column in columns)


def class_names_in(schema: Any) -> dict[str, list[str]]:
    try:
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {})
        inner = {name: f[0] if isinstance(f, list) else f.get("feature", f) for name, f in features.items()}
        return {name: [*map(str, feature["names"])] for name, feature in inner.items() if "names" in feature}
    except (AttributeError, TypeError, IndexError, RecursionError):
        raise ValueError("its metadata is not as Hugging Face writes it") from None


def _cells(array: Any) -> list[np.ndarray]:
    """Returns a view of each cell's bytes. Cells that repeat an entry of a dictionary share its memory."""
    import pyarrow

    if isinstance(array, pyarrow.DictionaryArray):
        entries = [*_cells(array.dictionary), np.zeros(0, np.uint8)]
        return [entries[-1 if place is None else place] for place in array.indices.to_pylist()]
    array = array.cast(pyarrow.large_binary())
    _, offsets, buffer = array.buffers()
    ends = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
    data = np.frombuffer(buffer or b"", np.uint8)
    return [data[start:stop] for start, stop in pairwise(ends.tolist())]


def _ranges_without(left_out: Collection[str], metadata: Any, shard: Path) -> Iterator[ByteRange]:
    """Where the other columns lie, in every row group."""
    for group in range(metadata.num_row_groups):
        for column in column_chunks(metadata, group):
            if column.path_in_schema not in left_out:
                yield (
                    shard,
                    column.dictionary_page_offset or column.data_page_offset,
                    column.total_compressed_size,
                )


class ParquetShards(Sharded):
    """A row group is read as a whole."""

    format, per_sample = "parquet", (*Sharded.per_sample, "rows", "_group_of", "_row_of")

    def __init__(self, path: Path, shards: Sequence[Path], options: SourceOptions) -> None:
        import pandas as pd

        super().__init__(path, shards)
        self._metadata: list[Any] = []
        self._last: tuple[int, Any] = (-1, None)
        self._records: list[Record] = []
        frames, keys, names = zip(*(self._read_columns(n, options) for n in range(len(shards))), strict=True)
        if other := next((s for s, own in zip(shards, names, strict=True) if own != names[0]), None):
            raise BenchlibError(f"{other} names its classes otherwise than {shards[0]}. Load them apart.")
        self._groups = [(n, g) for n, data in enumerate(self._metadata) for g in range(data.num_row_groups)]
        lengths = np.array([self._metadata[n].row_group(g).num_rows for n, g in self._groups], np.int64)
        if not lengths.sum():
            raise BenchlibError(f"{path} has no rows.")
        self._group_of = np.repeat(np.arange(len(lengths)), lengths)
        self.rows = np.arange(lengths.sum())  # each sample's, counted over all shards
        self._row_of = self.rows - (lengths.cumsum() - lengths)[self._group_of]
        self.shard_of = np.repeat(np.arange(len(shards), dtype=np.int32), [*map(len, keys)])
        self.keys = pd.concat(keys).array
        self._describe(self._records, options)
        self._fields = pd.concat(frames, ignore_index=True).reindex(range(len(self.keys))), names[0]

    def listing(self, options: SourceOptions) -> Listing:
        frame, class_names = vars(self).pop("_fields")
        masks_in = partial(self._masks_in, options)
        if holds := recorded_holding(self.record):
            if holds == MASK_FILES:
                annotations = as_recorded(self.record, masks_in(FIELDS[holds]))
            else:
                annotations = from_cells(self.record, frame[FIELDS[holds]])
            return Listing(self, Columns(str(self.path), row_name=self.name), annotations=annotations)
        columns = self.columns(Table(frame, str(self.path)), "label", class_names)
        paths = self.keys.tolist()
        in_folders = any("/" in path for path in paths)
        folders = (
            Folders.of((path.rpartition("/")[0] for path in paths), is_tree=False) if in_folders else None
        )
        return Listing(self, columns, options.y, folders, masks_in=masks_in)

    def _masks_in(self, options: SourceOptions, column: str) -> Annotations:
        return cached_masks(ParquetShards(self.path, self.shards, replace(options, x=column, masks=None)))

    def _read_columns(self, number: int, options: SourceOptions) -> tuple[Any, Any, dict[str, list[str]]]:
        """All but images, a key for each row, and the names of classes by column."""
        import pandas as pd
        import pyarrow.parquet

        shard = self.shards[number]
        with _reading(shard), self.open_shard(number) as file:
            parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
            schema, images = parquet.schema_arrow, _image_columns(parquet.schema_arrow)
            noted = (schema.metadata or {}).get(b"benchlib")
            self._records.append(read_record(noted, shard) if noted else {})
            x = options.x or self.x or ("image" if recorded_holding(self._records[-1]) else "")
            chosen = [
                name
                for name in images
                if (x or name).lower() == name.lower() != (options.masks or "").lower()
            ]
            if len(chosen) != 1:
                listed = ", ".join(images or schema.names)
                raise BenchlibError(f"Cannot tell the images in {shard}. Choose with x= from: {listed}.")
            self.x, self._column = chosen[0], images[chosen[0]]
            self._metadata.append(parquet.metadata)
            self._check_sizes(parquet.metadata, shard)
            check_columns(file, parquet.metadata, shard, images.values())
            with fetching(
                _ranges_without(images.values(), parquet.metadata, shard) if self.is_remote else ()
            ):
                others = parquet.read(
                    [name for name in schema.names if name not in images], use_threads=False
                )
                keys = f"{shard.name}:" + pd.Series(range(parquet.metadata.num_rows)).astype("string")
                if f"{self.x}.path" in (column.path for column in parquet.schema):
                    paths = parquet.read([f"{self.x}.path"], use_threads=False).flatten().column(0)
                    keys = paths.to_pandas().astype("string").fillna(keys)
            return others.to_pandas(use_threads=False, ignore_metadata=True), keys, class_names_in(schema)

    def _check_sizes(self, metadata: Any, shard: Path) -> None:
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            check_sample_bytes(group.total_byte_size // max(1, group.num_rows), f"A sample in {shard}")
            if group.total_byte_size > MOST_ROW_GROUP_BYTES:
                raise BenchlibError(
                    f"{shard} has a row group of over 4 GiB. Write it with row_group_size=100."
                )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": (-1, None)}

    def _read_group(self, group: int) -> list[np.ndarray]:
        """Returns the bytes of each image in a row group."""
        import pyarrow
        import pyarrow.parquet

        number, within = self._groups[group]
        shard, chunks = self.shards[number], column_chunks(self._metadata[number], within)
        repeats = any(c.path_in_schema == self._column and may_expand(c, MOST_COLUMN_BYTES) for c in chunks)
        with _reading(shard), open_bytes(shard) if self.is_remote else pyarrow.OSFile(str(shard)) as file:
            self._versions[number].check(opening=True)
            options = {
                "metadata": self._metadata[number],
                "pre_buffer": False,
                "read_dictionary": [self._column] if repeats else None,
                "page_checksum_verification": True,
            }
            table = pyarrow.parquet.ParquetFile(file, **options).read_row_group(
                within, [self._column], use_threads=False
            )
            return [cell for chunk in table.flatten().column(0).chunks for cell in _cells(chunk)]

    def _bytes_of(self, index: int, group: list[np.ndarray]) -> np.ndarray:
        image = group[self._row_of[index]]
        if len(image) > MOST_SAMPLE_BYTES:  # since the name takes time
            check_sample_bytes(len(image), self.name(index))
        return image

    def encoded(self, index: int) -> bytes:
        if (last := self._last)[0] != self._group_of[index]:
            last = self._last = self._group_of[index], self._read_group(self._group_of[index])
        return self._bytes_of(index, last[1]).tobytes()

    def _read_rows(self, start: int, out: np.ndarray) -> None:
        group = self._read_group(self._group_of[start])
        for slot in range(len(out)):
            out[slot] = self._bytes_of(start + slot, group)

    def blocks(self) -> Blocks:
        starts = np.flatnonzero(np.diff(self._group_of, prepend=-1))
        rows, size = int(np.diff(starts, append=len(self)).max()), max(1, self.disk_bytes // len(self))
        return Blocks(rows, (), False, rows > 1, np.dtype(object), starts, size)

    def extents(self) -> Extents:
        return Extents.nowhere(len(self), self._read_rows)

    def close(self) -> None:
        self._last = (-1, None)


def _list(path: Path, shards: Sequence[Path], options: SourceOptions) -> Listing:
    return ParquetShards(path, shards, options).listing(options)


def _label_column(targets: Targets) -> tuple[Any, dict[str, Any]]:
    """Its type in Arrow, and its feature in Hugging Face's words."""
    import pyarrow

    if annotations := targets.annotations:
        text = {"dtype": "string", "_type": "Value"}
        columns: dict[str, tuple[Any, dict[str, Any]]] = {
            MASK_FILES: (
                pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()}),
                {"_type": "Image"},
            ),
            OBJECTS: (pyarrow.string(), text),
            CAPTIONS: (pyarrow.list_(pyarrow.string()), {"feature": text, "_type": "Sequence"}),
        }
        return columns[annotations.holds]
    if targets.kind == "class":
        return pyarrow.int64(), {"names": targets.classes, "_type": "ClassLabel"}
    value = {"dtype": "float32", "_type": "Value"}
    if targets.values.ndim == 1:
        return pyarrow.float32(), value
    return pyarrow.list_(pyarrow.float32()), {"feature": value, "_type": "Sequence"}


def _label_cells(samples: Samples, indices: list[int]) -> list[Any]:
    if (annotations := samples.targets.annotations) is None:
        return list(samples.labels[indices].tolist())
    if annotations.holds == CAPTIONS:
        return [captions_of(samples, index) for index in indices]
    cells = [cell_of(samples, index) for index in indices]
    return [
        cell.decode() if annotations.holds == OBJECTS else {"bytes": cell, "path": None} for cell in cells
    ]


def _write(samples: Samples, path: Path, storage: ShardStorage, workers: int, record: Record) -> None:
    import pyarrow
    import pyarrow.parquet

    label = FIELDS[samples.targets.annotations.holds] if samples.targets.annotations else "label"
    label_type, label_feature = _label_column(samples.targets)
    features = {"info": {"features": {"image": {"_type": "Image"}, label: label_feature}}}
    image_type = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    schema = pyarrow.schema(
        {"image": image_type, label: label_type},
        {"huggingface": json.dumps(features), "benchlib": json.dumps(record)},
    )
    files = image_files_in_turn(samples, storage, workers)
    # Images are compressed already, and no two are alike.
    options = {"compression": "none", "use_dictionary": False, "write_statistics": ["label"]}
    with pyarrow.parquet.ParquetWriter(path, schema, **options) as writer:
        while group := list(islice(files, _ROWS_PER_GROUP)):
            images = [
                {"bytes": data, "path": f"{samples.row_in_source(i):09}.{ending}"}
                for i, data, ending in group
            ]
            labels = _label_cells(samples, [index for index, _, _ in group])
            writer.write_table(pyarrow.table({"image": images, label: labels}, schema))


PARQUET = Format("parquet", None, _write, ShardStorage, (".parquet",), list_shards=_list)
