"""Runs each job in a fresh process, and survives its crash or hang."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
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


class Isolation:
    """Owns one `host` process, which starts on first use and again after a failure or `close`."""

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
        self._child: int | None = None

    def _start(self) -> None:
        self._link, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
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
        self._receive(_START_TIMEOUT_S)

    def _receive(self, timeout_s: float) -> tuple[str, Any]:
        for _ in range(max(1, round(timeout_s / 0.25))):
            if self._link.poll(0.25):
                return self._link.recv()
            if self._host is not None and self._host.poll() is not None:
                raise EOFError
            self._on_beat("")
        raise JobFailed(f"it hung: no progress for {timeout_s:g} s (timeout_s)")

    def _last_words(self, since: int) -> str:
        self._log.seek(since)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f". Its last output: {lines[-1][:300]}" if lines else ""

    def call(self, job: Callable[[], Result], cores: int, first_core: int = 0) -> Result:
        """Runs `job` on `cores` of the cores. Raises `Unavailable` if the job does, else `JobFailed`."""
        try:
            payload = cloudpickle.dumps(job)
        except Exception as error:
            raise JobFailed(f"it cannot be sent to another process: {error}") from error
        outcome: tuple[str, Any] | None = None
        since = 0
        try:
            if self._host is None:
                self._start()
            since = os.fstat(self._log.fileno()).st_size
            self._link.send((payload, range(first_core, first_core + cores)))
            while (message := self._receive(self._timeout_s))[0] != "exited":
                if message[0] == "beat":
                    self._on_beat(message[1])
                elif message[0] == "started":
                    self._child = message[1]
                else:
                    outcome = message
            self._child = None
        except BaseException as error:
            lost = isinstance(error, EOFError | ConnectionError) and self._last_words(since)
            self.close()
            if lost is not False:
                raise JobFailed(f"the process that hosts it ended{lost}") from error
            raise
        if outcome is None:
            raise JobFailed(f"it crashed: {_ending(message[1])}{self._last_words(since)}")
        if outcome[0] == "done":
            return outcome[1]
        raise (Unavailable if outcome[0] == "skipped" else JobFailed)(outcome[1])

    def close(self) -> None:
        host, child, self._host, self._child = self._host, self._child, None, None
        if host is None:
            return
        self._link.close()
        if child is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child, signal.SIGKILL)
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
