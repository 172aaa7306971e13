"""Checks `Diagnosis.project` against measurements: from one core to two, and from files to a slow server."""

import multiprocessing
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

import benchlib
from benchlib.notebook.serving import as_class_folders
from benchmarks.rounds import arguments

_STEP_S = 0.001  # so short that it is never the limit
_BACKENDS: dict[str, dict[str, Any]] = {"native": {"encoding": None}, "pytorch": {"variant": "fast"}}
_SERVERS = ({"mb_per_s": 10, "latency_ms": 2}, {"mb_per_s": 100, "latency_ms": 60})


class _Throttled(SimpleHTTPRequestHandler):
    """Sends each file after a latency, through one line that all requests share."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    mb_per_s, latency_ms = 0.0, 0.0
    _line, _free_at = threading.Lock(), 0.0

    def do_GET(self) -> None:
        if os.path.isfile(path := self.translate_path(self.path)):
            sending_s = os.path.getsize(path) / 1e6 / self.mb_per_s
            with self._line:
                start = max(_Throttled._free_at, time.monotonic() + self.latency_ms / 1000)
                _Throttled._free_at = end = start + sending_s
            time.sleep(max(0.0, end - time.monotonic()))
        super().do_GET()

    def log_message(self, *arguments: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def _served(folder: Path, limits: dict[str, int]) -> Iterator[str]:
    handler = partial(type("Handler", (_Throttled,), limits), directory=folder)
    with _Server(("127.0.0.1", 0), handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            process.kill()
            process.join()


def _rate_from(url: str, backend: str) -> float:
    """Returns the rate over a whole epoch."""
    with benchlib.load(url, backend=backend, workers=2, batch_size=8) as loader:
        if backend == "native":
            list(loader)  # which builds its index
        batches = iter(loader)
        began = time.perf_counter()
        return sum(len(labels) for _, labels in batches) / (time.perf_counter() - began)


def _show(what: str, projected: Any, measured: float) -> None:
    rate, low, high = projected[["images_per_s", "images_per_s_low", "images_per_s_high"]]
    print(
        f"{projected['backend']}, {what}: projected {rate:,.0f} ({low:,.0f} to {high:,.0f}), limited by "
        f"{projected['limit']}; measured {measured:,.0f}; error {rate / measured - 1:+.0%}",
        flush=True,
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--served", type=int, default=1024, help="images on the server")
    args = parser.parse_args(argv)
    served = as_class_folders(args.source, args.served)
    for backend, own in _BACKENDS.items():
        how: dict[str, Any] = {
            "backend": backend,
            "baseline": False,
            "sample": 1024,
            "progress": False,
            **own,
        }
        how |= {"repeats": args.rounds, "seconds": args.seconds}
        found = benchlib.diagnose(args.source, step=_STEP_S, workers=1, cores=1, **how)
        on_two = benchlib.run(args.source, workers=2, cores=2, **how)["images_per_s"]
        _show("on two cores", found.project(gpus=1, cores=2).table.iloc[0], np.median(on_two))
        for limits in _SERVERS:
            with _served(served, limits) as url:
                measured = _rate_from(url, backend)
            projected = found.project(gpus=1, cores=2, **limits).table.iloc[0]
            _show("from {mb_per_s} MB/s at {latency_ms} ms".format(**limits), projected, measured)


if __name__ == "__main__":
    main()
