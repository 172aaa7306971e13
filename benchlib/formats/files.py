"""Writing a file's samples out as image files, for the backends that read nothing else."""

from functools import partial
from pathlib import Path

from benchlib.limits import usable_cores
from benchlib.parallel import ordered_map, spans
from benchlib.progress import Bar
from benchlib.sources.folder import ImageFiles
from benchlib.sources.samples import Samples
from benchlib.system import atomic

_FILES_PER_FOLDER = 256


def _name(index: int) -> str:
    return f"{index // _FILES_PER_FOLDER}/{index}"  # decoders go by content, so there is no extension


def _write_some(samples: Samples, root: Path, indices: range) -> int:
    (root / _name(indices.start)).parent.mkdir(parents=True)
    for index in indices:
        if data := samples.encoded(index):
            (root / _name(index)).write_bytes(data)
        else:
            samples.image(index).save(root / _name(index), "PNG", compress_level=1)
    return len(indices)


def export(samples: Samples, root: Path) -> None:
    """Loses nothing: encoded images keep their bytes, and raw pixels become PNG."""
    tasks = spans(len(samples), _FILES_PER_FOLDER)
    try:
        with atomic(root) as unfinished, Bar("Converting", len(samples)) as bar:
            work = partial(_write_some, samples, unfinished)
            for count in ordered_map(work, tasks, min(usable_cores(), len(tasks))):
                bar.update(count)
            samples.check_unchanged()
    finally:
        samples.close()


def exported(samples: Samples, root: Path) -> ImageFiles:
    """The files that `export` wrote."""
    names = ((_name(index), int(label)) for index, label in enumerate(samples.labels))
    files = ImageFiles(root, names, samples.classes, exif=samples.exif, channels=samples.channels)
    files.reads = f"{samples.reads.removesuffix(' in memory').replace('raw', 'PNG')} files"
    return files
