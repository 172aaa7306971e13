"""Tar shards: in WebDataset's convention, where a sample's files share their name, or of plain folders."""

import copy
import io
import json
import math
import os
import posixpath
import tarfile
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.base.limits import usable_cores
from benchlib.data.annotations.cells import CAPTIONS, MASK_FILES, Annotations, FileCells
from benchlib.data.columns import Columns
from benchlib.data.extents import Extents
from benchlib.data.formats.annotated_copies import (
    FIELDS,
    as_recorded,
    captions_of,
    cell_of,
    from_cells,
    recorded_holding,
)
from benchlib.data.formats.format import Format
from benchlib.data.formats.record import Record, read_record
from benchlib.data.formats.shard_tables import table_of_all
from benchlib.data.formats.shards import Sharded, ShardStorage, image_files_in_turn
from benchlib.data.formats.tar_index import (
    AT,
    KEY,
    LONGEST_TEXT,
    RECORD_MARK,
    SIZE,
    TEXTS,
    VERSION,
    Members,
    append_index,
    as_text,
    index_of,
    parsed_json,
)
from benchlib.data.formats.tar_stream import rows_of_tar
from benchlib.data.listing import Folders, Listing
from benchlib.data.local_files import changed, read_at
from benchlib.data.meaning.label_column import is_like_a_label
from benchlib.data.options import SourceOptions
from benchlib.data.remote.bucket import MOST_GAP_BYTES
from benchlib.data.remote.path import ByteRange, RemotePath, fetching
from benchlib.data.samples import Samples
from benchlib.data.split_words import side_of
from benchlib.data.tables import Table
from benchlib.order.spread import spread_over_landmarks

if TYPE_CHECKING:
    import pandas as pd

_MANY_BYTES = 1 << 30  # to index, for which processes are worth starting
_MASK = "mask.png"  # the extension of a mask in a copy


def _texts(cells: "pd.Series") -> "pd.Series":
    """Decodes a column of the index. Most have few different cells, each of which is decoded once."""
    import pandas as pd

    places, distinct = cells.factorize()
    texts = [cell.decode(errors="surrogateescape") for cell in distinct.tolist()]
    return pd.Series(np.array([*texts, None], object)[places], dtype=object)


def _fields(index: "pd.DataFrame", options: SourceOptions) -> "pd.DataFrame":
    """Returns the small members of each sample. A JSON member gives a column for each of its keys."""
    import pandas as pd

    fields = {name: index[name] for name in index if name != KEY and not name.startswith((AT, SIZE))}
    jsons = {name: fields.pop(name) for name in list(fields) if name.rpartition(".")[2] == "json"}
    asked = [
        *np.atleast_1d(options.y or ()).tolist(),
        *filter(None, [options.group]),
        *(options.columns or ()),
    ]
    usual = "txt" if options.target == "text" else "cls"
    needs_no_json = usual in fields and set(asked) <= set(fields)
    fields = {name: _texts(cells) for name, cells in fields.items()}
    for name, cells in jsons.items():
        first = parsed_json(_texts(cells.dropna()[:1])[0], name)
        if needs_no_json and not any(isinstance(cell, str) and side_of(cell) for cell in first.values()):
            continue  # it says no split, and parsing a million takes seconds
        inner = pd.DataFrame([parsed_json(text, name) for text in _texts(cells)], dtype=object)
        fields |= {key: _as_numbers_if_all_are(inner[key]) for key in inner if key not in fields}
    return pd.DataFrame(fields, index=index.index)


def _as_numbers_if_all_are(cells: "pd.Series") -> "pd.Series":
    is_numeric = all(isinstance(cell, int | float) for cell in cells.dropna())
    return cells.infer_objects() if is_numeric else cells


