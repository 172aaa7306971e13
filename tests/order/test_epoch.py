import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare, kstest

from benchlib.order.quality import shuffle_quality
from benchlib.order.sequences import listed
from benchlib.order.shares import Share
from benchlib.order.shuffle import computed_permutation, listed_permutation, sample_seeds


def shuffled(values):
    return values[listed_permutation(len(values), 0, 0)]


@given(st.integers(1, 60), st.integers(1, 9), st.booleans(), st.sampled_from([Share.in_turns, Share.stretch]))
def test_shares_cover_every_sample(count, world, even, way):
    parts = [listed(way(Share(rank, world, even), shuffled(np.arange(count)))) for rank in range(world)]
    together = np.concatenate(parts)
    assert set(together) == set(range(count))
    assert len(together) - count < (world if even else 1)
    assert not even or len({len(part) for part in parts}) == 1


@given(st.integers(1, 60), st.integers(1, 5), st.integers(1, 7))
def test_gathered_batches_are_the_order_again(count, world, size):
    parts = [listed(Share(rank, world, True).by_batch(np.arange(count), size)) for rank in range(world)]
    gathered = [part[start : start + size] for start in range(0, len(parts[0]), size) for part in parts]
    assert np.concatenate(gathered)[:count].tolist() == list(range(count))


@given(st.integers(1, 3000), st.integers(0, 2**48), st.integers(0, 99))
def test_a_computed_permutation_has_each_index_once(count, seed, epoch):
    permutation = computed_permutation(count, seed, epoch)
    assert sorted(listed(permutation)) == list(range(count))
    assert np.array_equal(listed(permutation, count // 2), listed(permutation)[count // 2 :])


def test_a_computed_permutation_looks_random():
    count = 100_000_000
    first, second = (listed(computed_permutation(count, 0, epoch), 0, 40_000) for epoch in (0, 1))
    of_a_rank = computed_permutation(count, 0, 0)[np.arange(40_000) * 1024]
    for one, other in ((first[::2], first[1::2]), (first, second), (of_a_rank[::2], of_a_rank[1::2])):
        for cells in (one * 16 // count * 16 + other * 16 // count, one % 16 * 16 + other % 16):
            assert chisquare(np.bincount(cells, minlength=256)).pvalue > 0.001


def test_the_computed_order_is_pinned_since_states_name_it():
    assert listed(computed_permutation(100_000_000, 1, 2), 0, 3).tolist() == [31229407, 51823538, 18864038]


@pytest.mark.parametrize("permutation", [listed_permutation, computed_permutation])
def test_another_seed_is_not_another_epoch(permutation):
    assert len({tuple(listed(permutation(50, seed, epoch))) for seed in range(3) for epoch in range(3)}) == 9


def test_sample_seeds_are_uniform_and_follow_the_sample():
    seeds = sample_seeds(np.arange(5000), 1, 2)
    assert kstest(seeds / 2**32, "uniform").pvalue > 0.01
    assert sample_seeds(np.array([7, 3]), 1, 2).tolist() == [seeds[7], seeds[3]]
    assert abs(np.corrcoef(seeds, sample_seeds(np.arange(5000), 1, 3))[0, 1]) < 0.05


def test_shuffle_quality_runs_from_sorted_to_random():
    labels = np.repeat(np.arange(20), 200)
    halves = np.concatenate([shuffled(part) for part in np.split(labels, 2)])
    assert shuffle_quality(labels, 64) == pytest.approx(1.26 / 19.26, abs=0.01)
    assert shuffle_quality(halves, 64) == pytest.approx(10 / 19.26, abs=0.02)
    assert shuffle_quality(shuffled(labels), 64) == pytest.approx(1, abs=0.02)
    assert shuffle_quality(np.arange(100), 10) == pytest.approx(1)
    assert shuffle_quality(np.zeros(64), 64, labels) == pytest.approx(1 / 19.26, abs=0.001)
