"""Writes samples as one file or as shards, in any format."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.errors import Unavailable
from benchlib.base.limits import usable_cores
from benchlib.base.system import scratch
from benchlib.data.formats.file_source import open_whole
from benchlib.data.formats.format import Format
from benchlib.data.formats.hdf5.format import HDF5
from benchlib.data.formats.hdf5.write import Hdf5Storage, write_hdf5
from benchlib.data.formats.record import Record, record_for
from benchlib.data.formats.storage import Storage
from benchlib.data.not_pictures import no_pictures
from benchlib.data.samples import Part, Samples


def check_can_hold(samples: Samples, format: Format, storage: Storage) -> None:
    if not samples.are_pictures and not storage.takes_bands:
        raise no_pictures(samples, "JPEG" if format is HDF5 else format.name)
    if samples.targets.annotations and not format.list_shards:
        raise Unavailable(
            f"{format.name} cannot hold {samples.targets.annotations.holds}. Use tar or Parquet."
        )
    if samples.targets.follow_geometry and getattr(storage, "size", None):
        raise Unavailable("Resized images would no longer fit their annotations. Leave out size.")


@contextmanager
def _quick_to_shuffle(samples: Samples, storage: Storage, beside: Path, workers: int) -> Iterator[Samples]:
    """Yields the samples in a form that is quick to shuffle.

    Reading large chunks in a shuffled order would decompress one per image, so they are unpacked first.
    """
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
