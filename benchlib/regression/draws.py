"""Which rows, or pairs of rows, an epoch of regression data has."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from benchlib.base.errors import BenchlibError, check_choice, check_int
from benchlib.order.histogram import Balance, Histogram, magnitudes
from benchlib.regression.pairs import BalancedPairs, uniform_pairs

_MOST_OF_ONE_ROW = 0.05  # of an epoch's draws


@dataclass(frozen=True, kw_only=True)
class DrawArguments:
    """The arguments that say how the rows of regression data are drawn.

    Args:
        sampling: shuffle, sequential, or histogram to draw rare targets more often.
        bins: How many equal bins the target is cut into. By default 64, or 256 for pairs.
        weighting: inverse, complement, lds or denseweight. docs/regression.md defines them.
        strength: 0 leaves the natural distribution, and 1 applies the full weighting.
        smoothing: The Gaussian's sigma in bins, for lds and denseweight.
        max_repeats: No row comes more often than this in an epoch.
        draws: Rows in an epoch. By default as many as there are.
        pairs: Makes an epoch that many pairs of rows, with the difference of their targets.
    """

    sampling: str = "shuffle"
    bins: int | None = None
    weighting: str = "inverse"
    strength: float = 1.0
    smoothing: float | None = None
    max_repeats: int | None = None
    draws: int | None = None
    pairs: int | None = None

    def __post_init__(self) -> None:
        check_choice("sampling", self.sampling, ("shuffle", "sequential", "histogram"))
        if self.pairs is not None:
            object.__setattr__(self, "pairs", check_int("pairs", self.pairs, 1))
        if self.pairs and (self.max_repeats or self.draws):
            raise BenchlibError("max_repeats and draws are for rows. With pairs, leave them out.")
        if self.draws is not None and self.sampling != "histogram":
            raise BenchlibError(
                f"draws is for sampling='histogram'. sampling={self.sampling!r} gives each row once."
            )

    @property
    def balance(self) -> Balance:
        usual_bins = 256 if self.pairs else 64
        bins = usual_bins if self.bins is None else self.bins
        return Balance(bins, self.weighting, self.strength, self.smoothing, self.max_repeats)


def _warn_of_outliers(histogram: Histogram, remedy: str) -> None:
    shares = histogram.probabilities / np.maximum(histogram.counts, 1)
    if shares.max() > max(_MOST_OF_ONE_ROW, 10 / histogram.counts.sum()):
        warnings.warn(
            f"Row {histogram.weights().argmax()} has so rare a target that it takes about "
            f"{shares.max():.0%} of each epoch. {remedy}",
            stacklevel=4,
        )


class Draws:
    """Draws each epoch's rows for all ranks. Only for `training` does it shuffle or balance."""

    def __init__(self, targets: ArrayLike, arguments: DrawArguments, training: bool) -> None:
        self._targets = np.asarray(targets, np.float64)
        if self._targets.ndim not in (1, 2) or not self._targets.size:
            raise BenchlibError(
                f"The targets are shaped {self._targets.shape}. Give (N,) or (N, k), with N > 0."
            )
        if bad := np.count_nonzero(~np.isfinite(self._targets).reshape(len(self._targets), -1).all(axis=1)):
            raise BenchlibError(f"{bad:,} targets are NaN or infinite. Leave their rows out.")
        self.sampling = arguments.sampling if training else "sequential"
        self.pairs, self._balance = arguments.pairs, arguments.balance
        if self.pairs and len(self._targets) < 2:
            raise BenchlibError("pairs needs at least two rows, and there is one.")
        self.count = self.pairs or len(self._targets)  # in an epoch
        if training and arguments.draws is not None:
            self.count = check_int("draws", arguments.draws, 1)
        self._balanced = self._balancer() if self.sampling == "histogram" else None

    def _balancer(self) -> Histogram | BalancedPairs:
        if not self.pairs:
            return self._histogram
        if self._targets[0].size == 1:
            rows_alone = Histogram(magnitudes(self._targets), self._balance, self.count)
            _warn_of_outliers(
                rows_alone, "max_repeats is not for pairs, so lower strength or leave that row out."
            )
        return BalancedPairs(self._targets, self._balance, self.pairs)

    @cached_property
    def _histogram(self) -> Histogram:
        histogram = Histogram(magnitudes(self._targets), self._balance, self.count)
        if not self._balance.max_repeats:
            _warn_of_outliers(histogram, "Limit that with max_repeats, or lower strength.")
        return histogram

    @cached_property
    def weights(self) -> np.ndarray:
        """A float32 weight for each row with a mean of 1, which balances a loss as a histogram does draws."""
        if self.pairs:
            raise BenchlibError("There are no weights for pairs. Use sampling='histogram' to balance them.")
        return self._histogram.weights().astype(np.float32)

    def of_epoch(self, seed: int, epoch: int) -> np.ndarray:
        """Returns an epoch's rows, shaped (N,), or (N, 2) for pairs."""
        rng = np.random.default_rng([seed, 0 if self.sampling == "sequential" else epoch])
        if self._balanced is not None:
            return self._balanced.draw(rng)
        if self.pairs:
            return uniform_pairs(len(self._targets), self.pairs, rng)
        return rng.permutation(self.count) if self.sampling == "shuffle" else np.arange(self.count)
