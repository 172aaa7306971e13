"""`benchlib.convert`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchlib.errors import BenchlibError, check_bool, check_int
from benchlib.formats.file_source import open_whole
from benchlib.formats.format import Format
from benchlib.formats.hdf5.format import HDF5
from benchlib.formats.hdf5.write import Hdf5Storage, write_hdf5
from benchlib.formats.location import Source, as_path
from benchlib.formats.record import Record, packed_hashes, record_for
from benchlib.formats.source import open_source
from benchlib.formats.storage import Storage
from benchlib.formats.table import format_by_suffix, known_suffixes, storage_option_names
from benchlib.limits import usable_cores
from benchlib.sources.meaning.split_words import SPLIT_OF_SIDE, side_of
from benchlib.sources.options import SOURCE_OPTIONS
from benchlib.sources.samples import Part, Samples
from benchlib.system import atomic, scratch


def check_can_hold(samples: Samples, format: Format, storage: Storage) -> None:
    if not samples.are_pictures and not storage.takes_bands:
        raise samples.no_pictures("JPEG" if format is HDF5 else format.name)


@contextmanager
def _quick_to_shuffle(samples: Samples, storage: Storage, beside: Path, workers: int) -> Iterator[Samples]:
    """Reading large chunks in a shuffled order would decompress one per image, so they are unpacked first."""
    blocks = samples.blocks()
    if not (blocks and blocks.costly and (np.diff(storage.rows(len(samples))) < 0).any()):
        yield samples
        return
    with scratch(beside.with_name(f"{beside.name.strip('.').split('.')[0]}.unpacked")) as unpacked:
        plain = {"size": None, "chunk": None, "encoding": "jpeg" if blocks.encoded_bytes else "raw"}
        unchunked = Hdf5Storage.for_source(samples, plain)
        write_hdf5(samples, unpacked, unchunked, workers, record_for(samples, unchunked))
        with closing(open_whole(HDF5, unpacked)) as ordered:
            ordered.used = samples.used
            yield ordered


def write(
    samples: Samples,
    path: Path,
    format: Format,
    storage: Storage,
    workers: int | None = None,
    notes: Record | None = None,
) -> None:
    """Writes one file. Its record also gets the `notes`."""
    workers = usable_cores() if workers is None else workers
    check_can_hold(samples, format, storage)
    assert format.write
    with closing(samples), _quick_to_shuffle(samples, storage, path, workers) as ordered:
        format.write(ordered, path, storage, workers, {**record_for(samples, storage), **(notes or {})})
        samples.check_unchanged()
        samples.check_files_of(np.arange(len(samples)))


def write_shards(
    samples: Samples,
    paths: Sequence[Path],
    format: Format,
    storage: Any,
    workers: int | None = None,
    notes_for: Callable[[int, np.ndarray], Record] = lambda number, rows: {},
) -> None:
    """Writes shards of equally many samples. A shuffle goes over all of them.

    `notes_for` gives more for a shard's record, from its number and its samples.
    """
    in_order, shares = (
        replace(storage, preshuffle=False),
        np.array_split(storage.rows(len(samples)), len(paths)),
    )
    with _quick_to_shuffle(samples, storage, paths[0], workers or usable_cores()) as ordered:
        for number, (path, rows) in enumerate(zip(paths, shares, strict=True)):
            write(Part(ordered, rows), path, format, in_order, workers, notes_for(number, rows))


def _earlier_shards(path: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(path.stem)}-\d{{6}}{re.escape(path.suffix)}")
    return [file for file in path.parent.glob("*") if pattern.fullmatch(file.name)]


def _check_may_replace(path: Path, samples: Samples, format: Format, overwrite: bool) -> None:
    if path.is_dir():
        raise BenchlibError(f"{path} is a folder. Give a file name.")
    own = (
        ()
        if samples.is_remote
        else [samples.path]
        if samples.format == "files"
        else map(Path, samples.files())
    )
    if path.exists() and any(file.exists() and path.samefile(file) for file in own):
        raise BenchlibError(f"{path} is the source itself. Give another name.")
    if path.exists() and not overwrite and not _is_ours(path, format):
        raise BenchlibError(
            f"{path} exists and benchlib did not write it. To replace it, pass overwrite=True."
        )


def _is_ours(path: Path, format: Format) -> bool:
    try:
        return bool(open_whole(format, path, unlabelled=True).record)
    except (BenchlibError, OSError):
        return False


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
    layout: str = "nhwc",
    chunk: int | None = 1,
    compression: str | tuple[str, int] | None = None,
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
    classes: Sequence[str] | None = None,
    val_fraction: float | None = None,
    group: str | None = None,
    axes: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    shards: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes one split of `source` in another format, and returns the path. The file appears only when whole.

    Args:
        source: Whatever `load` takes.
        dest: Its suffix picks the format: .h5, .hdf5, .beton, .tar, .parquet or .litdata.
        size: The side of the stored images, or None to keep their size. "auto" is 256 for photos in HDF5 or
            beton, and otherwise None.
        fit: crop (the centre square, HDF5's default), stretch, or short or long to cap that side.
        resizer: bilinear, nearest, bicubic or lanczos.
        encoding: raw or jpeg. With size=None, jpeg keeps the original bytes.
        quality: Of the JPEGs.
        layout: Of raw HDF5: nhwc or nchw.
        chunk: Images in each chunk of raw HDF5, or None for no chunks.
        compression: Of raw HDF5: lzf, gzip, lz4, zstd or blosc2, perhaps with a level as in gzip:9.
        channels: 1 stores gray.
        shuffle: Writes the samples in shuffled order.
        seed: Decides that order.
        shards: For tar and Parquet: writes that many numbered files, and returns their pattern.
        workers: Processes that decode and compress. By default one for each core.
        overwrite: Needed to replace a file that benchlib did not write.
        exif: Whether photos are turned upright.
        on_error: raise, or skip to leave out unreadable files and bad rows.
        val_fraction: The share to carve out as split="val", from a source that has no splits.
        group: A column whose samples all stay on one side of that split.
        split: train, val, test or all. By default train, unless the source's name says another.
        root: Where a table's images are, or where a named dataset is kept.
        x: The column, dataset or field with the images, where several could be.
        y: The one with the labels, a list of columns, or a second file.
        unlabelled: Takes every image as one class.
        target: class, multilabel or float. By default it follows from the labels.
        classes: The names of the classes in their order, in place of those that the source has.
        axes: nhwc or nchw, for an array whose shape does not tell.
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
    if foreign := [name for name in options if name not in format.options.names()]:
        raise BenchlibError(
            f"{format.name} has no option {', '.join(foreign)}. Leave it out for {path.name}."
        )
    reading = {name: given[name] for name in (*SOURCE_OPTIONS, "storage_options")}
    whole = open_source(source, split, root=root, **reading)
    samples = whole.in_use()
    if split is None and (named := SPLIT_OF_SIDE.get(side_of(path.name))) in set(whole.splits) - {
        whole.split
    }:
        raise BenchlibError(
            f"{path.name} is named for {named}, but would get the {whole.split} split. Say which with split=."
        )
    hashes = samples.name_hashes()

    def notes_for(number: int, rows: np.ndarray) -> Record:
        return {"split": whole.split if whole.splits else None, "name_hashes": packed_hashes(hashes[rows])}

    storage = format.options.for_source(samples, options, **{} if format.list_shards else {"size": 256})
    if shards is None:
        _check_may_replace(path, whole, format, overwrite)
        with atomic(path) as unfinished:
            write(samples, unfinished, format, storage, workers, notes_for(0, storage.rows(len(samples))))
        return path
    count, earlier = check_int("shards", shards, 1, len(samples)), _earlier_shards(path)
    paths = [path.with_stem(f"{path.stem}-{number:06}") for number in range(count)]
    for file in earlier:
        _check_may_replace(file, whole, format, overwrite)
    with ExitStack() as stack:
        write_shards(
            samples,
            [stack.enter_context(atomic(file)) for file in paths],
            format,
            storage,
            workers,
            notes_for,
        )
        for file in earlier:  # or a pattern would mix the old with the new
            file.unlink()
    return path.with_stem(f"{path.stem}-{{000000..{count - 1:06}}}")
