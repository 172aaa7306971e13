import math

import pandas as pd
import pytest

from benchlib.notebook.compression import break_even, on_frontier, summary
from tests.results.test_table import case
from tests.support import table_from


def test_at_the_break_even_bandwidth_both_files_take_equally_long():
    bandwidth = break_even(size=30_000, rate=2_000, plain_size=50_000, plain_rate=10_000)
    assert bandwidth == pytest.approx(50e6)
    assert 30_000 / bandwidth + 1 / 2_000 == pytest.approx(50_000 / bandwidth + 1 / 10_000)


def test_a_codec_may_never_or_always_pay():
    assert break_even(51_000, 20_000, 50_000, 10_000) == 0
    assert break_even(40_000, 20_000, 50_000, 10_000) == math.inf


def test_a_codec_is_compared_with_no_compression_at_its_own_chunk_size():
    def stored(rate, size, **options):
        return case("hdf5", [rate], **options) | {
            "disk_bytes": size,
            "convert_s": 1,
            "dataset": {"samples": 1},
        }

    cases = [
        stored(40_000, 50_000, chunk=500, compression=None),
        stored(10_000, 50_000, chunk=1, compression=None),
        stored(20_000, 45_000, chunk=500, compression="lzf"),  # faster than chunk 1, but not thanks to lzf
        stored(2_000, 30_000, encoding="jpeg"),
    ]
    table = table_from(cases)
    table.attrs["cases"] = cases
    assert summary(table)["break_even_mb_per_s"][2:].tolist() == pytest.approx([200, 50])


def test_the_frontier_leaves_out_what_is_both_larger_and_slower():
    rows = pd.DataFrame({"disk_bytes": [100, 60, 70, 60], "images_per_s": [900, 200, 150, 100]})
    assert on_frontier(rows).tolist() == [True, True, False, False]
