"""`benchlib.convert`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal

from benchlib.errors import BenchlibError, check_bool, check_int
from benchlib.formats.beton import Beton, write_beton
from benchlib.formats.hdf5.read import Hdf5Images
from benchlib.formats.hdf5.write import write_hdf5
from benchlib.formats.source import SUFFIXES, Source, as_path, open_source
from benchlib.formats.storage import Storage, storage_for
from benchlib.limits import usable_cores
from benchlib.sources.samples import Samples
from benchlib.system import atomic, scratch


def write(samples: Samples, dest: Path, format: str, storage: Storage, workers: int | None = None) -> None:
    """`dest` appears only once it is complete."""
    writer = write_beton if format == "beton" else write_hdf5
    workers = usable_cores() if workers is None else workers
    with atomic(dest) as unfinished, ExitStack() as stack:
        stack.callback((source := samples).close)
        if storage.preshuffle and isinstance(samples, Hdf5Images) and samples.slow_to_shuffle:
            # Reading it in a shuffled order would decompress a chunk per image, so it is unpacked first.
            unpacked = stack.enter_context(scratch(dest.with_name(f"{dest.name}.unpacked")))
            write_hdf5(samples, unpacked, Storage(size=None, chunk=None, channels=samples.channels), workers)
            samples = stack.enter_context(closing(Hdf5Images(unpacked)))
        writer(samples, unfinished, storage, workers)
        source.check_unchanged()


def _is_ours(path: Path, format: str) -> bool:
    try:
        return bool((Beton(path) if format == "beton" else Hdf5Images(path)).record)
    except (BenchlibError, OSError):
        return False


def convert(
    source: Source,
    dest: Source,
    *,
    split: str = "train",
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
    y: str | None = None,
    unlabelled: bool = False,
    overwrite: bool = False,
) -> Path:
    """Writes one split of `source` to the `.h5`, `.hdf5` or `.beton` file `dest`, and returns its path.

    By default a folder's images are stored at 256 px and a file's as they are. docs/api.md describes
    every option.
    """
    path = as_path("dest", dest)
    format = SUFFIXES.get(path.suffix.lower())
    if format is None:
        raise BenchlibError(f"Cannot tell the format of {path}. End its name in {', '.join(SUFFIXES)}.")
    check_bool("overwrite", overwrite)
    check_bool("shuffle", shuffle)
    workers = None if workers is None else check_int("workers", workers, 0)

    options: dict[str, Any] = {"resizer": resizer, "encoding": encoding, "quality": quality}
    options |= {"preshuffle": shuffle, "preshuffle_seed": seed}
    options |= {} if size == "auto" else {"size": size}
    options |= {name: value for name, value in (("fit", fit), ("channels", channels)) if value is not None}
    if format == "hdf5":
        options |= {"layout": layout, "chunk": chunk, "compression": compression}
    elif (layout, chunk, compression) != ("nhwc", 1, None):
        raise BenchlibError(
            f"layout, chunk and compression are HDF5's options. Leave them out for {path.name}."
        )

    samples = open_source(
        source, split, root=root, exif=exif, on_error=on_error, x=x, y=y, unlabelled=unlabelled
    )
    storage = storage_for(format, samples, options)
    if path.is_dir():
        raise BenchlibError(f"{path} is a folder. Give a file name.")
    if path.exists() and samples.path.exists() and path.samefile(samples.path):
        raise BenchlibError(f"{path} is the source itself. Give another name.")
    if path.exists() and not overwrite and not _is_ours(path, format):
        raise BenchlibError(
            f"{path} exists and benchlib did not write it. To replace it, pass overwrite=True."
        )
    write(samples, path, format, storage, workers)
    return path
