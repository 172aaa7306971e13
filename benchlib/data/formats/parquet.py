"""Parquet as Hugging Face has it: a column of image bytes and paths, and class names in the metadata."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.annotations.cells import CAPTIONS, MASK_FILES, OBJECTS, Annotations
from benchlib.data.columns import Column, Columns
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
from benchlib.data.formats.parquet_file import bytes_in_cells, facts_about, ranges_of, reading_parquet
from benchlib.data.formats.parquet_stream import rows_of_parquet
from benchlib.data.formats.record import Record
from benchlib.data.formats.shard_tables import ShardTable, table_of_all
from benchlib.data.formats.shards import Sharded, ShardStorage, image_files_in_turn
from benchlib.data.limits import (
    MOST_COLUMN_BYTES,
    MOST_SAMPLE_BYTES,
    check_sample_bytes,
)
from benchlib.data.listing import Folders, Listing
from benchlib.data.local_files import open_bytes
from benchlib.data.meaning.label_column import is_called_label
from benchlib.data.options import SourceOptions
from benchlib.data.parquet_sizes import check_columns, column_chunks, may_expand
from benchlib.data.remote.path import fetching
from benchlib.data.samples import Samples
from benchlib.data.tables import Table
from benchlib.data.targets import Targets

_KEY, _INDEX_VERSION = "__key__", 1
_ROWS_PER_GROUP = 100  # as Hugging Face writes images


def _columns_in(options: SourceOptions, names: Sequence[str] | None, shard: Path) -> ShardTable:
    """Returns a shard's keys with those columns, by default with the ones that are likely to be needed."""
    import pyarrow
    import pyarrow.parquet

    with reading_parquet(shard), open_bytes(shard) as file:
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        facts, metadata = facts_about(parquet, shard, options), parquet.metadata
        leaves, path = [column.path for column in parquet.schema], f"{facts['x']}.path"
        asked = {*np.atleast_1d(options.y or ()).tolist(), *(options.columns or ()), options.group}
        wanted = [
            name
            for name in facts["other_columns"]
            if (name in asked or is_called_label(name) if names is None else name in names)
        ]
        paths = [path] if names is None and path in leaves else []
        check_columns(file, metadata, shard, [*wanted, *paths])
        with fetching(ranges_of([*wanted, *paths], range(metadata.num_row_groups), metadata, shard)):
            table = parquet.read(wanted, use_threads=False)
            keys = parquet.read(paths, use_threads=False).flatten().column(0) if paths else None
    keys = pyarrow.nulls(metadata.num_rows) if keys is None else keys
    columns = dict(zip(table.column_names, map(_without_dictionary, table.columns), strict=True))
    return pyarrow.table({**columns, _KEY: keys.cast(pyarrow.large_string())}), facts


def _without_dictionary(column: Any) -> Any:
    import pyarrow

    return column.cast(column.type.value_type) if pyarrow.types.is_dictionary(column.type) else column


def _first_texts(shard: Path, names: Sequence[str]) -> dict[str, str]:
    """Returns the first cell of each of those columns that holds no numbers."""
    import pyarrow
    import pyarrow.parquet

    with reading_parquet(shard), open_bytes(shard) as file:
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        kinds = {name: parquet.schema_arrow.field(name).type for name in names}
        texts = [name for name, kind in kinds.items() if "string" in str(kind) and not kind.num_fields]
        with fetching(ranges_of(texts, [0], parquet.metadata, shard)):
            first = (
                next(parquet.iter_batches(1, columns=texts, use_threads=False)).to_pylist() if texts else [{}]
            )
    return {
        name: first[0].get(name) or "" for name, kind in kinds.items() if not pyarrow.types.is_primitive(kind)
    }


