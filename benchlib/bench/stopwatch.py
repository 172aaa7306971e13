"""A clock that stands still while its process is stopped."""

import mmap
import time
from typing import Any


class Stopwatch:
    """The process that stops and continues the other adds up the time between, in a file that both map."""

    def __init__(self, file: str) -> None:
        """Maps the file.

        `file` holds eight bytes. It can be deleted once the other process has this object.
        """
        self._file = file
        with open(file, "r+b") as opened:
            self._stopped_s = memoryview(mmap.mmap(opened.fileno(), 8)).cast("d")

    def __reduce__(self) -> tuple[Any, ...]:
        return Stopwatch, (self._file,)

    def was_stopped(self, seconds: float) -> None:
        """Notes how long the process was stopped. Call it before the process is continued."""
        self._stopped_s[0] += seconds

    def now(self) -> float:
        while True:
            stopped_s, now = self._stopped_s[0], time.monotonic()
            if stopped_s == self._stopped_s[0]:  # or it was stopped between the two
                return now - stopped_s
