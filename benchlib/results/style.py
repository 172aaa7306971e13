"""The look that all plots share."""

import io
import textwrap
import zlib
from collections.abc import Callable

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

# Okabe and Ito's colours, which stay apart for the colour-blind.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_BACKENDS = dict(zip(("pytorch", "hdf5", "dali-cpu", "ffcv", "dali-gpu", "native"), PALETTE, strict=False))
_SPARE = ("#777777", "#332288", "#999933", "#882255")  # for users' own; from Paul Tol's muted scheme
MUTED = "#555555"
MARKERS = "osD^vP"
LINES = ("-", "--", ":", "-.")


def colour(backend: str) -> str:
    return _BACKENDS.get(backend, _SPARE[zlib.crc32(backend.encode()) % len(_SPARE)])


def axes(ax: Axes | None, height: float, width: float = 9.0) -> Axes:
    if ax is None:
        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def png_of(draw: Callable[[Axes], object], height: float, width: float = 9.0) -> bytes:
    """Draws without pyplot, so that any thread can, and no notebook shows it."""
    figure, file = Figure(figsize=(width, height), layout="constrained"), io.BytesIO()
    draw(figure.subplots())
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


def log_scale(ax: Axes, which: str) -> None:
    """Makes an axis logarithmic, with plain numbers for ticks. Call it once the data is drawn."""
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    low, high = sorted(axis.get_view_interval())
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 5 else (1, 1.5, 2, 3, 4, 5, 6, 8)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 10 else f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def figure_title(figure: Figure, finding: str) -> None:
    figure.suptitle(finding, x=0.01, ha="left", fontsize=11, fontweight="bold", parse_math=False)


def title(ax: Axes, finding: str, width: int = 76) -> None:
    ax.set_title(textwrap.fill(finding, width), loc="left", fontsize=11, fontweight="bold", parse_math=False)


def plain_legend(legend: Legend) -> None:
    """Keeps a $ in a loader's name from starting a formula."""
    for text in legend.get_texts():
        text.set_parse_math(False)
