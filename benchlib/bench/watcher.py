"""How a benchmark tells whoever watches it how far it has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from benchlib.base.progress import Bar


class Progress(NamedTuple):
    done: int  # steps
    total: int
    text: str
    finished: bool = False


# Is called several times a second. Until the run has finished it may raise, to stop it.
Watcher = Callable[[Progress], None]


@contextmanager
def bar_watcher(shown: bool) -> Iterator[Watcher]:
    layout = "{n_fmt}/{total_fmt} |{bar:16}| {elapsed}<{remaining} {desc}"
    options: dict[str, Any] = {"delay": 0.01, "smoothing": 0, "miniters": 0, "mininterval": 0}
    with Bar("", None, bar_format=layout, **options) if shown else nullcontext() as bar:

        def watch(progress: Progress) -> None:
            done, total, text, _ = progress
            if bar and (bar.done, bar.text) != (done, text):  # drawing while the clock runs would disturb it
                bar.text, bar.total = text, total
                bar.update(done - bar.done)

        yield watch