class ParquetShards(Sharded):
    """Samples in Parquet shards. A row group's images are read together, and other columns only if needed."""

    format, per_sample = "parquet", (*Sharded.per_sample, "rows", "_group_of", "_row_of")

    def __init__(self, path: Path, shards: Sequence[Path], options: SourceOptions) -> None:
        super().__init__(path, shards)
        self._footers: dict[int, Any] = {}
        self._last: tuple[int, Any] = (-1, None)
        table, facts = self._read_columns(options, None)
        for name, what in (("class_names", "names its classes"), ("bytes_column", "stores its images")):
            if other := next(
                (s for s, own in zip(shards, facts, strict=True) if own[name] != facts[0][name]), None
            ):
                raise BenchlibError(f"{other} {what} otherwise than {shards[0]}. Load them apart.")
        self.x, self._column = facts[0]["x"], facts[0]["bytes_column"]
        self._groups = [(n, group) for n, own in enumerate(facts) for group in range(len(own["group_rows"]))]
        lengths = np.array([rows for own in facts for rows in own["group_rows"]], np.int64)
        if not lengths.sum():
            raise BenchlibError(f"{path} has no rows.")
        self._group_of = np.repeat(np.arange(len(lengths)), lengths)
        self.rows = np.arange(lengths.sum())  # each sample's, counted over all shards
        self._row_of = self.rows - (lengths.cumsum() - lengths)[self._group_of]
        counts = np.array([own["rows"] for own in facts])
        self.shard_of = np.repeat(np.arange(len(shards), dtype=np.int32), counts)
        keys = table[_KEY].to_pandas().astype("string")
        if len(unnamed := np.flatnonzero(keys.isna())):
            places = zip(
                self.shard_of[unnamed],
                unnamed - (counts.cumsum() - counts)[self.shard_of[unnamed]],
                strict=True,
            )
            keys.iloc[unnamed] = [f"{shards[shard].name}:{row}" for shard, row in places]
        self.keys = keys.array
        self._describe([own["record"] for own in facts], options)
        self._listed = table, facts

    def _read_columns(self, options: SourceOptions, names: Sequence[str] | None) -> tuple[Any, list[Any]]:
        purpose = (
            "parquet",
            _INDEX_VERSION,
            names,
            options.x,
            options.masks,
            options.y,
            options.columns,
            options.group,
        )
        return table_of_all(self.path, self.shards, partial(_columns_in, options, names), purpose)

    def listing(self, options: SourceOptions) -> Listing:
        (table, facts), masks_in = vars(self).pop("_listed"), partial(self._masks_in, options)

        def cells(name: str) -> Any:
            holder = table if name in table.column_names else self._read_columns(options, [name])[0]
            return holder.select([name]).to_pandas(use_threads=False, ignore_metadata=True)

        if holds := recorded_holding(self.record):
            if holds == MASK_FILES:
                annotations = as_recorded(self.record, masks_in(FIELDS[holds]))
            else:
                annotations = from_cells(self.record, cells(FIELDS[holds]).iloc[:, 0])
            return Listing(self, Columns(str(self.path), row_name=self.name), annotations=annotations)
        class_names, first = facts[0]["class_names"], int(self.shard_of[0])

        def column(name: str) -> Column:
            return self.columns(Table(cells(name), str(self.path)), "label", class_names)[name]

        names = Table.without_index(dict.fromkeys(name for own in facts for name in own["other_columns"]))
        columns = Columns(
            str(self.path),
            {name: partial(column, name) for name in names},
            _first_texts(
                self.shards[first], [name for name in facts[first]["other_columns"] if name in names]
            ),
            [name for name in names if class_names.get(name)],
            self.name,
        )
        paths = self.keys.tolist()
        in_folders = any("/" in path for path in paths)
        folders = (
            Folders.of((path.rpartition("/")[0] for path in paths), is_tree=False) if in_folders else None
        )
        return Listing(self, columns, options.y, folders, masks_in=masks_in)

    def _masks_in(self, options: SourceOptions, column: str) -> Annotations:
        return cached_masks(ParquetShards(self.path, self.shards, replace(options, x=column, masks=None)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": (-1, None), "_footers": {}}

    def _read_group(self, group: int) -> list[np.ndarray]:
        """Returns the bytes of each image in a row group."""
        import pyarrow
        import pyarrow.parquet

        number, within = self._groups[group]
        shard = self.shards[number]
        with (
            reading_parquet(shard),
            open_bytes(shard) if self.is_remote else pyarrow.OSFile(str(shard)) as file,
        ):
            self._versions[number].check(opening=True)
            if number not in self._footers:
                self._footers[number] = pyarrow.parquet.read_metadata(file)
            chunks = column_chunks(self._footers[number], within)
            repeats = any(
                c.path_in_schema == self._column and may_expand(c, MOST_COLUMN_BYTES) for c in chunks
            )
            options = {
                "metadata": self._footers[number],
                "pre_buffer": False,
                "read_dictionary": [self._column] if repeats else None,
                "page_checksum_verification": True,
            }
            table = pyarrow.parquet.ParquetFile(file, **options).read_row_group(
                within, [self._column], use_threads=False
            )
            return [cell for chunk in table.flatten().column(0).chunks for cell in bytes_in_cells(chunk)]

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
    """Returns the labels' type in Arrow, and their feature in Hugging Face's words."""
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


PARQUET = Format(
    "parquet", None, _write, ShardStorage, (".parquet",), list_shards=_list, stream=rows_of_parquet
)