class TarShards(Sharded):
    format, per_sample = "tar", (*Sharded.per_sample, "starts", "sizes", "extension_of")

    def __init__(self, path: Path, shards: Sequence[Path], options: SourceOptions) -> None:
        import pandas as pd
        import pyarrow

        super().__init__(path, shards)
        processes = min(usable_cores(), len(shards)) if self.disk_bytes > _MANY_BYTES else 1
        whole, abouts = table_of_all(path, shards, index_of, ("tar", VERSION), processes)
        as_arrow = {pyarrow.binary(): pd.ArrowDtype(pyarrow.binary())}.get
        index = whole.to_pandas(use_threads=False, types_mapper=as_arrow)
        self.shard_of = np.repeat(np.arange(len(shards), dtype=np.int32), [about["rows"] for about in abouts])
        self.keys = index[KEY].array
        texts = [about["record"] for about in abouts]
        is_copy_with_masks = texts[0] and recorded_holding(read_record(texts[0], shards[0])) == MASK_FILES
        self._choose_images(index, options.x, _MASK if is_copy_with_masks else options.masks)
        self._describe(
            [read_record(text, shard) if text else {} for text, shard in zip(texts, shards, strict=True)],
            options,
        )
        self._listed = index, abouts

    def listing(self, options: SourceOptions) -> Listing:
        index, abouts = vars(self).pop("_listed")
        lacks_image = self.starts < 0, lambda row: f"{self.name(row)} has no image"
        if recorded_holding(self.record):
            columns = Columns(str(self.path), row_name=self.name)
            return Listing(self, columns, None, None, *lacks_image, annotations=self._recorded(index))
        fields = _fields(index, options)
        label = "cls" if "cls" in fields else "target"
        columns = self.columns(Table(fields, str(self.path)), label, {})
        y = "cls" if options.y is None and "cls" in fields else options.y
        tables = [table for about in abouts for table in about["tables"]]
        if (
            tables
            and y is None
            and not (options.unlabelled or options.masks)
            and not any(map(is_like_a_label, columns.names))
        ):
            raise BenchlibError(
                f"{self.path} has the table {tables[0]}, which may hold its labels and splits. Unpack it and "
                "give that folder, or take its folders for the classes with y='folder'."
            )
        names = [name for about in abouts for name in about["folders"]]
        folders = None
        if not self.record:
            parents = _texts(index[KEY].map(posixpath.dirname)) if any(names) else [""] * len(self)
            folders = Folders.of(parents, is_tree=True, empty=names)
        return Listing(self, columns, y, folders, *lacks_image, masks_in=partial(self._masks_in, index))

    def _masks_in(self, index: "pd.DataFrame", extension: str) -> Annotations:
        masks = copy.copy(self)
        masks._choose_images(index, extension, None)
        return Annotations(MASK_FILES, FileCells(masks), is_missing=masks.starts < 0)

    def _recorded(self, index: "pd.DataFrame") -> Annotations:
        """Returns the annotations in a copy that benchlib wrote."""
        if (holds := recorded_holding(self.record)) == MASK_FILES:
            return as_recorded(self.record, self._masks_in(index, _MASK))
        cells = index["json"].tolist() if "json" in index else [None] * len(self)
        if holds == CAPTIONS:
            cells = [parsed_json(text, "json").get(FIELDS[CAPTIONS]) for text in _texts(index["json"])]
        return from_cells(self.record, cells)

    def member_name(self, index: int) -> str:
        """Returns the path of a sample's image in its shard."""
        return f"{self.key(index)}.{self._extensions[self.extension_of[index]]}"

    def lasting_name(self, index: int) -> str:
        """Returns a sample's name. In a tar of class folders, it is the one that those give on disk."""
        if self.folders_above_classes is None:
            return self.key(index)
        names = [name for name in self.member_name(index).split("/") if name not in ("", ".", "..")]
        return "/".join(names[self.folders_above_classes :])

    def _choose_images(self, index: "pd.DataFrame", x: str | None, masks: str | None) -> None:
        kinds = [name.removeprefix(AT) for name in index if name.startswith(AT)]
        kinds = [kind for kind in kinds if kind.lower() != (masks or "").lower()]
        chosen = [kind for kind in kinds if x is None or kind.lower() in str(x).lower().split(";")]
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
        self.x, self._extensions = ";".join(chosen), chosen
        self.extension_of = starts.notna().to_numpy().argmax(axis=1).astype(np.int32)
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

    def _fetch_rows(self, first: int, out: np.ndarray) -> None:
        """Fills `out` with the bytes of consecutive remote samples. Neighbours share one request's memory."""
        rows = slice(first, first + len(out))
        shards, starts, stops = self.shard_of[rows], self.starts[rows], self.starts[rows] + self.sizes[rows]
        gaps = starts[1:] - stops[:-1]
        is_apart = (np.diff(shards) != 0) | (gaps < 0) | (gaps > MOST_GAP_BYTES)
        bucket = cast(RemotePath, self.shards[shards[0]]).bucket
        if bucket.disk_cache:  # which must know a sample again, whatever it was read with
            is_apart[:] = True
        runs = list(pairwise([0, *(np.flatnonzero(is_apart) + 1).tolist(), len(out)]))
        ranges: list[ByteRange] = [
            (self.shards[shards[a]], starts[a], stops[b - 1] - starts[a]) for a, b in runs
        ]
        with fetching(ranges):
            for (a, b), (shard, start, size) in zip(runs, ranges, strict=True):
                data = np.frombuffer(shard.bucket.view(shard.piece(start, size)), np.uint8)
                for slot in range(a, b):
                    out[slot] = data[starts[slot] - start : stops[slot] - start]

    def extents(self) -> Extents:
        if self.is_remote:
            return Extents.nowhere(len(self), self._fetch_rows)
        names = [os.fsencode(shard.relative_to(shard.anchor)) for shard in self.shards]
        lengths = np.array([*map(len, names)])
        return Extents(
            (lengths.cumsum() - lengths)[self.shard_of],
            lengths[self.shard_of],
            memory=np.frombuffer(b"".join(names), np.uint8),
            folder=Path(self.shards[0].anchor),
            within=(self.starts, self.sizes),
        )


