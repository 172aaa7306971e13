"""How well an order is shuffled."""

import numpy as np
from scipy.stats import hypergeom


def shuffle_quality(groups: np.ndarray, window: int) -> float:
    """Distinct groups per `window` consecutive samples, relative to what a true shuffle gives.

    `groups` holds each sample's group, such as its label, in delivery order. A true shuffle scores about 1.
    An order that keeps groups together scores about 0. NaN where the groups cannot tell one from the other.
    """
    count = len(groups)
    window = min(window, count)
    if window < 2:
        return float("nan")

    def distinct(sequence: np.ndarray) -> float:
        rows = np.sort(sequence[: count - count % window].reshape(-1, window), axis=1)
        return float(1 + (np.diff(rows, axis=1) != 0).sum(axis=1).mean())

    sizes = np.unique(groups, return_counts=True)[1]
    expected = float((1 - hypergeom.pmf(0, count, sizes, window)).sum())
    unshuffled = distinct(np.sort(groups))
    if expected - unshuffled < 0.1:
        return float("nan")
    return (distinct(groups) - unshuffled) / (expected - unshuffled)
