"""Progress of long steps: a bar in a terminal or a notebook, and a few lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

# A benchmark's child process sets this, to show its parent that a long step is still moving.
listener: Callable[[str], None] | None = None
_FIRST_LINE_S = 10.0  # each later line waits twice as long as the one before


def report(text: str) -> None:
    """Says what a long step is doing."""
    if listener is not None:
        listener(text)


def heartbeat() -> None:
    """Says only that it is still moving."""
    report("")


class Bar:
    """A text bar, which unlike a widget also reads well in a saved notebook."""

    def __init__(self, text: str, total: int | None, unit: str = " images", **options: Any) -> None:
        """Starts a progress bar. `options` are tqdm's."""
        self.text, self.total, self.done = text, total, 0
        self._began, self._next_line_s = time.monotonic(), _FIRST_LINE_S
        self._bar: Any = None
        in_notebook = "ipykernel" in sys.modules
        if in_notebook or sys.stderr.isatty():
            from tqdm import tqdm

            # Without the monitor thread, which would outlive the bar. JupyterLab paints stderr as a warning.
            quiet = type("tqdm", (tqdm,), {"monitor_interval": 0})
            file = sys.stdout if in_notebook else sys.stderr
            self._bar = quiet(desc=text, total=total, unit=unit, file=file, **{"delay": 1.0, **options})

    def update(self, count: int = 1, note: str = "") -> None:
        self.done += count
        state = self.text + f" {self.done:,}" * bool(self.done) + (f"/{self.total:,}" if self.total else "")
        report(state)
        if self._bar is not None:
            self._bar.desc, self._bar.total, self._bar.postfix = self.text, self.total, note or None
            self._bar.update(count)
        elif (elapsed := time.monotonic() - self._began) >= self._next_line_s:
            self._next_line_s = 2 * elapsed + _FIRST_LINE_S
            print(
                f"benchlib: {', '.join(filter(None, [state, note]))}, after {elapsed:,.0f} s", file=sys.stderr
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._bar is not None:
            self._bar.close()


class ConversionBar(Bar):
    """Shows the rate of loading (reading, decoding and encoding in the workers) apart from that of saving."""

    def __init__(self, total: int) -> None:
        super().__init__("Converting", total)
        self._saving_s, self._saved_bytes = 0.0, 0

    @contextmanager
    def saving(self, images: int, size: int) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._saving_s += time.monotonic() - start
        self._saved_bytes += size
        load = (self.done + images) / max(start - self._began, 1e-9)
        save = self._saved_bytes / 1e6 / max(self._saving_s, 1e-9)
        self.update(images, f"load {load:,.0f} images/s, save {save:,.0f} MB/s")
