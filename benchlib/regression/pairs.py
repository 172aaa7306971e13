"""Pairs of different rows, uniform or balanced over the difference of their targets."""

import numpy as np

from benchlib.order.histogram import Balance, Histogram, bin_of, magnitudes

_LEAST_CANDIDATES = 1 << 20


def uniform_pairs(rows: int, count: int, rng: np.random.Generator) -> np.ndarray:
    first = rng.integers(rows, size=count)
    return np.stack([first, (first + rng.integers(1, rows, size=count)) % rows], axis=1)


class BalancedPairs:
    """Draws a bin of differences, then any of the pairs in it.

    There are too many pairs to list, and uniform candidates would never reach the largest differences. So
    each epoch draws candidates that favour rare targets, weights each by the inverse of its chance, and
    draws from those. A small dataset lists all of its pairs instead.
    """

    def __init__(self, targets: np.ndarray, balance: Balance, count: int) -> None:
        self._targets, self._balance, self._count = targets.reshape(len(targets), -1), balance, count
        self._candidates = max(_LEAST_CANDIDATES, 4 * count)
        scalar = self._targets.shape[1] == 1
        reach = float(np.ptp(self._targets))
        self._span = (-reach, reach) if scalar else None
        places = magnitudes(self._targets if scalar else self._targets - np.median(self._targets, axis=0))
        self._flat = Histogram(places, Balance(bins=balance.bins), self._candidates)
        self._chances = 1 + self._flat.weights()  # half of the candidates' rows are natural, half are flat

    def _weighted_candidates(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        rows = len(self._targets)
        if rows * rows <= self._candidates:
            pairs = np.indices((rows, rows)).reshape(2, -1).T
            weights = np.ones(len(pairs))
        else:
            ends = np.concatenate([self._flat.draw(rng), rng.integers(rows, size=self._candidates)])
            pairs = rng.permutation(ends).reshape(-1, 2)
            weights = 1 / (self._chances[pairs[:, 0]] * self._chances[pairs[:, 1]])
        different = pairs[:, 0] != pairs[:, 1]
        return pairs[different], weights[different]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        pairs, weights = self._weighted_candidates(rng)
        differences = magnitudes(self._targets[pairs[:, 0]] - self._targets[pairs[:, 1]])
        bins = bin_of(differences, self._balance.bins, self._span)
        natural = np.bincount(bins, weights, self._balance.bins)
        chances = weights / natural[bins] * self._balance.probabilities(natural)[bins]
        chosen = np.repeat(np.arange(len(pairs)), rng.multinomial(self._count, chances / chances.sum()))
        return pairs[rng.permutation(chosen)]
