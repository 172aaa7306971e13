"""How well an order is shuffled."""

import numpy as np

from benchlib.order.sequences import Indices, listed

POOR_MIX = 0.75  # a `shuffle_quality` below this harms training
_MOST_JUDGED = 1 << 20  # samples


def shuffle_quality(labels: np.ndarray, batch_size: int, population: np.ndarray | None = None) -> float:
    """Returns the distinct labels in a batch, relative to a true shuffle's. `labels` is in delivery order.

    A true shuffle scores about 1. Batches of fewer than 16 are judged 16 samples at a time. Where
    `labels` is only a part of the dataset, `population` holds all of its labels.
    """
    count = len(labels)
    size = min(max(batch_size, 16), count)
    batches = np.sort(labels[: count - count % size].reshape(-1, size), axis=1)
    distinct = 1 + (np.diff(batches, axis=1) != 0).sum(axis=1).mean()
    # Classes of one size are equally likely to be in a batch, so each size is worked out once.
    population = labels if population is None else population
    sizes, classes = np.unique(np.unique(population, return_counts=True)[1], return_counts=True)
    absent = (1 - sizes[:, None] / (len(population) - np.arange(size))).clip(min=0).prod(axis=1)
    return float(distinct / (classes * (1 - absent)).sum())


def quality_of_order(order: Indices, labels: np.ndarray, batch_size: int) -> float:
    """Returns the `shuffle_quality` of an order. Of a long one, it judges only the start."""
    population = labels
    if len(labels) > _MOST_JUDGED:
        population = labels[np.random.default_rng(0).integers(len(labels), size=_MOST_JUDGED)]
    return shuffle_quality(labels[listed(order, 0, _MOST_JUDGED)], batch_size, population)
