"""The look that all plots share."""

import textwrap
import zlib

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay apart for the colour-blind.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_BACKENDS = dict(zip(("pytorch", "hdf5", "dali-cpu", "ffcv", "dali-gpu"), PALETTE, strict=False))
MUTED = "#555555"


def colour(backend: str) -> str:
    spare = PALETTE[len(_BACKENDS) :]
    return _BACKENDS.get(backend, spare[zlib.crc32(backend.encode()) % len(spare)])


def axes(ax: Axes | None, height: float, width: float = 9.0) -> Axes:
    if ax is None:
        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def title(ax: Axes, finding: str, width: int = 76) -> None:
    ax.set_title(textwrap.fill(finding, width), loc="left", fontsize=11, fontweight="bold", parse_math=False)
