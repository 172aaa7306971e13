"""The control panel of explore.ipynb."""

import html
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import ipywidgets as widgets
import pandas as pd
from IPython.display import HTML, Image, display
from matplotlib.axes import Axes

from benchlib.base import progress
from benchlib.base.display import tables
from benchlib.base.errors import BenchlibError, counted, printable
from benchlib.base.limits import usable_cores
from benchlib.base.system import swapped
from benchlib.bench.cases import as_list, chosen_backends
from benchlib.bench.runner import Request
from benchlib.bench.watcher import Progress
from benchlib.data.formats.source import open_source
from benchlib.data.targets import kinds_of_target
from benchlib.loading.registry import BACKENDS
from benchlib.loading.settings import DTYPES
from benchlib.notebook import code_for_fastest
from benchlib.notebook.survey import SHOWN_IMAGES, survey, through_each_backend
from benchlib.results import dataset, summary
from benchlib.results.plots import plot_scaling, plot_throughput
from benchlib.results.style import png_of
from benchlib.results.table import read_results
from benchlib.transforms.paired import PAIRED_RECIPES
from benchlib.transforms.recipe import RECIPES

_READING = ("root", "split", "unlabelled", "masks", "target")
_WIDE = {"description_width": "7em"}


class _Stopped(Exception):
    pass


def _text(*lines: str) -> widgets.HTML:
    paragraphs = (html.escape(printable(line)) for line in lines)
    return widgets.HTML("".join(f"<div style='white-space: pre-wrap'>{line}</div>" for line in paragraphs))


def _plot(draw: Callable[[Axes], object], height: float, width: float = 9.0) -> widgets.Image:
    return widgets.Image(
        value=png_of(draw, height, width), layout={"max_width": f"{90 * width:.0f}px", "width": "100%"}
    )


def _controls(given: Mapping[str, Any]) -> dict[str, widgets.Widget]:
    def one_of(name: str, choices: Any, usual: Any) -> widgets.Dropdown:
        value = given.get(name, usual)
        return widgets.Dropdown(options=list(dict.fromkeys([*choices, value])), value=value)

    workers = as_list("workers", given["workers"])
    counts = sorted({0, *workers, usable_cores(), *(2**n for n in range(usable_cores().bit_length()))})
    chosen = [backend.name for backend in chosen_backends(given["backend"], "files", {})]
    controls = {
        "source": widgets.Text(given["source"], placeholder="a folder, a file or a dataset's name"),
        "root": widgets.Text(given.get("root", ""), placeholder="for a table's images, or a named dataset"),
        "masks": widgets.Text(given.get("masks", ""), placeholder="for segmentation: their folder or column"),
        "target": one_of("target", ("auto", *kinds_of_target()), "auto"),
        "unlabelled": widgets.Checkbox(given.get("unlabelled", False)),
        "split": one_of("split", ("train", "val", "test", "all"), "train"),
        "on_error": one_of("on_error", ("raise", "skip"), "raise"),
        "cache": one_of("cache", ("warm", "cold"), "warm"),
        "backend": widgets.SelectMultiple(options=list(BACKENDS), value=chosen, rows=len(BACKENDS)),
        "workers": widgets.SelectMultiple(options=counts, value=workers, rows=3),
        "recipe": one_of("recipe", ("auto", *RECIPES, *PAIRED_RECIPES, "none"), "auto"),
        "dtype": one_of("dtype", DTYPES, "float32"),
        "batch_size": widgets.IntText(given["batch_size"]),
        "sample": widgets.IntText(given["sample"]),
        "repeats": widgets.IntText(given["repeats"]),
        "seconds": widgets.FloatText(given["seconds"]),
    }
    for name, control in controls.items():
        control.description, control.style = name, _WIDE
        control.layout.width = "98%" if isinstance(control, widgets.Text) else "19em"
    return controls


class _Panel(widgets.VBox):
    def __repr__(self) -> str:
        """Returns what JupyterLab shows for a panel that is not live, as after a reload."""
        return "Run all cells to show the panel. Any work that it was doing goes on."


