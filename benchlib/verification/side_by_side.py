"""`benchlib.plot_batches`: training images from a backend, beside torchvision's."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from benchlib.base.errors import check_int
from benchlib.base.signatures import takes_options_of
from benchlib.data.remote.connect import connected
from benchlib.data.samples import Samples
from benchlib.loading.load import load
from benchlib.loading.plan import Plan
from benchlib.loading.planning import make_plan
from benchlib.loading.selection import Selection
from benchlib.verification.delivery import views_of
from benchlib.verification.overlays import as_levels, overlay
from benchlib.verification.pictures import denormalised

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_VIEWS = 2
_FOR_BOTH = ("split", "root", "recipe", "image_size", "seed", "exif", "dtype", "transform", "batch_transform")


def _as_pictures(images: torch.Tensor, plan: Plan) -> np.ndarray:
    """Returns images as (N, H, W, 3), from 0 to 1. Values whose scale is unknown are stretched to that."""
    settings = plan.settings
    known = images.dtype == torch.uint8 or not (
        settings.own_code or settings.bands or settings.batch_transform
    )
    values = (denormalised(images, settings) / 255 if known else images.float().cpu()).nan_to_num()
    if not known:
        low, high = values.amin((0, 2, 3), keepdim=True), values.amax((0, 2, 3), keepdim=True)
        values = (values - low) / (high - low).clamp(min=1e-12)
    return values.clamp(0, 1)[:, np.minimum(np.arange(3), values.shape[1] - 1)].permute(0, 2, 3, 1).numpy()


def _rows(name: str, plan: Plan, few: Samples) -> dict[str, np.ndarray]:
    plain: dict[str, Any] = {
        "shuffle": False,
        "drop_last": False,
        "selection": Selection(),
        "with_index": False,
        "group_by_aspect": False,
        "target_transform": None,
    }
    plan = plan.with_settings(batch_size=len(few), workers=0, **plain).with_samples(few)
    with plan.open() as loader:
        images, targets, *_ = next(iter(loader))
    if few.targets.annotations:
        levels = (
            [*map(as_levels, images)]
            if loader.settings.paired
            else (255 * _as_pictures(views_of(images)[0], plan)).astype(np.uint8)
        )
        return {name: np.array([overlay(*pair, few.classes) for pair in zip(levels, targets, strict=True)])}
    views = views_of(images)[:_MOST_VIEWS]
    return {
        name + f"\nview {n + 1}" * (len(views) > 1): _as_pictures(view, plan) for n, view in enumerate(views)
    }


@takes_options_of(load)
def plot_batches(source: Any, *, count: int = 8, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """Draws a few samples as a backend augments them, and below them as torchvision does.

    Each library draws its own random numbers, so the crops differ. Their kind and strength should not.

    Args:
        source: Whatever `load` takes.
        count: How many samples, spread over the source.
        ax: Matplotlib's Axes to draw on. They are returned.
    """
    from benchlib.results.plots import plot_rows_of_pictures

    backend, (source, options) = options.pop("backend", "auto"), connected(source, options)
    options["dtype"] = options.get("dtype") or "float32"  # so that any transform gives (N, C, H, W)
    plan = make_plan(source, backend, options)
    plan.check_available()
    whole = plan.source().in_use()
    whole.encoded(0)  # a Dataset that cannot be looked into says so
    few = whole.sample(check_int("count", count, 1, 32))
    shared = {name: value for name, value in options.items() if name in _FOR_BOTH}
    yardstick = make_plan(plan.where, "pytorch" if whole.are_pictures else "hdf5", shared)
    rows = _rows(plan.backend.name, plan, few) | _rows("torchvision", yardstick, few)
    return plot_rows_of_pictures(
        rows, f"The same samples through {plan.backend.name} and through torchvision", ax
    )
