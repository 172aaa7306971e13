import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from benchlib.order.chunked import Schedule, chunk_sequence, smallest_ring, window_rows
from benchlib.order.sequences import Counting, listed
from benchlib.order.shares import Share


def read_rows(first, out):
    out[:] = np.arange(first, first + len(out))


@settings(max_examples=300)
@given(
    st.integers(1, 300),
    st.integers(1, 40),
    st.integers(1, 20),
    st.integers(0, 200),
    st.integers(1, 4),
    st.integers(1, 3),
    st.floats(0, 0.99),
)
def test_the_ring_always_holds_the_sample_that_is_served(count, chunk_rows, size, spare, world, step, done):
    whole = chunk_sequence(np.arange(0, count, step), chunk_rows, 0, spare)
    sequence = listed(Share(world - 1, world, True).stretch(whole))
    ring = np.full(smallest_ring(chunk_rows, size) + spare, -1)
    window = window_rows(len(sequence), len(ring), chunk_rows, size)
    schedule, batches = Schedule(sequence, chunk_rows, window, chunk_rows, [0]), -(-len(sequence) // size)
    wanted, served, read_count = range(int(done * batches), batches), [], 0
    for numbers, reads in schedule.passes(wanted, size):
        for some in ([], reads):  # the next window may be read before or after this one is served
            for read in some:
                assert len(set(read.indices // chunk_rows)) == 1
                read.into_ring(ring, read_rows)
            for number in numbers:
                positions = schedule.positions_of_batch(number, size)
                assert np.array_equal(ring[positions % len(ring)], sequence[positions])
        served, read_count = [*served, *numbers], read_count + len(reads)
    assert served == list(wanted)
    assert sorted(listed(schedule)) == sorted(sequence)
    assert read_count <= len(set(sequence // chunk_rows)) + world - 1


def test_chunks_and_samples_are_both_shuffled_by_seed_and_epoch():
    sequences = [chunk_sequence(Counting(1000), 50, seed, epoch) for seed, epoch in ((0, 0), (0, 1), (1, 0))]
    assert len({tuple(listed(sequence)) for sequence in sequences}) == 3
    first_window = listed(Schedule(sequences[0], 50, 200, 50, [0]), 0, 200)
    assert len(set(first_window // 50)) == len(set(first_window[:30] // 50)) == 4


def test_a_late_window_is_the_same_when_it_is_asked_for_first():
    in_turn, jumping = (Schedule(Counting(1000), 10, 60, 10, [3]) for _ in range(2))
    assert np.array_equal(listed(jumping, 700), listed(in_turn)[700:])
