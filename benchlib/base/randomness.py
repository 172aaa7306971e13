"""Seeds the generators that a user's code draws from: torch's, NumPy's and Python's."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch.utils.data import get_worker_info


@contextmanager
def _randomness_kept() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def callers_randomness_kept() -> AbstractContextManager[None]:
    """Keeps the training loop's random streams with `workers=0`, which each sample's seed would reset."""
    return nullcontext() if get_worker_info() else _randomness_kept()


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with _randomness_kept():
        seed_all(seed)
        yield


def scrambled(number: int) -> int:
    """Returns 63 bits that look random, by SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        number = (number ^ number >> shift) * factor % 2**64
    return (number ^ number >> 31) >> 1
