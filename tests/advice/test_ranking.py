import math

import pytest

from benchlib.advice import ranking
from benchlib.advice.diagnosis import Diagnosis
from benchlib.results.records import CaseResult
from tests.results.test_table import case
from tests.support import table_from


def option(backend, rate, workers=2, convert_s=0.0, pixel_error=0.0, spread=0.01):
    sampled = {"dataset": {"samples": 1000}, "disk_bytes": 2e8, "convert_s": convert_s}
    rates = [rate * (1 + spread * side) for side in (-1, 0, 1)]
    return case(backend, rates, workers) | sampled | {"verification": {"pixel_error": pixel_error}}


OPTIONS = [
    option("slow", 400),
    option("plain", 1000),
    option("plain", 520, workers=1),
    option("copy", 8000, convert_s=2, pixel_error=6),
    option("copy", 4100, workers=1, convert_s=2, pixel_error=6),
]


def ranked(cases, needed, epochs=90, **limits):
    job = ranking.Job(100_000, epochs, needed)
    return ranking.in_order_of_merit(
        ranking.judged(
            table_from(cases), list(map(CaseResult.from_json, cases)), job, ranking.Limits(**limits)
        )
    )


@pytest.mark.parametrize(
    ("needed", "epochs", "limits", "pick"),
    [
        (500, 90, {}, ["plain", 1]),
        (900, 90, {}, ["plain", 2]),
        (2000, 90, {}, ["copy", 1]),
        (math.inf, 90, {}, ["plain", 2]),  # without a step, nothing says that the originals are too slow
        (1001, 9000, {}, ["copy", 1]),
        (999, 9000, {}, ["plain", 2]),
        (2000, 1, {}, ["plain", 2]),  # 200 s of converting would save 50
        (2000, 90, {"max_disk_gb": 19}, ["plain", 2]),
        (2000, 90, {"max_disk_gb": 21}, ["copy", 1]),
        (2000, 90, {"max_pixel_error": 1}, ["plain", 2]),
        (9000, 90, {"max_memory_gb": 5}, ["copy", 1]),
    ],
)
def test_the_cheapest_option_that_keeps_up_wins(needed, epochs, limits, pick):
    assert ranked(OPTIONS, needed, epochs, **limits)[["backend", "workers"]].iloc[0].tolist() == pick


def test_a_lossy_pick_comes_with_its_cost_and_with_what_the_originals_would_give():
    job = ranking.Job(100_000, 90, 2000)
    why = ranking.why(ranked(OPTIONS, 2000), job, ())
    assert all(
        part in why for part in ("loses", "6.0/255", "plain on original files with 2 workers reaches 1,000")
    )


def test_ties_are_named_and_no_backend_is_favoured():
    assert ranking.ties(ranked(OPTIONS, math.inf)) == ranking.ties(ranked(OPTIONS, 500)) == ()
    for first, second in (("native", "dali-cpu"), ("dali-cpu", "native")):
        found = ranked([option(second, 900, spread=0.2), option(first, 1000)], math.inf)
        assert (found["backend"].iloc[0], ranking.ties(found)) == (
            first,
            (f"{second} on original files with 2 workers",),
        )


def test_a_diagnosis_follows_from_its_measurements():
    def fed(one, rate):
        one = option(one["backend"], rate, convert_s=one["convert_s"], spread=0) | {
            "step": {"name": "x", "emulated": True}
        }
        for repeat in one["repeats"]:
            repeat["step_s"] = repeat["images"] / 2000
        return one

    free = [option("plain", 1000), option("copy", 8000, convert_s=2), option("poor", 900, convert_s=2)]
    found = Diagnosis(table_from(free), table_from(list(map(fed, free, (1000, 2000, 900)))), [{}] * 3, 1000)
    assert found.table["utilisation"].tolist() == pytest.approx([0.5, 1, 0.45])
    assert found.table["break_even_epochs"].tolist() == pytest.approx([math.nan, 4, math.inf], nan_ok=True)
    assert found.table["projected_mb_per_s"][0] == pytest.approx(400)  # 200 kB, 2,000 times a second
    assert found.table["projected_cores"][0] == pytest.approx(4)  # 2 ms of CPU, as often
    assert "(emulated)" in str(found)
    assert found.plot_bandwidth().get_title("left").startswith("Projection")
