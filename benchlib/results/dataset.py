"""Plots of a dataset, and of one image through each backend."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchlib.base.errors import counted, printable
from benchlib.results.style import MUTED, axes, title

_NAMED_CLASSES = 20
_WHITE_AT = 32  # levels of difference


def plot_classes(counts: pd.Series, ax: Axes | None = None, counted_by: str = "classes") -> Axes:
    """Draws how many images each class has. `counted_by` names what stands in for classes, in the plural."""
    ax, ordered = axes(ax, 3.4), counts.sort_values(ascending=False, kind="stable")
    if counts.empty:
        title(ax, "No image has an annotation")
        return ax
    if len(counts) <= _NAMED_CLASSES:
        ax.bar(range(len(ordered)), ordered, color=MUTED)
        names = [printable(name)[:20] for name in ordered.index]
        ax.set_xticks(range(len(ordered)), names, rotation=30, ha="right", parse_math=False)
    else:
        ax.stairs(ordered, fill=True, color=MUTED)
    ax.set(xlabel=f"{counted_by}, largest first", ylabel="images")
    low, high = ordered.iloc[-1], ordered.iloc[0]
    title(
        ax,
        f"All {counted_by} have {counted(low, 'image')}"
        if low == high
        else f"{counted_by.capitalize()} have {low:,} to {high:,} images",
    )
    return ax


def plot_sizes(sizes: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws the images' sizes. `sizes` has a width, height and count in each row."""
    ax = axes(ax, 4.0)
    ax.set(xlabel="width (px)", ylabel="height (px)")
    if sizes.empty:
        title(ax, "No image could be read")
        return ax
    share = sizes["count"] / sizes["count"].sum()
    ax.scatter(sizes["width"], sizes["height"], 8 + 900 * share, color=MUTED, alpha=0.5, linewidths=0)
    ax.set(xlim=(0, 1.1 * sizes["width"].max()), ylim=(0, 1.15 * sizes["height"].max()))
    usual = sizes.loc[share.idxmax()]
    title(
        ax,
        f"The commonest size is {usual['width']} x {usual['height']} px, for {share.max():.0%} of the images",
    )
    return ax


def plot_differences(pictures: Mapping[str, np.ndarray | str], ax: Axes | None = None) -> Axes:
    """Draws each picture above its distance from the first.

    A text stands for a picture that could not be made.
    """
    ax, errors = axes(ax, 4.2, 11.0), {}
    reference = np.asarray(next(iter(pictures.values())), np.int16)
    captions = []
    for x, (name, picture) in enumerate(pictures.items()):
        if isinstance(picture, str):
            captions.append(f"{name}\nfailed")
            continue
        ax.imshow(np.broadcast_to(picture, (*picture.shape[:2], 3)), extent=(x - 0.48, x + 0.48, 0.96, 0))
        if x and picture.shape == reference.shape:
            distance = np.abs(picture - reference).mean(axis=2)
            ax.imshow(distance, "gray", vmin=0, vmax=_WHITE_AT, extent=(x - 0.48, x + 0.48, 1.96, 1))
            errors[name.replace("\n", " on ")] = distance.mean()
            name += f"\n{distance.mean():.2f}/255"
        captions.append(name)
    ax.set_xticks(range(len(captions)), captions, fontsize=8, parse_math=False)
    ax.set_yticks([0.48, 1.48], ["image", f"difference\n(white: {_WHITE_AT}/255)"], fontsize=9)
    ax.set(xlim=(-0.5, len(captions) - 0.5), ylim=(2, 0))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    worst = max(errors, key=errors.__getitem__, default=None)
    title(
        ax,
        f"Furthest from torchvision is {worst}, at {errors[worst]:.1f}/255"
        if worst
        else "Nothing to compare",
    )
    return ax
