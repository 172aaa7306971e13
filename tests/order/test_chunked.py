import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from benchlib.order.chunked import chunk_sequence, schedule, smallest_ring, window_rows
from benchlib.order.epoch import shard


@settings(max_examples=300)
@given(
    st.integers(1, 300),
    st.integers(1, 40),
    st.integers(1, 20),
    st.integers(0, 200),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_the_ring_always_holds_the_sample_that_is_served(count, chunk_rows, batch_size, spare, world, step):
    indices = np.arange(0, count, step)
    sequence = shard(
        chunk_sequence(indices, chunk_rows, 0, spare), world - 1, world, even=True, contiguous=True
    )
    ring = np.full(smallest_ring(chunk_rows, batch_size) + spare, -1)
    window = window_rows(len(sequence), len(ring), chunk_rows, batch_size)
    plan = schedule(sequence, chunk_rows, window, np.random.default_rng(0))

    def fill(reads):
        for read in reads:
            assert len(set(sequence[read] // chunk_rows)) == 1
            assert (np.diff(sequence[read]) > 0).all()
            ring[np.array(read) % len(ring)] = sequence[read]

    fill(plan.reads[0])
    for number, following in enumerate([*plan.reads[1:], []]):
        served = plan.delivery[number * window : (number + 1) * window]
        for reads in ([], following):  # the next window may be read before or after this one is served
            fill(reads)
            assert np.array_equal(ring[served % len(ring)], sequence[served])
    assert window % batch_size == 0
    assert sorted(plan.order) == sorted(sequence)
    assert sum(map(len, plan.reads)) <= len(set(sequence // chunk_rows)) + world - 1


def test_chunks_and_samples_are_both_shuffled_by_seed_and_epoch():
    sequences = [chunk_sequence(np.arange(1000), 50, seed, epoch) for seed, epoch in ((0, 0), (0, 1), (1, 0))]
    assert len({tuple(sequence) for sequence in sequences}) == 3
    first_window = schedule(sequences[0], 50, 200, np.random.default_rng(0)).order[:200]
    assert len(set(first_window // 50)) == len(set(first_window[:30] // 50)) == 4
