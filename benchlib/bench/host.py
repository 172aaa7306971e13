"""The far side of `isolation`: a process that imports PyTorch, then forks a child for each job.

It never touches data itself, so each child starts with no threads, caches or compiled code, yet without
paying seconds for the import. Run as `python -m benchlib.bench.host FD`.
"""

import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle

from benchlib import progress
from benchlib.errors import BenchlibError, Unavailable, WrongData

_BEAT_S = 0.5


def _confine(cores: range) -> None:
    import torch

    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {allowed[core % len(allowed)] for core in cores})
    torch.set_num_threads(len(cores))


def _do_job(parent: Connection, job: bytes, cores: range) -> None:
    me, last_beat = os.getpid(), 0.0

    def beat(text: str) -> None:
        nonlocal last_beat
        if os.getpid() == me and time.monotonic() - last_beat > _BEAT_S:
            last_beat = time.monotonic()
            parent.send(("beat", text))

    progress.listener = beat
    try:
        _confine(cores)
        parent.send(("done", cloudpickle.loads(job)()))
    except Unavailable as error:
        parent.send(("skipped", str(error)))
    except WrongData as error:
        parent.send(("failed", f"wrong data: {error}"))
    except BaseException as error:
        traceback.print_exc()
        known = isinstance(error, BenchlibError)
        parent.send(("failed", str(error) if known else f"{type(error).__name__}: {error}"))


def _supervise(parent: Connection, child: int) -> None:
    """Waits for the child, and kills whatever it leaves behind. The parent hangs up to call the job off."""
    try:
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if parent.poll(0.05):
                raise EOFError
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)
    parent.send(("exited", os.waitstatus_to_exitcode(ended[1])))


def serve(parent: Connection) -> None:
    sys.path[:] = parent.recv()
    import benchlib.bench.jobs  # noqa: F401 - and with it torch and torchvision

    parent.send(("ready", None))
    while True:
        job, cores = parent.recv()
        if child := os.fork():
            with suppress(OSError):  # from both sides, since either may run first
                os.setpgid(child, child)
            _supervise(parent, child)
            continue
        try:
            os.setpgid(0, 0)
            parent.send(("started", os.getpid()))
            _do_job(parent, job, cores)
        finally:
            os._exit(0)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os._exit(0)  # torch takes a while to unload
