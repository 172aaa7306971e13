"""An epoch's order, each rank's share of it, and the seeds of its augmentations."""

import numpy as np


def shuffled(indices: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    # Seeding with the pair, not the sum, keeps seed 1 from replaying seed 0 one epoch late.
    return np.random.default_rng([seed, epoch]).permutation(indices)


def shard_size(count: int, rank: int, world_size: int, *, even: bool) -> int:
    return -(-count // world_size) if even else len(range(rank, count, world_size))


def shard(
    order: np.ndarray, rank: int, world_size: int, *, even: bool, contiguous: bool = False
) -> np.ndarray:
    """This rank's part. With `even`, the first few samples repeat so that all parts have one length.

    A `contiguous` part is one stretch of the order, so that ranks do not all read the same chunks.
    """
    if even:
        order = np.resize(order, world_size * shard_size(len(order), rank, world_size, even=True))
    return np.array_split(order, world_size)[rank] if contiguous else order[rank::world_size]


def sample_seeds(indices: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """A uint32 seed per sample that depends on (seed, epoch, index) alone, not on batches or workers."""
    key = np.random.SeedSequence([seed, epoch, 1]).generate_state(1, np.uint64)
    # The SplitMix64 generator, jumped to each index.
    mixed = key + np.asarray(indices).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (mixed >> np.uint64(32)).astype(np.uint32)


def last_round(count: int, world_size: int, batch_size: int) -> int:
    """Returns how many samples are left for the ranks' last batches, unless those are all full."""
    return count % (world_size * batch_size)


def shard_by_batch(order: np.ndarray, rank: int, world_size: int, batch_size: int) -> np.ndarray:
    """Returns this rank's part, such that the ranks' batches joined end to end are the order again.

    The last batches have one length too, so a few samples repeat at the very end.
    """
    whole = len(order) - last_round(len(order), world_size, batch_size)
    padded = np.resize(order, world_size * shard_size(len(order), rank, world_size, even=True))
    full = padded[:whole].reshape(-1, world_size, batch_size)[:, rank]
    return np.append(full, padded[whole:].reshape(world_size, -1)[rank])
