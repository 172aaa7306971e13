"""The statistics, on simulated rates."""

import math

import numpy as np
import pytest

import benchlib
from benchlib.results import summary
from benchlib.results.ratios import paired_ratio, ratio_of_runs, still_open
from benchlib.results.records import CaseResult
from tests.results.test_compare import stored
from tests.results.test_table import case
from tests.support import table_from


def in_rounds(backend, rates, **options):
    """A stored case with one block in each repeat."""
    one = case(backend, rates, **options)
    for number, repeat in enumerate(one["repeats"]):
        repeat["blocks"] = [[number, repeat["images"], repeat["elapsed_s"]]]
    return one


DRIFT = np.array([100, 180, 90, 150, 200, 110])


def test_a_speed_up_is_sure_however_the_machine_drifts():
    table = table_from([in_rounds("pytorch", DRIFT, variant="textbook"), in_rounds("a", 1.1 * DRIFT)])
    assert table.loc[1, ["speedup_low", "speedup", "speedup_high"]].tolist() == pytest.approx(
        [1.08, 1.1, 1.12], abs=0.01
    )
    assert not table["noisy"].any()
    assert "is fastest" in summary.headline(table)


def test_rounds_that_one_case_sat_out_are_left_out():
    assert paired_ratio([2, math.nan, 8, 5], [1, 9, 4]).value == pytest.approx(2)
    assert math.isnan(paired_ratio([2], [1]).low)


def test_the_interval_holds_the_true_ratio_19_times_in_20():
    rng = np.random.default_rng(0)
    ratios = [paired_ratio(*(DRIFT * rng.lognormal(0, 0.08, (2, 6)))) for _ in range(2000)]
    assert 0.02 < np.mean([ratio.is_clear for ratio in ratios]) <= 0.05


def test_only_open_comparisons_get_more_rounds():
    wobble = np.array([1, 1.2, 0.8, 1.1, 0.9, 1])
    cases = [
        in_rounds("pytorch", DRIFT, variant="textbook"),
        in_rounds("sure", 9 * DRIFT),
        in_rounds("unsure", 3 * DRIFT * wobble),
    ]
    assert still_open(list(map(CaseResult.from_json, cases))) == [0, 2]
    assert still_open(list(map(CaseResult.from_json, cases[:2]))) == []


def test_of_18_unchanged_cases_seldom_any_is_called_changed():
    rng = np.random.default_rng(0)
    tables = rng.lognormal(0, 0.15, (400, 18, 2, 3))
    assert (
        np.mean([any(ratio_of_runs(*sides, 0.025 / 18).is_clear for sides in table) for table in tables])
        < 0.07
    )


def test_a_change_that_counts_alone_may_be_chance_among_many(tmp_path):
    def verdict(others):
        unchanged = [case(f"b{number}", [99, 100, 101]) for number in range(others)]
        old, new = (
            stored(tmp_path, second, case("a", rates), *unchanged)
            for second, rates in ((1, [95, 100, 105]), (2, [78, 82, 86]))
        )
        return benchlib.compare(old, new)["verdict"][0]

    assert (verdict(0), verdict(17)) == ("slower", "within noise")


def test_originals_lead_and_a_copy_stands_apart_with_what_it_loses():
    lossy = {"convert_s": 2.0, "disk_bytes": 1e6, "reads": "256-px JPEG"}
    lossy["verification"] = {"loses": ["resolution"], "pixel_error": 3.0, "agreement": 0.9}
    table = table_from(
        [
            in_rounds("pytorch", DRIFT, variant="textbook"),
            in_rounds("a", 3 * DRIFT),
            in_rounds("copy", 50 * DRIFT) | lossy,
        ]
    )
    first, second = summary.conclusion(table)
    assert ("a on original files" in first, "copy" in first) == (True, False)
    assert all(part in second for part in ("copy on 256-px JPEG", "resolution", "3.0/255", "90.0%"))
    assert summary.readable(table)["case"].tolist() == ["a", "pytorch textbook", "copy"]
    assert [bar.get_hatch() for bar in benchlib.plot_throughput(table).patches] == [None, None, "//"]
    table.attrs["cases"] = [{"backend": name, "options": {}, "status": "ok"} for name in table["backend"]]
    assert "backend='a'" in summary.code_for_fastest(table, "photos")


def test_a_default_beton_of_the_first_release_is_not_compared_with_todays(tmp_path):
    beton = {
        "convert_s": 2.0,
        "format": "beton",
        "reads": "256-px raw",
        "settings": {"recipe": {"scale": [0.08, 1]}},
    }
    old = stored(tmp_path, 1, case("a", [99, 100, 101]) | beton)
    for fit, verdict in (("short", "not comparable"), ("long", "same")):
        new = stored(tmp_path, 2, case("a", [99, 100, 101]) | beton | {"fit": fit})
        assert benchlib.compare(old, new)["verdict"].tolist() == [verdict]
