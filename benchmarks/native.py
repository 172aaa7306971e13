"""The `native` backend against its peers, and where its time and memory go."""

import pickle
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torchvision.datasets import CIFAR10

from benchlib.advice.stages import stages_of_plan
from benchlib.bench.isolation import Isolation
from benchlib.bench.jobs import prepare, time_repeat
from benchlib.bench.resources import Resources
from benchlib.data.decoding.decode import to_array
from benchlib.data.formats.convert import convert
from benchlib.data.formats.source import open_source
from benchlib.data.formats.storage import ImageStorage
from benchlib.loading.plan import Plan
from benchlib.loading.planning import make_plan
from benchlib.native import worker
from benchmarks.by_hand import ffcv_by_hand, ffcv_cifar_by_hand
from benchmarks.rounds import arguments, compare, in_rounds

CASES = ("originals", "jpeg", "raw", "cifar")
_CIFAR_IMAGES = 50_000
_EPOCHS = 5

Openers = dict[str, Callable[[], Any]]


def _like_cifar(source: str, folder: Path, count: int) -> Path:
    """CIFAR-10's files and a raw beton of them. What the pixels show does not affect the speed."""
    few, home = open_source(source).sample(200), folder / CIFAR10.base_folder
    pixels = np.array([to_array(ImageStorage(size=32).fitted(few.image(index))) for index in range(len(few))])
    part = {"data": np.resize(np.moveaxis(pixels, 3, 1), (count // 5, 3072)), "labels": [0] * (count // 5)}
    home.mkdir()
    for name, _ in CIFAR10.train_list:
        (home / name).write_bytes(pickle.dumps(part))
    (home / CIFAR10.meta["filename"]).write_bytes(pickle.dumps({"label_names": list("0123456789")}))
    return convert("cifar10", folder / "cifar.beton", root=folder)


def _contenders(case: str, source: Any, workers: int) -> tuple[dict[str, Plan], Openers]:
    """Ours with `copy=True`, and the peers at their fastest."""
    options: dict[str, Any] = {"workers": workers}
    options |= {"recipe": "cifar10", "batch_size": 256} if case == "cifar" else {}
    options |= {"encoding": case, "size": 256} if case in ("jpeg", "raw") else {}
    ours = {"native": make_plan(source, "native", options)}
    peer = make_plan(source, "dali-cpu" if case == "originals" else "ffcv", {**options, "copy": False})
    peers: Openers = {peer.backend.name: peer.open}
    if case == "cifar":
        ours["native by name"] = make_plan("cifar10", "native", {**options, "root": source.parent})
        peers["stock FFCV, no rotation"] = partial(ffcv_cifar_by_hand, source, 256, workers)
    elif case != "originals":
        ours["native on HDF5"] = make_plan(
            source, "native", {**options, "format": "hdf5", "fit": "long" if case == "jpeg" else "crop"}
        )
        beton = peer.conversion(peer.source())
        peers["stock FFCV"] = partial(
            ffcv_by_hand, beton.samples.path if beton else source, 64, workers, True
        )
    return ours, peers


def _outside_the_kernel(plan: Plan) -> tuple[float, float, list[float]]:
    """Returns the CPU seconds for an image outside the kernel and in all, and the MB after each epoch."""
    fill, inside = worker.compiled_fill(), []

    def timed(*given: int) -> int:
        began = time.thread_time()
        result = fill(*given)
        inside.append(time.thread_time() - began)
        return result

    worker.compiled_fill = lambda: timed  # type: ignore[assignment]  # this process ends with the job
    outside, whole, memory = [], [], []
    with plan.open() as loader:
        for _ in range(_EPOCHS):
            inside.clear()
            began = time.process_time()
            images = sum(len(labels) for _, labels in loader)
            whole.append((time.process_time() - began) / images)
            outside.append(whole[-1] - sum(inside) / images)
            memory.append(Resources().memory_bytes() / 1e6)
    return float(np.median(outside)), float(np.median(whole)), memory


def _measure(case: str, source: Any, args: Any, isolation: Isolation) -> None:
    ours, peers = _contenders(case, source, args.workers)
    for plan in ours.values():
        isolation.call(partial(prepare, plan), args.workers)
    plan, repeats = ours["native"], []
    others: Openers = {"one worker": plan.with_settings(workers=1).open}
    if case == "originals":
        for variant in ("fast", "textbook"):
            others[f"pytorch {variant}"] = make_plan(
                source, "pytorch", {"workers": args.workers, "variant": variant}
            ).open

    def rate(name: str, opener: Callable[[], Any], round: int) -> float:
        cores = 1 if name == "one worker" else args.workers
        timing = isolation.call(partial(time_repeat, opener, args.seconds, round, False), cores)
        start_s = (timing.setup_s or 0) + timing.first_batch_s
        repeats.append(
            {"loader": name, "s to first batch": start_s, "peak MB": timing.peak_memory_bytes / 1e6}
        )
        return timing.images_per_s

    openers = {**{name: one.open for name, one in ours.items()}, **peers, **others}
    rates = in_rounds({name: partial(rate, name, opener) for name, opener in openers.items()}, args.rounds)
    print(f"\n{case}")
    print(
        *(compare(rates, name, peer) for name in ours for peer in peers),
        compare(rates, "native", "one worker"),
        sep="\n",
    )
    print(pd.DataFrame(repeats).groupby("loader", sort=False).median().round(2).to_string())
    stages = isolation.call(partial(stages_of_plan, plan), 1)
    print("microseconds per image:", ", ".join(f"{name} {1e6 * s:,.1f}" for name, s in stages.items()))
    outside_s, whole_s, memory = isolation.call(partial(_outside_the_kernel, plan), args.workers)
    print(
        f"outside the kernel: {1e6 * outside_s:.1f} microseconds per image, {outside_s / whole_s:.2%} of all"
    )
    print("MB after each epoch:", *(f"{mb:.0f}" for mb in memory), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=5)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args(argv)
    with Isolation(timeout_s=300) as isolation, tempfile.TemporaryDirectory() as folder:
        for case in args.cases:
            source = _like_cifar(args.source, Path(folder), _CIFAR_IMAGES) if case == "cifar" else args.source
            _measure(case, source, args, isolation)


if __name__ == "__main__":
    main()
