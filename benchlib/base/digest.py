"""Short names for things, which change whenever the things do."""

import hashlib

import numpy as np


def digest(*parts: object) -> str:
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.tobytes()
        sha.update(hashlib.sha256(part if isinstance(part, bytes) else ascii(part).encode()).digest())
    return sha.hexdigest()[:20]
