"""A true shuffle, as a function of the seed, the epoch and the position."""

import numpy as np

from benchlib.order.sequences import Computed, Indices, picked

# The versions of the order, which a saved state names.
LISTED = 1  # NumPy's permutation, which takes 8 bytes a sample
COMPUTED = 2  # a Feistel network, which takes no memory
MOST_LISTED = 1 << 21
_ROUNDS = 8


def version_for(count: int) -> int:
    """Returns the version of the order that shuffles so many samples."""
    return LISTED if count <= MOST_LISTED else COMPUTED


def listed_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    # Seeding with the pair, not the sum, keeps seed 1 from replaying seed 0 one epoch late.
    return np.random.default_rng([seed, epoch]).permutation(count)


def _scrambled(values: np.ndarray) -> np.ndarray:
    """Returns SplitMix64's output function of each uint64, less its last step, which keeps the top bits."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)


def computed_permutation(count: int, seed: int, epoch: int) -> Indices:
    """Returns a permutation of `range(count)` that is worked out for each position by itself.

    A Feistel network permutes all numbers of so many bits. One that comes out too large goes through again.
    """
    bits = max(2, (count - 1).bit_length())
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    keys = np.random.SeedSequence([seed, epoch]).generate_state(_ROUNDS, np.uint64)

    def network(numbers: np.ndarray) -> np.ndarray:
        high = numbers >> low_bits
        low = numbers - (high << low_bits)
        for first, second in keys.reshape(-1, 2):
            high ^= _scrambled(low + first) >> (np.uint64(64) - high_bits)
            low ^= _scrambled(high + second) >> (np.uint64(64) - low_bits)
        return high << low_bits | low

    def at(positions: np.ndarray) -> np.ndarray:
        numbers = network(positions.astype(np.uint64))
        while len(outside := np.flatnonzero(numbers >= count)):
            numbers[outside] = network(numbers[outside])
        return numbers.astype(np.int64)

    return Computed(count, at)


def shuffled(indices: Indices, seed: int, epoch: int, version: int) -> Indices:
    """Returns the indices in the random order of that seed and epoch."""
    permutation = listed_permutation if version == LISTED else computed_permutation
    return picked(indices, permutation(len(indices), seed, epoch))


def sample_seeds(indices: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """Returns a uint32 seed for each sample, which follows from the seed, the epoch and its index alone."""
    key = np.random.SeedSequence([seed, epoch, 1]).generate_state(1, np.uint64)
    # The SplitMix64 generator, jumped to each index.
    mixed = _scrambled(key + np.asarray(indices).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return (mixed >> np.uint64(32)).astype(np.uint32)


def seed_from(*numbers: int) -> int:
    """Returns a 32-bit seed that follows from all the numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
