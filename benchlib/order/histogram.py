"""Histogram-balanced sampling: bin the target, draw a bin, then any of its rows."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from benchlib.base.errors import BenchlibError, check_choice, check_int, check_positive

WEIGHTINGS = ("inverse", "complement", "lds", "denseweight")

# Of a bin's width. A value on an edge, as counts often are, would otherwise change bins with its units.
_EDGE_TOLERANCE = 1e-4
_LDS_SIGMA = 2.0
_DENSEWEIGHT_FLOOR = 1e-6


def magnitudes(targets: np.ndarray) -> np.ndarray:
    """Returns what is binned: a target's value, or its norm when it is a vector."""
    flat = np.asarray(targets, np.float64).reshape(len(targets), -1)
    return flat[:, 0] if flat.shape[1] == 1 else np.linalg.norm(flat, axis=1)


def bin_of(values: np.ndarray, bins: int, span: tuple[float, float] | None = None) -> np.ndarray:
    """Returns each value's bin. They have equal widths over `span`, by default from the least to the most."""
    low, high = span or (values.min(), values.max())
    scaled = (values - low) * (bins / (high - low) if high > low else 0.0)
    return (scaled + _EDGE_TOLERANCE).clip(0, bins - 1).astype(np.uint16)


@dataclass(frozen=True)
class Balance:
    """How likely each bin is. docs/regression.md has the formulas."""

    bins: int = 64
    weighting: str = "inverse"
    strength: float = 1.0
    smoothing: float | None = None
    max_repeats: int | None = None

    def __post_init__(self) -> None:
        check_int("bins", self.bins, 1, 1 << 16)
        check_choice("weighting", self.weighting, WEIGHTINGS)
        most = np.inf if self.weighting == "denseweight" else 1
        if not isinstance(self.strength, Real) or not 0 <= self.strength <= most or self.strength == np.inf:
            raise BenchlibError(f"strength={self.strength!r} is not valid. Give 0 (natural) to 1 (flat).")
        if self.smoothing is not None:
            check_positive("smoothing", self.smoothing)
            if self.weighting not in ("lds", "denseweight"):
                raise BenchlibError("smoothing is for weighting='lds' or 'denseweight'. Leave it out.")
        if self.max_repeats is not None:
            check_int("max_repeats", self.max_repeats, 1)

    def probabilities(self, counts: np.ndarray) -> np.ndarray:
        """Returns each bin's chance before `max_repeats`. Empty bins get 0."""
        share, occupied = counts / counts.sum(), counts > 0
        if occupied.sum() == 1:
            return share
        weights = np.zeros(len(counts))
        weights[occupied] = share[occupied] * self._row_weights(counts, share, occupied)
        return weights / weights.sum()

    def _row_weights(self, counts: np.ndarray, share: np.ndarray, occupied: np.ndarray) -> np.ndarray:
        if self.weighting == "inverse":
            return share[occupied] ** -self.strength
        if self.weighting == "complement":
            return ((1 - share[occupied]) / share[occupied]) ** self.strength
        from scipy.ndimage import gaussian_filter1d

        sigma = self.smoothing or (_LDS_SIGMA if self.weighting == "lds" else _silverman(counts))
        density = gaussian_filter1d(share, sigma, mode="constant")[occupied]
        if self.weighting == "lds":
            return density**-self.strength
        scaled = (density - density.min()) / max(np.ptp(density), 1e-9 * density.max())
        return np.maximum(1 - self.strength * scaled, _DENSEWEIGHT_FLOOR)


def _silverman(counts: np.ndarray) -> float:
    """Returns silverman's bandwidth for a kernel density, in bins."""
    centres = np.arange(len(counts))
    variance = np.average((centres - np.average(centres, weights=counts)) ** 2, weights=counts)
    return max(0.1, float(np.sqrt(variance) * (4 / 3 / counts.sum()) ** 0.2))


def _capped(probabilities: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Cuts each probability to its limit, and shares the excess among the others in proportion."""
    full = np.zeros(len(limits), bool)
    while (free := probabilities[~full].sum()) > 0:
        result = np.where(full, limits, probabilities * (1 - limits[full].sum()) / free)
        if not (over := result > limits).any():
            return result
        full |= over
    return limits / limits.sum()


class Histogram:
    """The rows of each bin, and how likely each bin is in an epoch of `draws`."""

    def __init__(self, values: np.ndarray, balance: Balance, draws: int) -> None:
        self._draws, self._cap = draws, balance.max_repeats
        self._bins = bin_of(values, balance.bins)
        self.counts = np.bincount(self._bins, minlength=balance.bins)
        self._rows = np.argsort(self._bins, kind="stable")  # a radix sort, for 16 bits
        self.probabilities = balance.probabilities(self.counts)
        if self._cap:
            if draws > len(values) * self._cap:
                raise BenchlibError(
                    f"{len(values):,} rows cannot give {draws:,} draws with max_repeats={self._cap}. "
                    "Raise max_repeats or lower draws."
                )
            self.probabilities = _capped(self.probabilities, self.counts * self._cap / draws)

    def weights(self) -> np.ndarray:
        """Returns each row's chance of being drawn, scaled to a mean of 1."""
        return (self.probabilities / np.maximum(self.counts, 1) * self.counts.sum())[self._bins]

    def _draws_per_bin(self, rng: np.random.Generator) -> np.ndarray:
        taken, missing = np.zeros_like(self.counts), self._draws
        room = self.counts * (self._cap or self._draws)
        while missing:  # what overflows a full bin is drawn again from the others
            open_bins = np.flatnonzero(taken < room)
            chances = self.probabilities[open_bins]
            taken[open_bins] += rng.multinomial(missing, chances / chances.sum())
            taken = np.minimum(taken, room)
            missing = self._draws - taken.sum()
        return taken

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        # Drawing all of a bin's rows together and shuffling at the end has the same distribution as drawing
        # a bin for each row, and needs no search.
        drawn, filled = np.empty(self._draws, np.int64), 0
        for end, count, wanted in zip(
            self.counts.cumsum(), self.counts, self._draws_per_bin(rng), strict=True
        ):
            if wanted:
                picks = (
                    rng.choice(count * self._cap, wanted, replace=False, shuffle=False) % count
                    if self._cap
                    else rng.integers(count, size=wanted)
                )
                drawn[filled : filled + wanted] = self._rows[end - count : end][picks]
                filled += wanted
        rng.shuffle(drawn)
        return drawn
