"""`benchlib.convert`."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError, check_bool, check_int
from benchlib.base.system import atomic, flush_to_disk, writing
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
from benchlib.data.formats.source import open_source
from benchlib.data.formats.storage import Storage
from benchlib.data.formats.table import format_by_suffix, known_suffixes, storage_option_names
from benchlib.data.formats.writing import write, write_shards
from benchlib.data.image_files import ImageFiles
from benchlib.data.options import SOURCE_OPTIONS, SourceOptions
from benchlib.data.remote.connect import connected
from benchlib.data.samples import Samples
from benchlib.data.split_words import SPLIT_OF_SIDE, side_of

_AS_WITHOUT_CHUNKS = (("layout", "nhwc"), ("chunk", 1), ("compression", None))


def _source_digest(where: Location, samples: Samples, reading: Mapping[str, Any]) -> str:
    """Returns what tells one source and split from another. More files in a folder leave it the same."""
    is_in_memory = bool(where.given_id or where.table_id)  # a Dataset or a DataFrame, which has no name
    rows = samples.chosen_rows() if is_in_memory else b""
    files = [*map(str, where.files)] if where.is_list else []
    table = "" if is_in_memory or where.table is None else str(where.table)
    annotated = (
        [str(where.path), samples.targets.kind, str(reading["masks"])] if samples.targets.annotations else []
    )
    sides = samples.split, reading["val_fraction"], reading["group"]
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


def convert(
    source: Source,
    dest: Source,
    *,
    split: str | None = None,
    root: Source | None = None,
    size: int | Literal["auto"] | None = "auto",
    fit: str | None = None,
    resizer: str = "bilinear",
    encoding: str = "raw",
    quality: int = 90,
    layout: str | None = None,
    chunk: int | Literal["auto"] | None = "auto",
    compression: str | tuple[str, int] | None = "auto",
    channels: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    workers: int | None = None,
    exif: bool = True,
    on_error: str = "raise",
    x: str | None = None,
    y: str | Sequence[str] | None = None,
    unlabelled: bool = False,
    target: str | None = None,
    masks: Source | None = None,
    palette: Sequence[Sequence[int]] | None = None,
    classes: Sequence[str] | None = None,
    val_fraction: float | None = None,
    group: str | None = None,
    axes: str | None = None,
    bits: int | None = None,
    allow_outside: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    shards: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes one split of `source` in another format, and returns the path. The file appears only when whole.

    From HDF5 to HDF5 with only `chunk`, `compression` or `shuffle`, the file keeps all else that it has.

    Args:
        source: Whatever `load` takes.
        dest: Its suffix picks the format: .h5, .hdf5, .beton, .tar, .parquet or .litdata.
        size: The side of the stored images, or None to keep their size. "auto" is 256 for photos in HDF5 or
            beton, and otherwise None.
        fit: crop (the centre square, HDF5's default), stretch, or short or long to cap that side.
        resizer: bilinear, nearest, bicubic or lanczos.
        encoding: raw or jpeg. With size=None, jpeg keeps the original bytes.
        quality: Of the JPEGs.
        layout: Of raw HDF5: nhwc, the default, or nchw.
        chunk: Images in each chunk of raw HDF5, or None for no chunks. By default 1.
        compression: Of raw HDF5: lzf, gzip, lz4, zstd or blosc2, perhaps with a level as in gzip:9.
        channels: 1 stores gray.
        shuffle: Writes the samples in shuffled order.
        seed: Decides that order.
        shards: For tar and Parquet: writes that many numbered files, and returns their pattern.
        workers: Processes that decode and compress. By default one for each core.
        overwrite: Needed to replace anything but an untouched output of the same source and split.
        exif: Whether photos are turned upright.
        on_error: raise, or skip to leave out unreadable files and bad rows.
        val_fraction: The share to carve out as split="val", from a source that has no splits.
        group: A column whose samples all stay on one side of that split.
        split: train, val, test or all. By default train, unless the source's name says another.
        root: Where a table's images are, or where a named dataset is kept.
        x: The column, dataset or field with the images, where several could be.
        y: The one with the labels, a list of columns, or a second file.
        unlabelled: Takes every image as one class.
        target: class, multilabel, float, mask, boxes, instances or text. By default it follows from the data.
        masks: The folder or pattern of the images' masks, or their column in a table or shard.
        palette: For masks in colours: the RGB of each class, in the order of their numbers.
        classes: The names of the classes in their order, in place of those that the source has.
        axes: nhwc or nchw, for an array whose shape does not tell.
        bits: How many bits of a 16-bit image are in use, such as 12.
        allow_outside: Lets an HDF5 file take its data from files outside its own folder.
        storage_options: For a URL: a dictionary of fsspec's options, such as its credentials.
    """
    path = as_path("dest", dest)
    format = format_by_suffix(path)
    if format is None or not format.write:
        raise BenchlibError(
            f"Cannot tell the format of {path}. End its name in {known_suffixes(written=True)}."
        )
    if shards is not None and not format.list_shards:
        raise BenchlibError(f"{format.name} has no option shards. Leave it out for {path.name}.")
    check_bool("overwrite", overwrite)
    check_bool("shuffle", shuffle)
    workers = None if workers is None else check_int("workers", workers, 0)

    given = {**locals(), "preshuffle": shuffle, "preshuffle_seed": seed}
    defaults = {**(convert.__kwdefaults__ or {}), "preshuffle": False, "preshuffle_seed": 0}
    options = {name: given[name] for name in storage_option_names() if given.get(name) != defaults.get(name)}
    if format is not HDF5:  # where these say nothing new
        options = {name: value for name, value in options.items() if (name, value) not in _AS_WITHOUT_CHUNKS}
    if foreign := [name for name in options if name not in format.options.names()]:
        raise BenchlibError(
            f"{format.name} has no option {', '.join(foreign)}. Leave it out for {path.name}."
        )
    reading = {name: given.get(name) for name in (*SOURCE_OPTIONS, "storage_options")}
    source, reading = connected(source, {**reading, "root": root})
    chooses = split not in (None, "all") or any(
        reading[name] for name in ("val_fraction", "classes", "target")
    )
    rechunks = (
        format is HDF5
        and bool(options)
        and options.keys() <= RECHUNKING
        and not chooses
        and on_error == "raise"
    )
    where = locate(source, reading["root"])
    is_one_file = where.format == HDF5.name and not where.files and not where.is_remote
    if rechunks and is_one_file and (images := rechunkable_datasets(where.path, x)):
        return rechunk(where.path, path, images, options, overwrite, allow_outside)

    whole = open_source(where, split, **{**reading, "root": None})
    named = SPLIT_OF_SIDE.get(side_of(path.name))
    if split is None and named in set(whole.splits) - {whole.split}:
        raise BenchlibError(
            f"{path.name} is named for {named}, but would get the {whole.split} split. Say which with split=."
        )
    samples, made = whole.in_use(), provenance(_source_digest(where, whole, reading))
    storage = format.options.for_source(samples, options, **{} if format.list_shards else {"size": 256})
    count = None if shards is None else check_int("shards", shards, 1, len(samples))
    restore_earlier_shards(path.parent)
    for file in [path] if count is None else existing_shards(path):
        _check_destination(file, whole, format)
        check_may_replace(file, made["source"], overwrite, partial(_record_in, format))
    notes = _notes(samples, whole.split if whole.splits else None, made)
    if count is not None:
        _write_set(samples, path, count, format, storage, workers, notes)
        return path.with_stem(f"{path.stem}-{{000000..{count - 1:06}}}")
    with atomic(path) as unfinished:
        write(samples, unfinished, format, storage, workers, notes(storage.rows(len(samples))))
        mark_untouched(unfinished, made)
    return path
