"""The benchmarks behind the figures in docs/ still run. Nothing here judges a speed."""

import re

from benchlib.benchmarks import hdf5, mnist, native, overhead, regression, scale
from tests.named_files import write_small_datasets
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


def test_the_native_benchmark(varied_tree, capsys):
    require_backend("dali")
    native.main([str(varied_tree), "--rounds=1", "--seconds=0.02", "--cases", "originals"])
    assert (
        len(re.findall(r"ratio \d|outside the kernel: \d|per image: read \d", capsys.readouterr().out)) == 4
    )


def test_the_mnist_benchmark(tmp_path, capsys):
    mnist.main([f"--root={write_small_datasets(tmp_path)}", "--seeds=1", "--backends", "pytorch", "native"])
    assert len(re.findall(r"accuracy \d", capsys.readouterr().out)) == 2


def test_the_scale_benchmark(tree, capsys):
    scale.main([str(tree), "--files=20", "--rows=100"])
    assert len(re.findall(r"10x .* MB", capsys.readouterr().out)) == 5
