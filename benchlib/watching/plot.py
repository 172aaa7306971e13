"""The plot of a watched run."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from benchlib.results.style import PALETTE, axes, title
from benchlib.watching.record import START, STEADY, STEP, TURN, Record

_COLOURS = {STEADY: PALETTE[5], TURN: PALETTE[1], START: PALETTE[4], STEP: "#DDDDDD"}
_MOST_BARS, _LEAST_BATCHES = 128, 4  # a bar of fewer batches shows only how they fall on its edges


def plot_waiting(record: Record, shortest_stall_s: float, finding: str, ax: Axes | None) -> Axes:
    """Stacks the shares of waiting and of steps. What is left white was spent outside the loop."""
    ax, timeline = axes(ax, 3.6), record.timeline
    seconds = np.array([timeline.bins[kind] for kind in _COLOURS])
    used = 1 + int(np.flatnonzero(seconds.any(axis=0)).max(initial=0))
    bars = min(_MOST_BARS, max(1, record.counts[STEP] // _LEAST_BATCHES))
    starts = np.arange(0, used, -(-used // bars))
    edges_s = np.append(starts, used) * timeline.bin_s
    unit, unit_s = ("h", 3600) if edges_s[-1] > 7200 else ("min", 60) if edges_s[-1] > 300 else ("s", 1)
    below = np.zeros(len(starts))
    for (kind, colour), own in zip(_COLOURS.items(), seconds, strict=True):
        above = below + np.add.reduceat(own[:used], starts) / np.diff(edges_s)
        label = "waiting within an epoch" if kind == STEADY else kind
        ax.stairs(above, edges_s / unit_s, baseline=below, fill=True, color=colour, label=label)
        below = above
    if stalls := [span.start_s / unit_s for span in record.longest if span.seconds >= shortest_stall_s]:
        ax.plot(stalls, [1.04] * len(stalls), "v", color="black", label="longest stalls")
    ax.set(xlabel=f"time since the first request ({unit})", ylabel="share of the time", ylim=(0, 1.09))
    ax.set_xlim(0, edges_s[-1] / unit_s)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
    title(ax, finding)
    return ax
