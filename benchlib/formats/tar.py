"""Tar shards in WebDataset's convention: the files of a sample share their name up to the first dot."""

import io
import json
import os
import posixpath
import tarfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchlib.errors import BenchlibError
from benchlib.formats.format import Format
from benchlib.formats.shards import Sharded, ShardStorage, image_files_in_turn
from benchlib.formats.tar_index import AT, KEY, RECORD_MARK, SIZE, index_of
from benchlib.formats.version import NEWEST_VERSION, read_record, write_record
from benchlib.limits import usable_cores
from benchlib.parallel import ordered_map
from benchlib.progress import Bar
from benchlib.sources.extents import Extents
from benchlib.sources.left_out import without_rows
from benchlib.sources.local_files import changed, read_at
from benchlib.sources.options import SourceOptions
from benchlib.sources.remote.path import ByteRange
from benchlib.sources.samples import Samples, spread_over_landmarks
from benchlib.sources.tables import Table

if TYPE_CHECKING:
    import pandas as pd

_MANY_BYTES = 1 << 30  # to index, for which processes are worth starting


def _parsed(text: object) -> dict[str, Any]:
    try:
        value = json.loads(text) if isinstance(text, str) else {}
    except ValueError:
        return {}  # so it has no target, which is reported with its name
    return value if isinstance(value, dict) else {"json": value}


def _fields(index: "pd.DataFrame", options: SourceOptions) -> "pd.DataFrame":
    """The small members, what their JSON holds, and the folder that a sample is in."""
    import pandas as pd

    fields = index[[name for name in index if name != KEY and not name.startswith((AT, SIZE))]]
    asked = [*np.atleast_1d(options.y or ()).tolist(), *filter(None, [options.group])]
    if "cls" in fields and set(asked) <= set(fields):
        return fields.drop(columns="json", errors="ignore")
    if "json" in fields:
        inner = pd.DataFrame([*map(_parsed, fields.pop("json"))])
        fields = fields.join(inner[inner.columns.difference(fields.columns, sort=False)])
    folders = index[KEY].map(lambda key: posixpath.basename(posixpath.dirname(key)))
    return fields.assign(folder=folders) if folders.nunique() > 1 and "folder" not in fields else fields


class TarShards(Sharded):
    format, per_sample = "tar", (*Sharded.per_sample, "starts", "sizes")

    def __init__(self, path: Path, shards: Sequence[Path], options: SourceOptions) -> None:
        import pandas as pd
        import pyarrow.parquet

        super().__init__(path, shards)
        tables, workers = [], min(usable_cores(), len(shards)) if self.disk_bytes > _MANY_BYTES else 1
        with Bar("Indexing", len(shards), " shards") as bar:
            for file in ordered_map(index_of, shards, workers):
                tables.append(pyarrow.parquet.ParquetFile(file).read(use_threads=False))
                bar.update()
        records = [json.loads(table.schema.metadata[b"record"]) for table in tables]
        self.record = read_record(records[0], shards[0]) if records[0] else {}
        if other := next(
            (shard for shard, text in zip(shards, records, strict=True) if text != records[0]), None
        ):
            raise BenchlibError(f"{other} is from another conversion than {shards[0]}. Load them apart.")
        index = pd.concat([table.to_pandas(use_threads=False) for table in tables], ignore_index=True)
        self.shard_of = np.repeat(np.arange(len(shards), dtype=np.int32), [*map(len, tables)])
        self.keys = index[KEY].array
        self._choose_images(index, options.x)
        table = Table(_fields(index, options).set_axis(index[KEY]), str(path))
        self.without_target = self._describe(table, options, {})

    def _choose_images(self, index: "pd.DataFrame", x: str | None) -> None:
        kinds = [name.removeprefix(AT) for name in index if name.startswith(AT)]
        chosen = [kind for kind in kinds if x is None or kind in str(x).lower().split(";")]
        if not chosen:
            raise BenchlibError(
                f"{self.path} has no images{f' with the extension {x}' * bool(x)}. It has: "
                f"{', '.join(kinds) or 'none'}."
            )
        starts, sizes = (index[[mark + kind for kind in chosen]] for mark in (AT, SIZE))
        if (several := starts.notna().sum(axis=1).to_numpy() > 1).any():
            raise BenchlibError(
                f"{self.name(several.argmax())} has several images. Choose with x= from: {', '.join(kinds)}."
            )
        self.x = ";".join(chosen)
        self.starts, self.sizes = (part.max(axis=1).fillna(-1).to_numpy(np.int64) for part in (starts, sizes))

    def encoded(self, index: int) -> bytes:
        with self.open_shard(self.shard_of[index]) as file:
            data = read_at(file, self.starts[index], self.sizes[index])
        if len(data) < self.sizes[index]:
            raise changed(self.shards[self.shard_of[index]], "cut short")
        return data

    def sample(self, count: int) -> Samples:
        return self.only(np.isin(np.arange(len(self)), spread_over_landmarks(len(self), count)))

    def byte_ranges(self, index: int) -> list[ByteRange]:
        return [(self.shards[self.shard_of[index]], self.starts[index], self.sizes[index])]

    def extents(self) -> Extents:
        if self.is_remote:
            return Extents.nowhere(len(self))
        names = [os.fsencode(shard.relative_to(shard.anchor)) for shard in self.shards]
        lengths = np.array([*map(len, names)])
        return Extents(
            (lengths.cumsum() - lengths)[self.shard_of],
            lengths[self.shard_of],
            memory=np.frombuffer(b"".join(names), np.uint8),
            folder=Path(self.shards[0].anchor),
            within=(self.starts, self.sizes),
        )


def _open_shards(path: Path, shards: Sequence[Path], options: SourceOptions) -> Samples:
    samples = TarShards(path, shards, options)

    def problem(row: int) -> str:
        return f"{samples.name(row)} has no {'image' if samples.starts[row] < 0 else 'target'}"

    return without_rows(samples, samples.without_target | (samples.starts < 0), problem, options.on_error)


def _write(samples: Samples, path: Path, storage: ShardStorage, workers: int) -> None:
    record = write_record(NEWEST_VERSION, exif=samples.exif, **samples.targets.to_record(), **asdict(storage))
    with tarfile.open(
        path, "w", format=tarfile.PAX_FORMAT, pax_headers={"comment": RECORD_MARK + record}
    ) as archive:
        for index, data, extension in image_files_in_turn(samples, storage, workers):
            label = samples.labels[index]
            is_class = samples.targets.kind == "class"
            target = {"cls": str(label)} if is_class else {"json": json.dumps({"target": label.tolist()})}
            for ending, content in {
                extension: data,
                **{k: text.encode() for k, text in target.items()},
            }.items():
                member = tarfile.TarInfo(f"{samples.row_in_source(index):09}.{ending}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            archive.members.clear()  # type: ignore[attr-defined]


TAR = Format(
    "tar",
    lambda path, options: _open_shards(path, [path], options),
    _write,
    ShardStorage,
    (".tar",),
    recognises=lambda path: path.name.lower().endswith(
        (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
    ),
    open_shards=_open_shards,
)
