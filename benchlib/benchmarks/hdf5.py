"""benchlib's HDF5 conversion and chunk-aware reads against plain loops over ImageFolder and h5py."""

import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
from torchvision import datasets, transforms

import benchlib
from benchlib.benchmarks.rounds import arguments, compare, in_rounds
from benchlib.data.folder import scan
from benchlib.formats.codecs import filter_arguments, parse_codec
from benchlib.formats.source import locate

BIG_CHUNK = 500


def _rate(work: Callable[[], int], round: int) -> float:
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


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


def _naive(path: Path, workers: int) -> int:
    with benchlib.load(
        path, backend="hdf5", order="random", recipe="none", dtype="uint8", batch_size=1, workers=workers
    ) as loader:
        return sum(len(labels) for _, labels in islice(loader, 16))


def _chunk_aware(path: Path, workers: int, buffer_mb: float | None) -> int:
    """From opening the file to the end of one epoch."""
    with benchlib.load(
        path, backend="hdf5", recipe="none", dtype="uint8", workers=workers, buffer_mb=buffer_mb
    ) as loader:
        return sum(len(labels) for _, labels in loader)


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=3)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--read-size", type=int, default=128)
    args = parser.parse_args(argv)
    files = scan(locate(args.source)[0], "train")
    warnings.filterwarnings("ignore", "Batches from")

    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.h5"), Path(folder, "plain.h5")

        def convert(size: int, chunk: int, codec: str | None) -> int:
            benchlib.convert(args.source, ours, size=size, chunk=chunk, compression=codec)
            return len(files)

        for chunk, codec in ((1, None), (BIG_CHUNK, "lzf"), (BIG_CHUNK, "gzip")):
            name = f"convert, chunk {chunk}, {codec}"
            contenders = {
                name: partial(convert, args.size, chunk, codec),
                "plain loop": partial(plain_convert, files.path, theirs, args.size, chunk, codec),
            }
            rates = in_rounds({key: partial(_rate, work) for key, work in contenders.items()}, args.rounds)
            with h5py.File(ours) as one, h5py.File(theirs) as other:
                same = all(
                    np.array_equal(one[key][:BIG_CHUNK], other[key][:BIG_CHUNK]) for key in ("imgs", "labels")
                )
            print(f"{compare(rates, name, 'plain loop')}; same content: {same}", flush=True)

        for codec in ("gzip", "lzf"):
            convert(args.read_size, BIG_CHUNK, codec)
            # Room for two windows of two chunks, so that a small file is not simply read whole.
            buffer_mb = 5.2 * BIG_CHUNK * args.read_size**2 * 3 / 1e6
            readers = {"h5py chunk by chunk": partial(_chunk_by_chunk, ours)}
            for workers in (1, 2):
                readers[f"naive, {workers}"] = partial(_naive, ours, workers)
                readers[f"{codec} chunk-aware, {workers}"] = partial(_chunk_aware, ours, workers, buffer_mb)
            rates = in_rounds({key: partial(_rate, work) for key, work in readers.items()}, args.rounds)
            for workers in (1, 2):
                for other in (f"naive, {workers}", "h5py chunk by chunk"):
                    print(compare(rates, f"{codec} chunk-aware, {workers}", other), flush=True)


if __name__ == "__main__":
    main()
