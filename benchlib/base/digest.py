"""Short names for things, which change whenever the things do."""

import hashlib

import numpy as np

_ROWS_AT_ONCE = 1 << 16  # so that a large array is not copied whole


def _hashed(part: object) -> bytes:
    if not isinstance(part, np.ndarray):
        return hashlib.sha256(part if isinstance(part, bytes) else ascii(part).encode()).digest()
    sha, rows = hashlib.sha256(), np.atleast_1d(part)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        sha.update(rows[start : start + _ROWS_AT_ONCE].tobytes())
    return sha.digest()


def digest(*parts: object) -> str:
    """Returns 20 hexadecimal digits that change whenever any of the parts does."""
    return hashlib.sha256(b"".join(map(_hashed, parts))).hexdigest()[:20]
