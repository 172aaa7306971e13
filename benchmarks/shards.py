"""Thousands of shards and a hundred million samples: how long the start takes, and how much memory."""

import argparse
import io
import os
import tarfile
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import benchlib
from benchlib.bench.isolation import Isolation
from benchlib.data.extents import RGB, Blocks, Extents
from benchlib.data.formats.source import open_source
from benchlib.data.samples import Samples
from benchlib.data.targets import Targets
from benchlib.loading.planning import make_plan
from benchlib.order.shuffle import listed_permutation
from benchlib.order.spread import spread
from benchmarks.s3 import BUCKET, Proxy, seaweedfs

_PER_SHARD, _LATENCY_S, _SIDE = 32, 0.03, 8


class Synthetic(Samples):
    """Any number of samples in compressed chunks of 100. The labels lie in a file, which all ranks map."""

    format, channels, reads, disk_bytes, stamp = "synthetic", 3, "generated", 0, ""

    def __init__(self, labels: Path) -> None:
        self.path, self.targets = labels, Targets(np.load(labels, "r"), [*map(str, range(1000))])

    def image(self, index: int) -> Image.Image:
        return Image.new("RGB", (_SIDE, _SIDE))

    def encoded(self, index: int) -> None:
        return None

    def blocks(self) -> Blocks:
        return Blocks(100, (_SIDE, _SIDE, 3), False, True, encoded_bytes=100_000)

    def extents(self) -> Extents:
        def read_rows(start: int, out: np.ndarray) -> None:
            out[:] = 0

        nowhere = np.broadcast_to(-1, len(self))
        return Extents(nowhere, 3 * _SIDE**2, (RGB, _SIDE, _SIDE), read_rows=read_rows)


def _start_of_a_rank(labels: Path, ranks: int, order: str) -> tuple[float, float, float]:
    """Returns the seconds to open, those to the first batch of an epoch, and its own memory in MB."""
    began = time.perf_counter()
    plan = make_plan(
        labels.parent, "native", {"recipe": "none", "shard": (ranks // 2, ranks), "order": order}
    )
    with plan.with_samples(Synthetic(labels)).open() as loader:
        opened = time.perf_counter()
        batches = iter(loader)
        next(batches)
        started, memory = time.perf_counter(), psutil.Process().memory_full_info()
        return opened - began, started - opened, (memory.rss - memory.shared) / 1e6


def _foreign_shard(files: Sequence[bytes], labels: Sequence[int]) -> bytes:
    with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as archive:
        for number, (data, label) in enumerate(zip(files, labels, strict=True)):
            for ending, content in (("jpg", data), ("cls", str(label).encode())):
                (member := tarfile.TarInfo(f"{number:06}.{ending}")).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return shard.getvalue()


def _seconds_to_open(source: Any, cache: str, first_batch: bool = False, **options: Any) -> float:
    import pandas  # noqa: F401 - importing is no part of opening
    import pyarrow.parquet  # noqa: F401

    os.environ["BENCHLIB_CACHE"] = cache
    began = time.perf_counter()
    with benchlib.load(source, backend="native", **options) as loader:
        if first_batch:
            next(iter(loader))
        return time.perf_counter() - began


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="demo", help="a folder of class folders")
    parser.add_argument("--shards", type=int, nargs="+", default=[300, 3000])
    parser.add_argument("--samples", type=int, default=100_000_000)
    parser.add_argument("--ranks", type=int, default=1024)
    args = parser.parse_args(argv)
    photos, rng = open_source(args.source), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name, Isolation(600) as isolation, seaweedfs() as server:
        folder = Path(name)

        def timed(source: Any, cache: str, **options: Any) -> float:
            return isolation.call(partial(_seconds_to_open, source, str(folder / cache), **options), 2)

        small = io.BytesIO()
        Image.new("RGB", (16, 16)).save(small, "JPEG")
        for count in args.shards:
            (home := folder / str(count)).mkdir()
            for number in range(count):
                shard = _foreign_shard(
                    [small.getvalue()] * _PER_SHARD, rng.integers(10, size=_PER_SHARD).tolist()
                )
                (home / f"{number:05}.tar").write_bytes(shard)
            first, later = (1000 * timed(home, f"cache{count}") / count for _ in range(2))
            print(
                f"{count:,} local shards open in {first:.2f} ms each, and later in {later:.2f} ms", flush=True
            )
            # Only the shards that the first batch can come from hold photos, so that the others take no room.
            for number in {*spread(count, 8).tolist(), *listed_permutation(count, 0, 0)[:24].tolist()}:
                chosen = rng.integers(len(photos), size=_PER_SHARD * 4).tolist()
                shard = _foreign_shard(
                    [photos.encoded(n) or b"" for n in chosen], photos.labels[chosen].tolist()
                )
                (home / f"{number:05}.tar").write_bytes(shard)
            server.upload(home, str(count))
            with Proxy(server.port, _LATENCY_S) as proxy:
                options = {"storage_options": server.options(proxy.port), "first_batch": True, "seed": 0}
                for pattern in ("*", f"{{00000..{count - 1:05}}}"):
                    seconds = timed(f"s3://{BUCKET}/{count}/{pattern}.tar", "empty", **options)
                    print(
                        f"{count:,} remote shards as {pattern}.tar: the first batch after {seconds:.1f} s",
                        flush=True,
                    )
        np.save(labels := folder / "labels.npy", rng.integers(1000, size=args.samples, dtype=np.int32))
        for order in ("random", "chunk-aware"):
            open_s, start_s, mb = isolation.call(partial(_start_of_a_rank, labels, args.ranks, order), 2)
            print(
                f"{args.samples:,} samples on {args.ranks:,} ranks, {order}: {open_s:.2f} s to open, "
                f"{start_s:.2f} s to an epoch's first batch, {mb:.0f} MB of its own"
            )


if __name__ == "__main__":
    main()