class Explorer:
    """Work runs on a thread, so that the kernel can hear the Stop button. `table` is the last run's."""

    _last: "ClassVar[Explorer | None]" = None

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        stopped = Explorer._last is not None and Explorer._last._halt()  # its panel is about to vanish
        self._results_dir, self._max_images = arguments.get("results_dir"), arguments["max_images"]
        self.controls = _controls(arguments)
        self.image = widgets.BoundedIntText(
            0, max=SHOWN_IMAGES - 1, description="image", layout={"width": "11em"}
        )
        actions = {
            "Run": self._run,
            "Show dataset": self._show_dataset,
            "Compare pixels": self._compare_pixels,
        }
        self.buttons = {name: widgets.Button(description=name) for name in (*actions, "Stop")}
        for page, (name, work) in enumerate(actions.items()):
            self.buttons[name].on_click(lambda _, page=page, work=work: self._start(page, work))
        self._stop, self._thread = threading.Event(), threading.Thread()
        self.buttons["Stop"].on_click(lambda _: self._stop.set())
        self.buttons["Run"].button_style, self.buttons["Stop"].disabled = "primary", True
        self.progress, self.status = (
            widgets.FloatProgress(max=1),
            widgets.Label(
                "Ready."
                + " The run that was under way has been stopped, and what it measured is kept." * stopped
            ),
        )
        self.pages = widgets.Tab([widgets.VBox() for _ in actions], titles=("Results", "Dataset", "Pixels"))
        self.table: pd.DataFrame | None = None
        self._error: Exception | None = None
        controls = list(self.controls.values())
        columns = [widgets.VBox(part) for part in (controls[3:8], controls[8:10], controls[10:])]
        run, show, compare, stop = self.buttons.values()
        self.widget = _Panel(
            [
                *controls[:3],
                widgets.HBox(columns, layout={"flex_flow": "row wrap"}),
                widgets.HBox([run, stop, show, compare, self.image]),
                widgets.HBox([self.progress, self.status]),
                self.pages,
            ]
        )
        Explorer._last, self._remark, self._next_word = self, "", 0.0
        self._arguments = dict(arguments)

    @classmethod
    def opened(cls, arguments: Mapping[str, Any]) -> "Explorer":
        """Returns the panel for these starting values: the last one if it has the same, with its work."""
        return cls._last if cls._last and cls._last._arguments == arguments else cls(arguments)

    def _halt(self) -> bool:
        """Stops any work, and returns whether there was some."""
        busy = self._thread.is_alive()
        if busy:
            self._stop.set()
            self._thread.join()
        return busy

    def _chosen(self, *names: str) -> dict[str, Any]:
        values = {name: self.controls[name].value for name in names}
        return {
            name: value for name, value in values.items() if value not in ("", "auto") and value is not False
        }

    @property
    def _source(self) -> str:
        return str(self.controls["source"].value).strip()

    def _start(self, page: int, work: Callable[[], list[widgets.Widget]]) -> None:
        if self._thread.is_alive():
            return
        self._stop.clear()
        self._error, self._remark = None, ""
        self.pages.selected_index = page
        self.progress.value = 0
        self.status.value = "Starting…"
        self.pages.children[page].children = []
        for name, button in self.buttons.items():
            button.disabled = name != "Stop" or page == 2
        self._thread = threading.Thread(target=self._work, args=(page, work), daemon=True)
        self._thread.start()

    def _work(self, page: int, work: Callable[[], list[widgets.Widget]]) -> None:
        try:
            with swapped(progress, "listener", self._hear):
                shown = work()
            ending = "Stopped. What was measured is kept." if self._stop.is_set() else self._remark or "Done."
        except _Stopped:
            shown, ending = [], "Stopped."
        except Exception as error:  # on this thread, nobody else would see it
            known = isinstance(error, BenchlibError)
            self._error, shown, ending = error, [_text(str(error) if known else repr(error))], "Failed."
        self.pages.children[page].children = shown
        for name, button in self.buttons.items():
            button.disabled = name == "Stop"
        if not (self._error or self._stop.is_set()):
            self.progress.value = 1
        self.status.value = ending

    def _hear(self, text: str) -> None:
        """Shows what a long step in this process is doing, such as scanning a folder."""
        if threading.current_thread() is self._thread and text and time.monotonic() > self._next_word:
            if self._stop.is_set():
                raise _Stopped
            self.status.value, self._next_word = text, time.monotonic() + 0.2

    def _watch(self, state: Progress) -> None:
        done, total, text, finished = state
        if self._stop.is_set() and not finished:
            raise _Stopped
        self.progress.value, self.status.value = done / max(1, total), f"{done} of {total}: {text}"

    def _run(self) -> list[widgets.Widget]:
        options = self._chosen(*_READING, "on_error", "workers", "recipe", "dtype", "batch_size")
        how = self._chosen("backend", "sample", "repeats", "seconds", "cache")
        request = Request(
            self._source, results_dir=self._results_dir, options={"copy": False, **options}, **how
        )
        try:
            table = request.measure(self._watch)
        except _Stopped:
            if not request.saved:
                raise
            table = read_results(request.saved[0])
        left_out = next((case.plan.source().skipped for case in request.cases if case.plan), ())
        counts = {
            "failed": (table["status"] == "failed").sum(),
            "skipped": (table["status"] == "skipped").sum(),
        }
        remarks = [f"{counted(count, 'case')} {status}" for status, count in counts.items() if count]
        remarks += [f"{counted(len(left_out), 'file')} left out"] * bool(left_out)
        self._remark = f"Done, with {' and '.join(remarks)}." * bool(remarks)
        if summary.ranked(table).empty:
            self._remark = f"Nothing was timed: {' and '.join(remarks)}."
            return [_text("No case was timed.", *summary.not_timed(table))]
        self.table, bars = table, len(table.groupby(["case", "reads"]))
        shown = [
            _text(*summary.conclusion(table), code_for_fastest(table, {"source": self._source, **options})),
            _plot(lambda ax: plot_throughput(table, ax), 1.4 + 0.52 * bars),
        ]
        if summary.ranked(table)["workers"].nunique() > 1:
            shown.append(_plot(lambda ax: plot_scaling(table, ax), 4.6))
        rows = widgets.HTML(f"<div class='jp-RenderedHTMLCommon'>{tables(summary.readable(table))}</div>")
        return [
            *shown,
            rows,
            _text(*summary.not_timed(table), *(f"Left out: {name}" for name in left_out[:20])),
        ]

    def _show_dataset(self) -> list[widgets.Widget]:
        found = survey(open_source(self._source, **self._chosen(*_READING)), self._max_images, self._watch)
        self._remark = f"Done, with {counted(len(found.bad), 'bad file')}." * bool(found.bad)
        classes = _plot(lambda ax: dataset.plot_classes(found.class_counts, ax, found.counted_by), 3.4)
        return [_text(str(found)), classes, _plot(lambda ax: dataset.plot_sizes(found.sizes, ax), 4.0)]

    def _compare_pixels(self) -> list[widgets.Widget]:
        options = self._chosen(*_READING, "on_error", "recipe")
        pictures = through_each_backend(
            self._source, self.controls["backend"].value, self.image.value, **options
        )
        failures = [
            f"{name}: {why}".replace("\n", " on ") for name, why in pictures.items() if isinstance(why, str)
        ]
        self._remark = f"Done, with {counted(len(failures), 'case')} failed." * bool(failures)
        return [_plot(lambda ax: dataset.plot_differences(pictures, ax), 4.2, 11.0), _text(*failures)]

    def show_all(self) -> None:
        """Presses each button, and shows its page as ordinary output, which lasts in a saved notebook."""
        for page, button in reversed(list(enumerate(list(self.buttons)[:-1]))):
            self.press(button)
            for part in self.pages.children[page].children:
                display(Image(bytes(part.value)) if isinstance(part, widgets.Image) else HTML(part.value))

    def press(self, button: str) -> None:
        """Clicks a button, waits for its work, and raises what that raised."""
        self.buttons[button].click()
        try:
            self._thread.join()
        except KeyboardInterrupt:
            self._stop.set()
            raise
        if self._error is not None:
            raise self._error
