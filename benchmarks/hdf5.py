"""benchlib's HDF5 conversion and chunk-aware reads against plain loops over ImageFolder and h5py."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import h5py
import numpy as np
from torchvision import datasets, transforms

import benchlib
from benchlib.data.formats.hdf5.codecs import filter_arguments, parse_codec
from benchlib.data.formats.source import open_source
from benchlib.data.image_files import ImageFiles
from benchlib.order.spread import spread
from benchlib.results.summary import workers_text
from benchmarks.rounds import arguments, compare, rates_of

BIG_CHUNK = 500


def plain_convert(folder: Path, dest: Path, size: int, chunk: int, codec: str | None) -> int:
    """One process. It writes whole chunks, so that none is compressed twice."""
    images = datasets.ImageFolder(
        folder, transforms.Compose([transforms.Resize(size), transforms.CenterCrop(size)])
    )
    count, shape = len(images), (size, size, 3)
    with h5py.File(dest, "w") as file:
        filters = filter_arguments(parse_codec(codec))
        stored = file.create_dataset(
            "imgs", (count, *shape), np.uint8, chunks=(min(chunk, count), *shape), **filters
        )
        for start in range(0, count, chunk):
            rows = range(start, min(start + chunk, count))
            stored[start : rows.stop] = np.stack([np.asarray(images[row][0]) for row in rows])
        file["labels"], file["classes"] = images.targets, images.classes
    return count


def _chunk_by_chunk(path: Path) -> int:
    with h5py.File(path) as file:
        images = file["imgs"]
        return sum(len(images[start : start + BIG_CHUNK]) for start in range(0, len(images), BIG_CHUNK))


def _read(loader: Iterable[Any]) -> int:
    """From `iter()` on, so nothing was made ahead."""
    return sum(len(labels) for _, labels in loader)


def _compare_reads(path: Path, codec: str, size: int, rounds: int) -> None:
    # Room for two windows of two chunks, so that a small file is not simply read whole.
    buffer_mb = 5.2 * BIG_CHUNK * size**2 * 3 / 1e6
    options: dict[str, Any] = {"backend": "hdf5", "recipe": "none", "dtype": "uint8"}
    for workers in (1, 2):
        name = f"{codec} chunk-aware, {workers_text(workers)}"
        with (
            benchlib.load(path, workers=workers, buffer_mb=buffer_mb, **options) as aware,
            benchlib.load(path, workers=workers, order="random", batch_size=1, **options) as naive,
        ):
            naive.order.restrict(spread(len(naive), 18))  # a whole epoch would take minutes
            readers: dict[str, Callable[[], int]] = {
                name: partial(_read, aware),
                "naive": partial(_read, naive),
                "h5py chunk by chunk": partial(_chunk_by_chunk, path),
            }
            rates = rates_of(readers, rounds + 1)[1:]  # the first round starts the workers
        for other in ("naive", "h5py chunk by chunk"):
            print(compare(rates, name, other), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=3)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--read-size", type=int, default=128)
    parser.add_argument("--only", choices=("convert", "read"))
    args = parser.parse_args(argv)
    files = cast(ImageFiles, open_source(args.source))
    warnings.filterwarnings("ignore", "Batches from")

    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.h5"), Path(folder, "plain.h5")

        def convert(size: int, chunk: int, codec: str | None) -> int:
            benchlib.convert(args.source, ours, size=size, chunk=chunk, compression=codec)
            return len(files)

        for chunk, codec in (
            () if args.only == "read" else ((1, None), (BIG_CHUNK, "lzf"), (BIG_CHUNK, "gzip"))
        ):
            name = f"convert, chunk {chunk}, {codec}"
            contenders = {
                name: partial(convert, args.size, chunk, codec),
                "plain loop": partial(plain_convert, files.path, theirs, args.size, chunk, codec),
            }
            rates = rates_of(contenders, args.rounds)
            with h5py.File(ours) as one, h5py.File(theirs) as other:
                same = all(
                    np.array_equal(one[key][:BIG_CHUNK], other[key][:BIG_CHUNK]) for key in ("imgs", "labels")
                )
            print(f"{compare(rates, name, 'plain loop')}; same content: {same}", flush=True)

        for codec in () if args.only == "convert" else ("gzip", "lzf"):
            convert(args.read_size, BIG_CHUNK, codec)
            _compare_reads(ours, codec, args.read_size, args.rounds)


if __name__ == "__main__":
    main()
