"""The far side of `isolation`: a process that imports PyTorch, then forks a child for each job.

It never touches data itself, so each child starts with no threads, caches or compiled code, yet without
paying seconds for the import. Run as `python -m benchlib.bench.host FD`.
"""

import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Generator
from contextlib import suppress
from importlib import import_module, invalidate_caches
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import cloudpickle

from benchlib.base import progress
from benchlib.base.errors import BenchlibError, Unavailable, WrongData
from benchlib.base.parallel import exit_with
from benchlib.bench.isolation import JobOrder

_BEAT_S = 0.5
_IMPORTED_ONCE = "benchlib.bench.jobs", "torchvision.transforms", "scipy.stats"


def _confine(cores: range) -> None:
    import torch

    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {allowed[core % len(allowed)] for core in cores})
    torch.set_num_threads(len(cores))


def _do_job(parent: Connection, order: JobOrder) -> None:
    me, last_beat = os.getpid(), 0.0

    def beat(text: str) -> None:
        nonlocal last_beat
        if os.getpid() == me and time.monotonic() - last_beat > _BEAT_S:
            last_beat = time.monotonic()
            parent.send(("beat", text))

    progress.listener = beat
    try:
        os.environ.clear()
        os.environ.update(order.environment)
        os.chdir(order.folder)
        sys.path[:] = order.import_path
        invalidate_caches()
        _confine(order.cores)
        result = cloudpickle.loads(order.pickled_work)()
        for part in result if isinstance(result, Generator) else [result]:
            parent.send(("result", part))
    except Unavailable as error:
        parent.send(("skipped", str(error)))
    except WrongData as error:
        parent.send(("failed", f"wrong data: {error}"))
    except BaseException as error:
        traceback.print_exc()
        known = isinstance(error, BenchlibError)
        parent.send(("failed", str(error) if known else f"{type(error).__name__}: {error}"))


def _kill(child: int) -> None:
    """Kills a child, with whatever it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)


def _fork(parent: Connection, links: dict[int, Connection]) -> None:
    order, link, host = parent.recv(), Connection(recv_handle(parent)), os.getpid()
    if child := os.fork():
        with suppress(OSError):  # from both sides, since either may run first
            os.setpgid(child, child)
        links[child] = link
        return
    try:
        os.setpgid(0, 0)
        for other in (parent, *links.values()):
            other.close()
        exit_with(host, whole_group=True)  # if the host is killed, the system continues its stopped children
        link.send(("started", os.getpid()))
        _do_job(link, order)
    finally:
        os._exit(0)


def serve(parent: Connection) -> None:
    """Forks a child for each job, until the parent hangs up or dies. No child outlives that."""
    sys.path[:] = parent.recv()
    gc.disable()  # collecting takes a good part of the imports' time
    for module in _IMPORTED_ONCE:
        import_module(module)
    gc.freeze()  # or a collection in each child would touch, and so copy, every object that was imported
    gc.enable()
    parent.send(("result", None))
    links: dict[int, Connection] = {}
    try:
        while True:
            if parent.poll(0.05 if links else None):
                _fork(parent, links)
            while links and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                _kill(ended[0])
                with suppress(KeyError, OSError), links.pop(ended[0]) as link:
                    link.send(("exited", os.waitstatus_to_exitcode(ended[1])))
    finally:
        for child in links:
            _kill(child)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os._exit(0)  # torch takes a while to unload