def _list(path: Path, shards: Sequence[Path], options: SourceOptions) -> Listing:
    return TarShards(path, shards, options).listing(options)


def _target_members(samples: Samples, index: int) -> dict[str, bytes]:
    """Returns the files that hold a sample's target, by their extensions."""
    targets, label = samples.targets, samples.labels[index]
    if targets.annotations is None:
        if targets.kind == "class":
            return {"cls": str(label).encode()}
        return {"json": json.dumps({"target": label.tolist()}).encode()}
    if targets.annotations.holds == MASK_FILES:
        return {_MASK: cell_of(samples, index), "json": b"{}"}  # a text member ties the two images together
    members = {"json": cell_of(samples, index)}
    if targets.annotations.holds == CAPTIONS:
        captions = captions_of(samples, index)
        members = {
            "txt": captions[0].encode(errors="surrogateescape"),
            "json": json.dumps({"captions": captions}).encode(),
        }
    if len(members["json"]) > LONGEST_TEXT:
        raise BenchlibError(f"{samples.name(index)} has over 1 MiB of annotations. Convert to Parquet.")
    return members


def _write(samples: Samples, path: Path, storage: ShardStorage, workers: int, record: Record) -> None:
    with tarfile.open(
        path, "w", format=tarfile.PAX_FORMAT, pax_headers={"comment": RECORD_MARK + json.dumps(record)}
    ) as archive:
        members = Members(folders={""})
        for index, data, extension in image_files_in_turn(samples, storage, workers):
            for ending, content in {extension: data, **_target_members(samples, index)}.items():
                member = tarfile.TarInfo(f"{samples.row_in_source(index):09}.{ending}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
                if ending in TEXTS:
                    members.texts[member.name] = as_text(content)
                else:
                    padded = math.ceil(len(content) / tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
                    members.images[member.name] = archive.offset - padded, len(content)
            archive.members.clear()  # type: ignore[attr-defined]
        append_index(archive, members)


TAR = Format(
    "tar",
    None,
    _write,
    ShardStorage,
    (".tar",),
    recognises=lambda path: path.name.lower().endswith(
        (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
    ),
    list_shards=_list,
    stream=rows_of_tar,
)
