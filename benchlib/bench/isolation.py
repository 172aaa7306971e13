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
from typing import Any, NamedTuple, Self, TypeVar

import cloudpickle

from benchlib.base.errors import BenchlibError, Unavailable
from benchlib.base.system import environment_for_children

Result = TypeVar("Result")

_START_TIMEOUT_S = 600  # importing torch from a cold network disk
_FORK_TIMEOUT_S = 5


class JobFailed(Exception):
    """The job raised, crashed or hung. The message is the reason."""


class JobOrder(NamedTuple):
    """What a host is sent for each job. The surroundings are the caller's, which may have changed since."""

    pickled_work: bytes
    cores: range
    environment: dict[str, str]
    folder: str
    import_path: list[str]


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
        self._has_started = False

    def listen(self, seconds: float) -> list[Any]:
        """Returns the job's next result as a list of one, if that comes within `seconds`."""
        deadline = time.monotonic() + seconds
        try:
            while (left := deadline - time.monotonic()) > 0 and self._link.poll(left):
                (kind, value), self._silent_s = self._link.recv(), 0.0
                self._has_started = True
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
        if not self._has_started and not self._link.closed:
            with suppress(EOFError, OSError):  # its first message tells its process id
                if self._link.poll(_FORK_TIMEOUT_S):
                    kind, value = self._link.recv()
                    self.pid = value if kind == "started" else None
        self.signal(signal.SIGKILL)
        self.pid = None
        self._link.close()


class _Host:
    """A process that has imported PyTorch, and forks a child for each job. `host.py` is its far side."""

    def __init__(self, environment: dict[str, str], on_beat: Callable[[str], None]) -> None:
        self._owner = os.getpid()
        self._link, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `close` closes it
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "benchlib.bench.host", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # an interrupt is for this process to handle
            )
        self._link.send(sys.path)
        try:
            Job(self._link, _START_TIMEOUT_S, on_beat, partial(self._last_words, 0)).result()
        except BaseException:
            self.close()
            raise

    @property
    def is_ready(self) -> bool:
        return self._owner == os.getpid() and not self._link.closed and self.process.poll() is None

    def _last_words(self, since: int) -> str:
        self._log.seek(since)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f". Its last output: {lines[-1][:300]}" if lines else ""

    def start(self, order: JobOrder, timeout_s: float, on_beat: Callable[[str], None]) -> Job:
        ours, theirs = Pipe()
        last_words = partial(self._last_words, os.fstat(self._log.fileno()).st_size)
        with theirs, suppress(ConnectionError):  # then `Job` finds its link closed, and says so
            self._link.send(order)
            send_handle(self._link, theirs.fileno(), None)
        return Job(ours, timeout_s, on_beat, last_words)

    def close(self) -> None:
        self._link.close()
        try:
            self.process.wait(2)
        except subprocess.TimeoutExpired:  # it is still importing
            self.process.kill()
            self.process.wait()
        self._log.close()


_keeps_host = False
_idle_hosts: list[_Host] = []


def keep_host() -> None:
    """Makes the benchmarks of this process share one host, which saves each the seconds of its imports."""
    global _keeps_host
    _keeps_host = True


def idle_host_pids() -> set[int]:
    """Returns the children of this process that only wait for the next benchmark."""
    return {host.process.pid for host in _idle_hosts}


class Isolation:
    """Starts jobs on one host, which it gets on first use. Closing it ends all of its jobs."""

    def __init__(
        self, timeout_s: float, on_beat: Callable[[str], None] = lambda text: None, *, as_rank: bool = False
    ) -> None:
        """Prepares to run jobs.

        `on_beat` is also called, with no text, while nothing happens. It may raise, to call a job off.

        Unless `as_rank`, jobs are not told that this process is one of torchrun's.
        """
        if not hasattr(os, "fork"):
            raise BenchlibError("Benchmarks need fork(), which this system lacks. On Windows, use WSL.")
        self._timeout_s, self._on_beat = timeout_s, on_beat
        self._environment = environment_for_children()
        if not as_rank:
            self._environment.pop("LOCAL_RANK", None)
        self._host = _idle_hosts.pop() if _idle_hosts else None
        self._jobs: list[Job] = []

    def start(self, work: Callable[[], object], cores: int, first_core: int = 0) -> Job:
        """Runs `work` on `cores` of the cores."""
        try:
            pickled = cloudpickle.dumps(work)
        except Exception as error:
            raise JobFailed(f"it cannot be sent to another process: {error}") from error
        if self._host is None or not self._host.is_ready:
            self._host = _Host(self._environment, self._on_beat)
        order = JobOrder(
            pickled, range(first_core, first_core + cores), self._environment, os.getcwd(), sys.path
        )
        self._jobs.append(self._host.start(order, self._timeout_s, self._on_beat))
        return self._jobs[-1]

    def call(self, work: Callable[[], Result], cores: int, first_core: int = 0) -> Result:
        """Returns what `work` does. Raises `Unavailable` as it does, and `JobFailed` for anything else."""
        with closing(self.start(work, cores, first_core)) as job:
            return job.result()

    def end_host(self) -> None:
        """Ends the host with its jobs, so that the next job starts from a new interpreter."""
        while self._jobs:
            self._jobs.pop().close()
        host, self._host = self._host, None
        if host is not None:
            host.close()

    def close(self) -> None:
        if _keeps_host and self._host is not None and not _idle_hosts:
            _idle_hosts.append(self._host)
            self._host = None
        self.end_host()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()
