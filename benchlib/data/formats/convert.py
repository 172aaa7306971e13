"""`benchlib.convert`."""

import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, check_int
from benchlib.base.signatures import parsed, takes_options_of
from benchlib.base.system import atomic, flush_to_disk, writing
from benchlib.data.formats.convert_arguments import ConvertArguments
from benchlib.data.formats.format import Format
from benchlib.data.formats.hdf5.format import HDF5
from benchlib.data.formats.hdf5.rechunk import RECHUNKING, rechunk, rechunkable_datasets
from benchlib.data.formats.litdata import LITDATA
from benchlib.data.formats.location import Location, Source, as_path, locate
from benchlib.data.formats.outputs import (
    check_may_replace,
    existing_shards,
    mark_untouched,
    provenance,
    replace_shards,
    restore_earlier_shards,
    shard_paths,
)
from benchlib.data.formats.record import Record, packed_hashes
from benchlib.data.formats.source import read_source
from benchlib.data.formats.storage import Storage
from benchlib.data.formats.table import format_by_suffix, known_suffixes
from benchlib.data.formats.writing import write, write_shards
from benchlib.data.image_files import ImageFiles
from benchlib.data.options import SourceOptions
from benchlib.data.remote.connect import connected
from benchlib.data.samples import Samples
from benchlib.data.split_words import SPLIT_OF_SIDE, side_of


def _source_digest(where: Location, samples: Samples, arguments: ConvertArguments) -> str:
    """Returns what tells one source and split from another. More files in a folder leave it the same."""
    is_in_memory = bool(where.given_id or where.table_id)  # a Dataset or a DataFrame, which has no name
    rows = samples.chosen_rows() if is_in_memory else b""
    files = [*map(str, where.files)] if where.is_list else []
    table = "" if is_in_memory or where.table is None else str(where.table)
    annotated = (
        [str(where.path), samples.targets.kind, str(arguments.masks)] if samples.targets.annotations else []
    )
    sides = samples.split, arguments.val_fraction, arguments.group
    return digest(str(samples.path), files, table, rows, samples.x, *sides, *annotated)


def _record_in(format: Format, path: Path) -> Record:
    samples = format.listing(path, [path], SourceOptions(unlabelled=True)).samples
    assert samples is not None
    samples.close()
    return samples.record


def _check_destination(path: Path, samples: Samples, format: Format) -> None:
    """Refuses what even overwrite=True must not replace."""
    if path.is_dir() and not (format is LITDATA and (path / "chunks").is_dir()):
        raise BenchlibError(f"{path} is a folder. Give a file name.")
    own = [samples.path] if isinstance(samples, ImageFiles) else [samples.path, *map(Path, samples.files())]
    if path.exists() and not samples.is_remote and any(file.exists() and path.samefile(file) for file in own):
        raise BenchlibError(f"{path} is the source itself. Give another name.")


def _notes(samples: Samples, split: str | None, made: Record) -> Callable[[np.ndarray], Record]:
    """Returns a function from a file's samples to what its record notes about them."""
    hashes = samples.name_hashes()
    return lambda rows: {**made, "split": split, "name_hashes": packed_hashes(hashes[rows])}


def _write_set(
    samples: Samples,
    dest: Path,
    count: int,
    format: Format,
    storage: Storage,
    workers: int | None,
    notes: Callable[[np.ndarray], Record],
) -> None:
    key = secrets.token_hex(8)

    def of_shard(number: int, rows: np.ndarray) -> Record:
        return {**notes(rows), "shard": {"set": key, "number": number, "count": count}}

    with writing(dest) as folder:
        folder.mkdir()
        finished = shard_paths(folder / dest.name, count)
        write_shards(samples, finished, format, storage, workers, of_shard)
        for file in finished:
            flush_to_disk(file)
            mark_untouched(file, notes(np.zeros(0, np.int64)))
        replace_shards(dest, finished)


@takes_options_of(ConvertArguments)
def convert(source: Source, dest: Source, **options: Any) -> Path:
    """Writes one split of `source` in another format, and returns the path. The file appears only when whole.

    From HDF5 to HDF5 with only `chunk`, `compression` or `shuffle`, the file keeps all else that it has.

    Args:
        source: Whatever `load` takes.
        dest: Its suffix picks the format: .h5, .hdf5, .beton, .tar, .parquet or .litdata.
    """
    path = as_path("dest", dest)
    format = format_by_suffix(path)
    if format is None or not format.write:
        raise BenchlibError(
            f"Cannot tell the format of {path}. End its name in {known_suffixes(written=True)}."
        )
    source, options = connected(source, options)
    arguments = parsed(ConvertArguments, options)
    given, where = arguments.storage_for(format, path.name), locate(source, arguments.root)
    rechunks = format is HDF5 and given and given.keys() <= RECHUNKING and arguments.keeps_every_sample
    is_one_file = where.format == HDF5.name and not where.files and not where.is_remote
    if rechunks and is_one_file and (images := rechunkable_datasets(where.path, arguments.x)):
        return rechunk(where.path, path, images, given, arguments.overwrite, arguments.allow_outside)

    whole = read_source(where, arguments.for_reader())
    named = SPLIT_OF_SIDE.get(side_of(path.name))
    if arguments.split is None and named in set(whole.splits) - {whole.split}:
        raise BenchlibError(
            f"{path.name} is named for {named}, but would get the {whole.split} split. Say which with split=."
        )
    samples, made = whole.in_use(), provenance(_source_digest(where, whole, arguments))
    storage = format.options.for_source(samples, given, **{} if format.list_shards else {"size": 256})
    count = None if arguments.shards is None else check_int("shards", arguments.shards, 1, len(samples))
    restore_earlier_shards(path.parent)
    for file in [path] if count is None else existing_shards(path):
        _check_destination(file, whole, format)
        check_may_replace(file, made["source"], arguments.overwrite, partial(_record_in, format))
    notes = _notes(samples, whole.split if whole.splits else None, made)
    if count is not None:
        _write_set(samples, path, count, format, storage, arguments.workers, notes)
        return path.with_stem(f"{path.stem}-{{000000..{count - 1:06}}}")
    with atomic(path) as unfinished:
        write(samples, unfinished, format, storage, arguments.workers, notes(storage.rows(len(samples))))
        mark_untouched(unfinished, made)
    return path
