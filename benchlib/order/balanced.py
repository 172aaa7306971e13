"""An epoch in which every class comes equally often."""

import numpy as np


def balanced(kinds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws as many samples as there are, with equal classes. None comes again before its class's others."""
    _, counts = np.unique(kinds, return_counts=True)
    members = np.split(np.argsort(kinds, kind="stable"), counts.cumsum()[:-1])
    wanted = len(kinds) // len(counts) + (rng.permutation(len(counts)) < len(kinds) % len(counts))
    drawn = [np.resize(rng.permutation(rows), count) for rows, count in zip(members, wanted, strict=True)]
    return rng.permutation(np.concatenate(drawn))
