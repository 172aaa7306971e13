"""Batches of images that are alike in shape, so that a model pads them less."""

from functools import partial
from pathlib import Path

import numpy as np

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.parallel import over_spans
from benchlib.data.annotations.cells import OBJECTS
from benchlib.data.fetching import fetched_in_turn
from benchlib.data.samples import Samples
from benchlib.loading.annotated.reader import Reader, header_of
from benchlib.loading.orders.order import Leg, Order
from benchlib.loading.settings import Settings
from benchlib.order.sequences import Indices, listed

_EDGES = 2 ** np.array([-2 / 3, -1 / 3, -0.01, 0.01, 1 / 3, 2 / 3])  # between groups, as width over height
_PER_TASK = 256


def _ratios(samples: Samples, indices: range) -> list[float]:
    reader, ratios = Reader(samples, None), []
    for index in fetched_in_turn(samples, indices):
        scene = reader.scene(index) if reader.annotations.holds == OBJECTS else None
        if scene and scene.height:
            ratios.append(scene.width / scene.height)
        else:
            stored = header_of(samples.encoded(index) or b"", samples.name(index))
            ratios.append(stored.width / stored.height)
    return ratios


def shape_groups(samples: Samples) -> np.ndarray:
    """Returns each sample's group. Finding the sizes may read every image, so they are kept in the cache."""

    def build(dest: Path) -> None:
        spans = over_spans(partial(_ratios, samples), len(samples), _PER_TASK, "Reading sizes")
        _EDGES.searchsorted(np.concatenate(spans)).astype(np.uint8).tofile(dest)

    assert samples.targets.annotations
    name = digest(samples.stamp, samples.targets.annotations.cells.stamp)
    return np.fromfile(
        derived(cache_dir("indexes") / f"{name}.shapes", build, source=str(samples.path)).path, np.uint8
    )


def grouped(order: np.ndarray, groups: np.ndarray, size: int) -> np.ndarray:
    """Returns the order in runs of `size` of one group, each where it fills up. The rest comes last."""
    runs, left = [np.empty((0, size), np.int64)], []
    for group in np.unique(groups):
        places = np.flatnonzero(groups[order] == group)
        whole = len(places) // size * size
        runs.append(places[:whole].reshape(-1, size))
        left.append(places[whole:])
    full = np.concatenate(runs)
    return order[np.concatenate([full[full[:, -1].argsort()].ravel(), *left])]


class AspectOrder(Order):
    """The order for `group_by_aspect`, in which the ranks' batches of one step are all of one group."""

    def __init__(self, settings: Settings, samples: Samples) -> None:
        super().__init__(settings, len(samples))
        self._groups = shape_groups(samples)

    def _share_of(self, order: Indices, epoch: int) -> Indices:
        size = self.settings.batch_size * self.world_size
        return super()._share_of(grouped(listed(order), self._groups, size), epoch)

    def _without(self, order: Indices, leg: Leg, epoch: int) -> Indices:
        return grouped(listed(order), self._groups, leg.batch_size * leg.world_size)[leg.samples :]
