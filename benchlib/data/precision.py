"""Checks that numbers survive being rounded to float32."""

from dataclasses import dataclass

import numpy as np

from benchlib.base.errors import BenchlibError

PROBED_ROWS = 4096  # among many more, even well-scaled numbers become equal by chance
_PROBED_COLUMNS = 1024
_NOISE = 1e-14  # relative. Closer numbers differ only by the rounding of float64
_SUMMED_NOISE = 1e-10  # of a column's range: what such rounding adds up to
_MOST_LOST = 0.01  # of the steps between neighbouring numbers
_MOST_ERROR = 1e-3  # of a column's range


def fits_float32(dtype: np.dtype) -> bool:
    return bool(np.can_cast(dtype, np.float32))


def _rounded(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return values.astype(np.float32)


def too_large(values: np.ndarray) -> str | None:
    """Returns a phrase about a finite number that float32 would make infinite, if there is one."""
    found = values[np.isinf(_rounded(values)) & np.isfinite(values)]
    return f"the value {found[0]:g}, which is too large for float32" if len(found) else None


def _too_small(values: np.ndarray) -> str | None:
    found = values[(_rounded(values) == 0) & (values != 0)]
    return f"the value {found[0]:g}, which float32 makes 0" if len(found) else None


def _made_equal(rows: np.ndarray) -> str | None:
    columns = rows[:PROBED_ROWS].reshape(min(len(rows), PROBED_ROWS), -1)[:, :_PROBED_COLUMNS]
    ordered = np.sort(np.where(np.isfinite(columns), columns, np.nan), axis=0)
    steps = np.diff(ordered, axis=0) > _NOISE * np.abs(ordered[1:])
    steps &= np.diff(ordered, axis=0) > _SUMMED_NOISE * (np.fmax.reduce(ordered) - ordered[0])
    lost = steps & (np.diff(_rounded(ordered), axis=0) == 0)
    lost &= lost.sum(axis=0) > np.maximum(_MOST_LOST * steps.sum(axis=0), 2 * (steps.sum(axis=0) > 10))
    for row, column in np.argwhere(lost)[:1]:
        low, high = ordered[row : row + 2, column].tolist()
        return f"values such as {low!r} and {high!r}, which float32 makes equal"
    return None


def blurred(rows: np.ndarray) -> str | None:
    """Returns a phrase about a column of finite numbers whose range float32 cannot resolve, if any."""
    columns = rows.reshape(len(rows), rows[:1].size).astype(np.float64)
    if not columns.size:
        return None
    lows, highs = columns.min(axis=0), columns.max(axis=0)
    sizes, errors = np.maximum(-lows, highs), np.abs(_rounded(columns) - columns).max(axis=0)
    ranges = np.where(highs - lows > _NOISE * sizes, highs - lows, sizes)
    for column in np.flatnonzero(errors > _MOST_ERROR * ranges)[:1]:
        return f"values from {lows[column]:.17g} to {highs[column]:.17g}, which float32 cannot tell apart"
    return None


@dataclass(frozen=True)
class Precision:
    """The type that regression data is delivered in. Unless the user chose it, it must lose nothing."""

    chosen: str | None = None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.chosen or "float32")

    def _refuse(self, what: str, problem: str | None, may_round: bool = True) -> None:
        if problem:
            rounding = ", or dtype='float32' to round them all the same" if may_round else ""
            raise BenchlibError(
                f"{what} has {problem}. Rescale the values, or give dtype='float64'{rounding}."
            )

    def check_range(self, values: np.ndarray, what: str) -> None:
        if self.chosen != "float64" and not fits_float32(values.dtype):
            self._refuse(what, too_large(values), may_round=False)
            self._refuse(what, None if self.chosen else _too_small(values))

    def check_distinct(self, rows: np.ndarray, what: str) -> None:
        """Judges by the first rows. Timestamps are the usual case."""
        if self.chosen is None and not fits_float32(rows.dtype) and rows.size:
            self._refuse(what, too_large(rows), may_round=False)
            self._refuse(what, _made_equal(rows))
