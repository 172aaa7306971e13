"""Loaders that read from an S3 server on loopback, behind a proxy that delays each request.

The distance is emulated, and the server and the proxy take their CPU time from the loaders' cores.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import fsspec
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import benchlib
from benchlib.bench.isolation import Isolation
from benchlib.bench.jobs import prepare, time_remote, time_repeat
from benchlib.data.formats.source import open_source
from benchlib.loading.planning import make_plan
from benchlib.results.records import Repeat
from benchmarks.peers import BATCH_SIZE, TRANSFORM, WORKERS, Normalised
from benchmarks.rounds import arguments, compare, in_rounds
from benchmarks.s3 import Proxy, seaweedfs

# What is uploaded, and the backends that read it.
READERS = {
    "files": ("native", "pytorch", "spdl"),
    "tar": ("native", "webdataset"),
    "parquet": ("native", "huggingface"),
    "litdata": ("litdata",),
}


class ThroughFsspec(Dataset):
    """One request for each file."""

    def __init__(self, urls: list[str], options: dict[str, Any]) -> None:
        self._urls, self._options = urls, options

    def __len__(self) -> int:
        return len(self._urls)

    def __getitem__(self, index: int) -> torch.Tensor:
        data = fsspec.filesystem("s3", **self._options).cat_file(self._urls[index], max_concurrency=1)
        return TRANSFORM(Image.open(BytesIO(data)).convert("RGB"))


def _plain_rate(dataset: ThroughFsspec, batches: int) -> float:
    loader = iter(Normalised(DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=WORKERS)))
    for _ in range(WORKERS):
        next(loader)
    began = time.perf_counter()
    images = sum(len(batch) for _, batch in zip(range(batches), loader, strict=False))
    return images / (time.perf_counter() - began)


def _stored(source: str, kind: str, folder: Path) -> Path:
    if kind == "files":
        return open_source(source).path
    shards: dict[str, Any] = {} if kind == "litdata" else {"shards": 8}
    written = benchlib.convert(source, folder / kind / f"train.{kind}", shuffle=True, **shards)
    return written.parent if shards else written


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=3)
    parser.add_argument("--latency-ms", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--kinds", nargs="+", choices=READERS, default=list(READERS))
    args, details, alone = parser.parse_args(argv), [], dict[str, list[float]]()
    with (
        seaweedfs() as server,
        Proxy(server.port, args.latency_ms / 1000) as proxy,
        tempfile.TemporaryDirectory() as folder,
        Isolation(timeout_s=300) as isolation,
    ):

        def rate(name: str, job: Callable[..., Repeat], round: int) -> float:
            timed = isolation.call(partial(job, args.seconds, round, False), WORKERS)
            first = timed.first_epoch or vars(timed)
            details.append(
                {
                    "loader": name,
                    "first epoch images/s": first["images"] / first["elapsed_s"],
                    "requests /image": (timed.requests or 0) / timed.images,
                    "own CPU ms /image": 1000 * (timed.cpu_s or 0) / timed.images,
                }
            )
            # As if the server and the proxy had cores of their own.
            elapsed_s = timed.elapsed_s - (timed.other_cpu_s or 0) / WORKERS
            alone.setdefault(name, []).append(timed.images / elapsed_s)
            return timed.images_per_s

        common: dict[str, Any] = {"workers": WORKERS, "batch_size": BATCH_SIZE, "copy": False}
        remote, jobs = {**common, "storage_options": server.options(proxy.port)}, dict[str, Any]()
        contenders: dict[str, Callable[[int], float]] = {}
        for kind in args.kinds:
            path = _stored(args.source, kind, Path(folder))
            url = server.upload(path, path.name)
            for backend in READERS[kind]:
                plan = make_plan(url, backend, remote)
                jobs[f"{backend} on {kind}"] = partial(time_remote, plan.with_samples(plan.source()))
            if kind == "tar":
                kept = make_plan(url, "native", {**remote, "disk_cache_gb": 100})
                jobs["native on tar, kept on disk"] = partial(time_remote, kept.with_samples(kept.source()))
                local = make_plan(path, "native", common)
                isolation.call(partial(prepare, local), WORKERS)  # builds its index, as a first epoch would
                jobs["native on local tar"] = partial(time_repeat, local.open)
            if kind == "files":
                dataset = ThroughFsspec([*plan.source().files()], remote["storage_options"])
                plain = partial(_plain_rate, dataset, 2 * WORKERS)
                contenders["DataLoader through fsspec"] = lambda _, job=plain: isolation.call(job, WORKERS)  # type: ignore[misc]
        contenders |= {name: partial(rate, name, job) for name, job in jobs.items()}
        rates = in_rounds(contenders, args.rounds)
    print(f"Later epochs, with {args.latency_ms:g} ms added to every request (emulated):")
    pairs = [("native on tar", name) for name in rates if name != "native on tar"]
    pairs += [
        ("native on files", "DataLoader through fsspec"),
        ("native on tar, kept on disk", "native on local tar"),
    ]
    print(*(compare(rates, *pair) for pair in pairs if {*pair} <= {*rates}), sep="\n")
    if "tar" in args.kinds:
        without_server = compare(pd.DataFrame(alone), "native on tar", "native on local tar")
        print(f"With the CPU time of other processes taken off the clock: {without_server}")
    print(pd.DataFrame(details).groupby("loader", sort=False).median().round(2).to_string())


if __name__ == "__main__":
    main()
