"""The benchmarks behind the figures in docs/ still run. Nothing here judges a speed."""

import re

from benchlib.benchmarks import hdf5, overhead, regression
from tests.support import require_backend


def test_the_overhead_benchmark(varied_tree, capsys):
    require_backend("dali")
    require_backend("ffcv")
    overhead.main([str(varied_tree), "--rounds=1", "--seconds=0.05", "--workers=1", "--cases", "dali", "raw"])
    assert len(re.findall(r"by hand.*ratio \d", capsys.readouterr().out)) == 3


def test_the_regression_benchmark(capsys):
    regression.main(["--rows=20000", "--rounds=1"])
    assert len(re.findall(r"ratio \d", capsys.readouterr().out)) == 5


def test_the_hdf5_benchmark_compares_like_with_like(varied_tree, capsys):
    hdf5.main([str(varied_tree), "--rounds=1", "--size=16", "--read-size=16"])
    printed = capsys.readouterr().out
    assert printed.count("same content: True") == 3
    assert len(re.findall(r"chunk-aware.*ratio \d", printed)) == 8
