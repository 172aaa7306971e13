"""Image files: class folders as a source, and a copy for the backends that read nothing else."""

from functools import partial
from pathlib import Path

from benchlib.errors import BenchlibError
from benchlib.formats.format import Format
from benchlib.formats.storage import Storage
from benchlib.parallel import over_spans
from benchlib.sources.band_files import as_bands_if_no_pictures
from benchlib.sources.folder import scan, scan_unlabelled
from benchlib.sources.image_files import ImageFiles
from benchlib.sources.image_table import metadata_in, open_image_table
from benchlib.sources.misreads import check_brightness, check_class_folders
from benchlib.sources.options import SourceOptions
from benchlib.sources.samples import Samples

_FILES_PER_FOLDER = 256


def _name(index: int) -> str:
    return f"{index // _FILES_PER_FOLDER}/{index}"  # decoders go by content, so there is no extension


def _write_some(samples: Samples, root: Path, indices: range) -> None:
    (root / _name(indices.start)).parent.mkdir(parents=True)
    for index in samples.in_turn(indices):
        if data := samples.encoded(index):
            (root / _name(index)).write_bytes(data)
        else:
            samples.image(index).save(root / _name(index), "PNG", compress_level=1)


def _write(samples: Samples, root: Path, storage: Storage, workers: int) -> None:
    """Loses nothing: encoded images keep their bytes, and raw pixels become PNG."""
    over_spans(partial(_write_some, samples, root), len(samples), _FILES_PER_FOLDER, "Converting")


def _open_copy(root: Path, samples: Samples) -> ImageFiles:
    names = [*map(_name, range(len(samples)))]
    files = ImageFiles.named(root, names, samples.targets, exif=samples.exif, channels=samples.channels)
    files.reads = f"{samples.reads.removesuffix(' in memory').replace('raw', 'PNG')} files".replace(
        "bytes ", ""
    )
    return files


def finished(files: ImageFiles) -> Samples:
    """The last step of opening a user's image files."""
    if (files := as_bands_if_no_pictures(files)).are_pictures:
        check_brightness(files)
    return files


def _open(root: Path, options: SourceOptions) -> Samples:
    if table := metadata_in(root, options):
        return finished(open_image_table(table, table.parent, options))
    if given := next(
        (name for name in ("x", "y", "target", "group") if getattr(options, name) is not None), None
    ):
        raise BenchlibError(
            f"{given}= chooses data inside a file or a table, but {root} is a folder without a metadata.csv. "
            "Leave it out, or give the table as the source."
        )
    if options.unlabelled:
        return finished(scan_unlabelled(root, options.split, exif=options.exif))
    check_class_folders(files := scan(root, options.split, exif=options.exif), root)
    return finished(files)


FILES = Format("files", _open, _write, open_copy=_open_copy)
