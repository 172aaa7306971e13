import pytest

import benchlib
from benchlib import BenchlibError
from benchlib.bench.cases import expand


def cases(source, backend, baseline=False, **options):
    return [(case.backend, case.options) for case in expand(source, backend, options, baseline=baseline)]


def test_the_usual_lineup(tree):
    assert cases(tree, "usual") == [
        ("pytorch", {"variant": "textbook"}),
        ("pytorch", {"variant": "fast"}),
        ("hdf5", {"encoding": "raw"}),
        ("ffcv", {"encoding": "jpeg"}),
        ("ffcv", {"encoding": "raw"}),
        ("dali-cpu", {}),
        ("dali-gpu", {}),
        ("native", {}),
        ("native", {"encoding": "jpeg"}),
        ("native", {"encoding": "raw"}),
    ]


def test_an_option_multiplies_only_the_cases_that_it_changes(tree):
    assert cases(tree, ["dali-cpu", "ffcv"], quality=[50, 90]) == [
        ("dali-cpu", {}),
        ("ffcv", {"encoding": "jpeg", "quality": 50}),
        ("ffcv", {"encoding": "jpeg", "quality": 90}),
        ("ffcv", {"encoding": "raw"}),
    ]


def test_the_baseline_is_added_once_for_each_workload(tree):
    assert [options for _, options in cases(tree, "hdf5", baseline=True, workers=[1, 2], chunk=5)] == [
        {"variant": "textbook", "workers": 1},
        {"variant": "textbook", "workers": 2},
        {"encoding": "raw", "workers": 1, "chunk": 5},
        {"encoding": "raw", "workers": 2, "chunk": 5},
    ]
    assert len(cases(tree, "pytorch", baseline=True)) == 2


def test_a_users_beton_is_measured_as_it_is(tree, tmp_path):
    assert cases(benchlib.convert(tree, tmp_path / "own.beton"), "ffcv") == [("ffcv", {})]


def test_a_conflict_skips_only_its_own_case(tree):
    found = expand(tree, "hdf5", {"chunk": [None, 1], "compression": [None, "lzf"]}, baseline=False)
    assert [bool(case.plan) for case in found] == [True, False, True, True]
    assert "contiguous" in found[1].conflict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": ["hdf5", "fcv"]}, "Did you mean 'ffcv'"),
        ({"wrokers": 1}, "Did you mean 'workers'"),
        ({"workers": [1, -1]}, "workers=-1"),
        ({"workers": []}, "empty list"),
        ({"encoding": ["raw", "jpg"]}, "Did you mean 'jpeg'"),
        ({"backend": "pytorch", "chunk": 5}, "It is for: hdf5"),
        ({"repeats": 0}, "repeats=0"),
        ({"seconds": "long"}, "seconds='long'"),
    ],
)
def test_a_mistake_fails_before_any_work(tree, tmp_path, options, message):
    with pytest.raises(BenchlibError, match=message):
        benchlib.run(tree, results_dir=tmp_path, **options)
    assert not list(tmp_path.iterdir())
