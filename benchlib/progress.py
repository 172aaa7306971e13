"""Progress bars for long steps."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# A benchmark's child process sets this, to show its parent that a long step is still moving.
listener: Callable[[str], None] | None = None


def report(text: str) -> None:
    if listener is not None:
        listener(text)


class Bar(tqdm):
    """A text bar, which unlike a widget also reads well in a saved notebook and in papermill's log."""

    monitor_interval = 0  # tqdm's monitor thread would outlive the bar

    def __init__(self, desc: str, total: int | None, unit: str = " images", **options: Any) -> None:
        # JupyterLab paints stderr as a warning.
        file = sys.stdout if "ipykernel" in sys.modules else sys.stderr
        super().__init__(desc=desc, total=total, unit=unit, file=file, **{"delay": 1.0, **options})

    def update(self, n: int = 1) -> None:
        super().update(n)
        report(f"{self.desc} {self.n:,}" + (f"/{self.total:,}" if self.total else ""))


class ConversionBar(Bar):
    """Shows the rate of loading (reading, decoding and encoding in the workers) apart from that of saving."""

    def __init__(self, total: int) -> None:
        super().__init__("Converting", total)
        self._began, self._saving_s, self._saved_bytes = time.perf_counter(), 0.0, 0

    @contextmanager
    def saving(self, images: int, size: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._saving_s += time.perf_counter() - start
        self._saved_bytes += size
        load = (self.n + images) / (start - self._began)
        save = self._saved_bytes / 1e6 / max(self._saving_s, 1e-9)
        self.set_postfix_str(f"load {load:,.0f} images/s, save {save:,.0f} MB/s", refresh=False)
        self.update(images)
