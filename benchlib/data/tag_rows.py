"""Multi-label targets with so many possible tags that only the 1s are held."""

from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.base.limits import free_memory

_MOST_DENSE_BYTES = 64 << 20


def ones_at(rows: Any, places: Any, shape: tuple[int, int]) -> Any:
    """Returns float32 rows that are 1 at these places and 0 elsewhere: an array, or `TagRows` if large."""
    rows, places = np.asarray(rows, np.int64), np.asarray(places, np.int64)
    if 4 * shape[0] * shape[1] <= _MOST_DENSE_BYTES:
        values = np.zeros(shape, np.float32)
        values[rows, places] = 1
        return values
    from scipy.sparse import csr_array

    return TagRows(csr_array((np.ones(len(rows), bool), (rows, places)), shape))


class TagRows:
    """Stands in for an array shaped (N, k). Indexing it by rows gives plain arrays."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, ones: Any) -> None:
        self.ones, self.shape = ones, ones.shape  # a csr_array

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, int | np.integer):
            return self[[rows]][0]
        some = self.ones[rows]
        if (size := 4 * some.shape[0] * some.shape[1]) > _MOST_DENSE_BYTES and size > free_memory() / 2:
            raise BenchlibError(
                f"{some.shape[0]:,} rows of {some.shape[1]:,} possible tags would take {size / 1e9:.1f} GB "
                "here. Load the source as it is, with backend='native'."
            )
        return some.astype(np.float32).toarray()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def nonzero(self) -> tuple[np.ndarray, np.ndarray]:
        return self.ones.nonzero()

    def sum(self, axis: int) -> np.ndarray:
        return self.ones.sum(axis=axis)

    def tobytes(self) -> bytes:
        return np.array(self.nonzero(), np.int64).tobytes()

    def signatures(self, rows: Any) -> np.ndarray:
        """Returns a number for each of these rows, or of a batch's, which differs where their tags do."""
        weights = np.random.default_rng(0).integers(1 << 42, size=self.shape[1]).astype(np.float64)
        return (rows.ones if isinstance(rows, TagRows) else rows) @ weights
