import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from benchlib.order.epoch import sample_seeds, shard, shard_size, shuffled
from benchlib.order.quality import shuffle_quality


@given(st.integers(1, 60), st.integers(1, 9), st.booleans(), st.booleans())
def test_shards_cover_every_sample(count, world, even, contiguous):
    order = shuffled(np.arange(count), 0, 0)
    parts = [shard(order, rank, world, even=even, contiguous=contiguous) for rank in range(world)]
    assert [len(part) for part in parts] == [shard_size(count, r, world, even=even) for r in range(world)]
    together = np.concatenate(parts)
    assert set(together) == set(range(count))
    assert len(together) - count < (world if even else 1)
    assert not even or len({len(part) for part in parts}) == 1


def test_another_seed_is_not_another_epoch():
    orders = {tuple(shuffled(np.arange(50), seed, epoch)) for seed in range(3) for epoch in range(3)}
    assert len(orders) == 9


def test_sample_seeds_are_uniform_and_follow_the_sample():
    seeds = sample_seeds(np.arange(5000), 1, 2)
    assert kstest(seeds / 2**32, "uniform").pvalue > 0.01
    assert sample_seeds(np.array([7, 3]), 1, 2).tolist() == [seeds[7], seeds[3]]
    assert abs(np.corrcoef(seeds, sample_seeds(np.arange(5000), 1, 3))[0, 1]) < 0.05


def test_shuffle_quality_runs_from_sorted_to_random():
    labels = np.repeat(np.arange(20), 200)
    halves = np.concatenate([shuffled(part, 0, 0) for part in np.split(labels, 2)])
    assert shuffle_quality(labels, 64) == pytest.approx(1.26 / 19.26, abs=0.01)
    assert shuffle_quality(halves, 64) == pytest.approx(10 / 19.26, abs=0.02)
    assert shuffle_quality(shuffled(labels, 0, 0), 64) == pytest.approx(1, abs=0.02)
    assert shuffle_quality(np.arange(100), 10) == pytest.approx(1)
    assert shuffle_quality(np.zeros(64), 64, labels) == pytest.approx(1 / 19.26, abs=0.001)
