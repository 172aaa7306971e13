"""Image files as a copy, for the backends that read nothing else."""

from functools import partial
from pathlib import Path

from benchlib.base.parallel import over_spans
from benchlib.data.fetching import fetched_in_turn
from benchlib.data.formats.format import Format
from benchlib.data.formats.record import Record
from benchlib.data.formats.storage import Storage
from benchlib.data.image_files import ImageFiles
from benchlib.data.samples import Samples

_FILES_PER_FOLDER = 256


def _name(index: int) -> str:
    return f"{index // _FILES_PER_FOLDER}/{index}"  # decoders go by content, so there is no extension


def _write_some(samples: Samples, root: Path, indices: range) -> None:
    (root / _name(indices.start)).parent.mkdir(parents=True)
    for index in fetched_in_turn(samples, indices):
        if data := samples.encoded(index):
            (root / _name(index)).write_bytes(data)
        else:
            samples.image(index).save(root / _name(index), "PNG", compress_level=1)


def _write(samples: Samples, root: Path, storage: Storage, workers: int, record: Record) -> None:
    """Loses nothing: encoded images keep their bytes, and raw pixels become PNG."""
    over_spans(partial(_write_some, samples, root), len(samples), _FILES_PER_FOLDER, "Converting")


def _open_copy(root: Path, samples: Samples) -> ImageFiles:
    names = [*map(_name, range(len(samples)))]
    files = ImageFiles.named(
        root, names, samples.targets, exif=samples.exif, bits=samples.bits, channels=samples.channels
    )
    files.reads = f"{samples.reads.removesuffix(' in memory').replace('raw', 'PNG')} files".replace(
        "bytes ", ""
    )
    return files


FILES = Format("files", None, _write, open_copy=_open_copy)
