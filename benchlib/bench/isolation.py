"""Runs each job in a fresh process, and survives its crash or hang."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, Self, TypeVar

import cloudpickle

from benchlib.errors import BenchlibError, Unavailable
from benchlib.system import environment_for_children

Result = TypeVar("Result")

_START_TIMEOUT_S = 600  # importing torch from a cold network disk


class JobFailed(Exception):
    """The job raised, crashed or hung. The message is the reason."""


def _ending(code: int) -> str:
    if code >= 0:
        return f"its process exited with status {code}"
    hint = " (the system does this when memory runs out)" if -code == signal.SIGKILL else ""
    return f"its process was killed by {signal.Signals(-code).name}{hint}"


class Job:
    """A function at work in a process group of its own. If it is a generator, it has many results."""

    def __init__(
        self,
        link: Connection,
        timeout_s: float,
        on_beat: Callable[[str], None],
        last_words: Callable[[], str],
    ) -> None:
        self._link, self._timeout_s, self._on_beat, self._last_words = link, timeout_s, on_beat, last_words
        self._silent_s = 0.0  # time that it is not listened to, as while it is stopped, does not count
        self.pid: int | None = None

    def listen(self, seconds: float) -> list[Any]:
        """Its next result, as a list of one, if that comes within `seconds`."""
        deadline = time.monotonic() + seconds
        try:
            while (left := deadline - time.monotonic()) > 0 and self._link.poll(left):
                (kind, value), self._silent_s = self._link.recv(), 0.0
                if kind == "result":
                    return [value]
                if kind == "started":
                    self.pid = value
                elif kind == "beat":
                    self._on_beat(value)
                elif kind == "exited":
                    self.pid = None
                    raise JobFailed(f"it crashed: {_ending(value)}{self._last_words()}")
                else:
                    raise (Unavailable if kind == "skipped" else JobFailed)(value)
        except (EOFError, OSError) as error:
            raise JobFailed(f"the process that hosts it ended{self._last_words()}") from error
        self._silent_s += max(0.0, min(seconds, left))
        if self._silent_s > self._timeout_s:
            raise JobFailed(f"it hung: no progress for {self._timeout_s:g} s (timeout_s)")
        return []

    def result(self) -> Any:
        while not (results := self.listen(0.25)):
            self._on_beat("")
        return results[0]

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if self.pid is not None:
                os.killpg(self.pid, number)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.pid = None
        self._link.close()


class Isolation:
    """Owns one `host` process, which starts on first use and again after `close`."""

    def __init__(
        self, timeout_s: float, on_beat: Callable[[str], None] = lambda text: None, *, as_rank: bool = False
    ) -> None:
        """`on_beat` is also called, with no text, while nothing happens. It may raise, to call a job off.

        Unless `as_rank`, jobs are not told that this process is one of torchrun's.
        """
        if not hasattr(os, "fork"):
            raise BenchlibError("Benchmarks need fork(), which this system lacks. On Windows, use WSL.")
        self._timeout_s, self._on_beat = timeout_s, on_beat
        self._environment = {
            k: v for k, v in environment_for_children().items() if as_rank or k != "LOCAL_RANK"
        }
        self._host: subprocess.Popen[bytes] | None = None

    def _start_host(self) -> None:
        self.close()
        self._link, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `close` closes it
        with theirs:
            self._host = subprocess.Popen(
                [sys.executable, "-P", "-m", "benchlib.bench.host", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=self._environment,
                start_new_session=True,  # an interrupt is for this process to handle
            )
        self._link.send(sys.path)
        try:
            Job(self._link, _START_TIMEOUT_S, self._on_beat, partial(self._last_words, 0)).result()
        except BaseException:
            self.close()
            raise

    def _last_words(self, since: int) -> str:
        self._log.seek(since)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f". Its last output: {lines[-1][:300]}" if lines else ""

    def start(self, work: Callable[[], object], cores: int, first_core: int = 0) -> Job:
        """Runs `work` on `cores` of the cores."""
        try:
            payload = cloudpickle.dumps(work)
        except Exception as error:
            raise JobFailed(f"it cannot be sent to another process: {error}") from error
        if self._host is None or self._host.poll() is not None:
            self._start_host()
        ours, theirs = Pipe()
        last_words = partial(self._last_words, os.fstat(self._log.fileno()).st_size)
        with theirs, suppress(ConnectionError):  # then `Job` finds its link closed, and says so
            self._link.send((payload, range(first_core, first_core + cores)))
            send_handle(self._link, theirs.fileno(), None)
        return Job(ours, self._timeout_s, self._on_beat, last_words)

    def call(self, work: Callable[[], Result], cores: int, first_core: int = 0) -> Result:
        """Raises `Unavailable` if `work` does, and `JobFailed` for anything else that goes wrong."""
        with closing(self.start(work, cores, first_core)) as job:
            return job.result()

    def close(self) -> None:
        host, self._host = self._host, None
        if host is None:
            return
        self._link.close()
        try:
            host.wait(2)
        except subprocess.TimeoutExpired:  # it is still importing
            host.kill()
            host.wait()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()
