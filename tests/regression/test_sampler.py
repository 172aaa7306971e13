"""Seeded statistical tests of what is drawn."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from scipy.stats import chisquare

from benchlib import BenchlibError, RegressionSampler
from tests.support import real_data

# Five bins, of which the fourth is empty. The smallest and the largest row are alone at their values.
COUNTS = np.array([700, 200, 90, 0, 10])
BINS = np.repeat(np.arange(5), COUNTS)
TARGETS = BINS + 0.5
TARGETS[0], TARGETS[-1] = 0, 5
SHARE, OCCUPIED = COUNTS / 1000, COUNTS > 0
SMOOTH = gaussian_filter1d(SHARE, 1.0, mode="constant")


def balanced(targets=TARGETS, **options):
    return RegressionSampler(targets, **{"sampling": "histogram", "bins": 5, "seed": 0, **options})


def fits(observed, weights):
    used = weights > 0
    expected = weights[used] / weights.sum() * observed.sum()
    return not observed[~used].any() and chisquare(observed[used], expected).pvalue > 0.001


@pytest.mark.parametrize(
    ("options", "bin_weights"),
    [
        ({}, OCCUPIED * 1.0),
        ({"strength": 0}, SHARE),
        ({"strength": 0.5}, SHARE**0.5),
        ({"weighting": "complement"}, (1 - SHARE) * OCCUPIED),
        ({"weighting": "lds", "smoothing": 1}, SHARE / SMOOTH),
        (
            {"weighting": "denseweight", "smoothing": 1, "strength": 0.9},
            SHARE * (1 - 0.9 * (SMOOTH - SMOOTH[OCCUPIED].min()) / np.ptp(SMOOTH[OCCUPIED])),
        ),
    ],
)
def test_bins_are_drawn_by_their_weights_and_rows_evenly_within_them(options, bin_weights):
    sampler = balanced(draws=300_000, **options)
    drawn, row_weights = sampler.indices(0), bin_weights[BINS] / COUNTS[BINS]
    assert fits(np.bincount(BINS[drawn], minlength=5), bin_weights)
    assert fits(np.bincount(drawn, minlength=1000), row_weights)
    assert fits(np.bincount(BINS[drawn[:3000]], minlength=5), bin_weights)  # so any batch is balanced too
    assert {0, 999} <= set(drawn)
    assert sampler.weights == pytest.approx(row_weights / row_weights.mean(), rel=1e-5)


def test_no_row_repeats_more_than_the_cap_and_the_rest_stays_flat():
    sampler = balanced(max_repeats=4)
    epochs = [sampler.indices(epoch) for epoch in range(200)]
    assert {len(drawn) for drawn in epochs} == {1000}
    assert max(np.bincount(drawn).max() for drawn in epochs) == 4
    assert np.bincount(BINS[np.concatenate(epochs)]) / 200 == pytest.approx([320, 320, 320, 0, 40], abs=4)
    assert sampler.weights.max() == pytest.approx(4)
    assert sorted(balanced(max_repeats=1).indices(0)) == list(range(1000))


@pytest.mark.parametrize("weighting", ["inverse", "complement", "lds", "denseweight"])
@pytest.mark.parametrize("pairs", [None, 500])
def test_the_result_does_not_depend_on_the_targets_units(weighting, pairs):
    counts = np.random.default_rng(0).geometric(0.05, 200).clip(1, 65).astype(float)  # all lie on bin edges
    options = {"bins": 64, "weighting": weighting, "pairs": pairs}
    expected = balanced(counts, **options).indices(0)
    for other in (counts * 1e-5, counts * 1e9 + 273.15, (counts * 0.1).astype(np.float32)):
        assert np.array_equal(balanced(other, **options).indices(0), expected)


@pytest.mark.parametrize("weighting", ["inverse", "complement", "lds", "denseweight"])
def test_a_constant_target_is_drawn_evenly(weighting):
    sampler = balanced(np.full(50, 3.0), weighting=weighting, draws=5000)
    assert fits(np.bincount(sampler.indices(0)), np.ones(50))
    assert sampler.weights.tolist() == [1] * 50
    assert len(balanced(np.full(50, 3.0), weighting=weighting, pairs=9).indices(0)) == 9


def test_a_column_is_binned_by_value_and_a_vector_by_norm():
    expected = balanced().indices(0)
    assert np.array_equal(balanced(TARGETS[:, None] - 3).indices(0), expected)
    angles = np.arange(1000.0)
    assert np.array_equal(
        balanced(TARGETS[:, None] * np.c_[np.cos(angles), np.sin(angles)]).indices(0), expected
    )


def test_each_pass_is_a_new_seeded_epoch():
    sampler = balanced()
    iter(sampler)  # as a DataLoader with workers does
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(0)
    assert list(sampler) == first == list(balanced()) != second
    assert first != list(balanced(seed=1)) != second
    assert (len(sampler), type(first[0])) == (1000, int)


def test_more_rows_than_torchs_sampler_takes():
    targets = np.zeros(2**24 + 5)
    targets[-1] = 1
    assert (balanced(targets, draws=1000).indices(0) == 2**24 + 4).mean() == pytest.approx(0.5, abs=0.06)


def test_uniform_pairs_are_all_pairs_of_different_rows():
    pairs = RegressionSampler(np.arange(6.0), pairs=30_000).indices(0)
    assert fits(np.bincount(pairs[:, 0] * 6 + pairs[:, 1], minlength=36), 1 - np.eye(6).ravel())


@pytest.mark.parametrize("rows", [60, 1500])  # all pairs are listed, and candidates are drawn
@pytest.mark.parametrize("strength", [1, 0.5])
def test_balanced_pairs_match_the_distribution_worked_out_over_all_pairs(rows, strength):
    targets = np.random.default_rng(1).exponential(size=rows)
    gaps, reach = (targets[:, None] - targets)[~np.eye(rows, dtype=bool)], np.ptp(targets)
    natural = np.histogram(gaps, 16, (-reach, reach))[0]
    pairs = balanced(targets, pairs=40_000, bins=16, strength=strength).indices(0)
    drawn = targets[pairs[:, 0]] - targets[pairs[:, 1]]
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert fits(np.histogram(drawn, 16, (-reach, reach))[0], (natural > 0) * natural ** (1.0 - strength))
    # Within a bin, pairs are equally likely: the first target is distributed as over all of that bin's pairs.
    firsts = np.repeat(targets, rows - 1)
    assert targets[pairs[:, 0]][np.abs(drawn) < reach / 8].mean() == pytest.approx(
        firsts[np.abs(gaps) < reach / 8].mean(), rel=0.04
    )


def test_pairs_of_vectors_are_balanced_over_the_norm_of_their_difference():
    targets = np.random.default_rng(0).standard_normal((2000, 3))
    pairs = balanced(targets, pairs=20_000, bins=8).indices(0)
    norms = np.linalg.norm(targets[pairs[:, 0]] - targets[pairs[:, 1]], axis=1)
    assert np.histogram(norms, 8)[0] == pytest.approx([2500] * 8, rel=0.15)


def test_evaluation_is_never_shuffled_or_balanced_and_its_pairs_stay_the_same():
    assert list(balanced(split="test", draws=5)) == list(range(1000))
    evaluation, training = balanced(split="test", pairs=2000), balanced(pairs=2000)
    assert list(evaluation) == list(evaluation)
    assert list(training) != list(training)
    assert fits(np.bincount(BINS[evaluation.indices(0)[:, 0]], minlength=5), SHARE)


def test_bike_sharing_counts_become_flat_from_many_rows():
    counts = np.loadtxt(real_data("tables/bikesharing.data"))[:, -1]
    drawn = RegressionSampler(counts, sampling="histogram").indices(0)
    assert fits(np.histogram(counts[drawn], 64, (counts.min(), counts.max()))[0], np.ones(64))
    assert len(set(drawn)) > 7000


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ([1, np.nan, np.inf], {}, "2 targets are NaN or infinite"),
        ([], {}, "N > 0"),
        ([1], {"pairs": 3}, "at least two rows"),
        ([1, 2], {"sampling": "histo"}, "Did you mean 'histogram'"),
        ([1, 2], {"bins": 0}, "bins=0"),
        ([1, 2], {"strength": 2}, "strength=2"),
        ([1, 2], {"smoothing": 2}, "'lds' or 'denseweight'"),
        ([1, 2], {"max_repeats": 2, "draws": 5}, "cannot give 5 draws"),
        ([1, 2], {"max_repeats": 2, "pairs": 5}, "for rows"),
    ],
)
def test_bad_arguments_are_named(targets, options, message):
    with pytest.raises(BenchlibError, match=message):
        balanced(targets, **options)
