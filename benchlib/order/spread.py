"""Picks a few indices that lie evenly over a dataset."""

import numpy as np

LANDMARKS = 8  # samples, which plots show for every backend


def spread(length: int, count: int) -> np.ndarray:
    """Returns at most `count` distinct indices from the first to the last."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(np.int64)


def spread_over_landmarks(length: int, count: int) -> np.ndarray:
    """Returns indices as `spread` does, which always include those of `spread(length, LANDMARKS)`."""
    if not LANDMARKS < count < length:
        return spread(length, count)
    indices = np.interp(np.arange(count), spread(count, LANDMARKS), spread(length, LANDMARKS)).round()
    return indices.astype(np.int64) if np.diff(indices).all() else spread(length, count)
