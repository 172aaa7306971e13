"""A line in a Jupyter cell that follows a training run."""

import sys
from typing import Any

from benchlib.base.errors import counted
from benchlib.watching.record import STEP, Record

_EVERY_S = 1.0


def in_jupyter() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class LiveLine:
    def __init__(self) -> None:
        self._handle: Any = None
        self._next_s, self._step_s, self._total_s = 0.0, 0.0, 0.0

    def after_batch(self, clock_s: float, record: Record, batches: int) -> None:
        if clock_s < self._next_s:
            return
        from IPython.display import display

        step_s, total_s = record.seconds[STEP], sum(record.seconds.values())
        lately = 1 - (step_s - self._step_s) / (total_s - self._total_s) if total_s > self._total_s else 0
        text = (
            f"Waiting for data: {lately:.0%} now, and {record.waiting:.0%} over {counted(batches, 'batch')}"
        )
        if self._handle is None:
            self._handle = display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._handle.update({"text/plain": text}, raw=True)
        self._next_s, self._step_s, self._total_s = clock_s + _EVERY_S, step_s, total_s
