"""The benchmarks behind the figures in docs/ still run. Nothing here judges a speed."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from benchmarks import __main__ as every_figure
from benchmarks import (
    accuracy,
    annotations,
    copies,
    datasets,
    hdf5,
    mnist,
    native,
    overhead,
    peers,
    photos,
    projection,
    recipes,
    reference,
    regression,
    remote,
    scale,
    shards,
    sources,
    trust,
    watching,
)
from tests.named_files import write_small_datasets
from tests.support import ROOT, coded_picture, encoded, put, real_data, require, require_backend

pytestmark = pytest.mark.slow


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


def test_the_benchmark_of_recipes(tree, capsys):
    require_backend("dali")
    recipes.main(
        [str(tree), "--rounds=1", "--seconds=0.01", "--workers=1", "--only", "torchvision-v2", "dino"]
    )
    printed = capsys.readouterr().out
    assert (len(re.findall(r"ratio \d", printed)), printed.count("cannot run the step")) == (3, 1)


def test_the_benchmark_of_accuracy(tmp_path, capsys):
    for sample, split in enumerate(["train", "test"] * 4):
        put(tmp_path / split / str(sample // 4) / f"{sample}.jpg", encoded(coded_picture(sample, 32, 32)))
    accuracy.main([str(tmp_path), "--epochs=4", "--seeds=2"])
    assert re.search(r"DataLoader: \d.* native: \d", capsys.readouterr().out)


def test_the_benchmark_of_sources(varied_tree, capsys):
    sources.main([str(varied_tree), "--rounds=1", "--arrays=10", "--rows=10"])
    assert len(re.findall(r"ratio \d|rows open in", capsys.readouterr().out)) == 6


def test_the_benchmark_of_peers(varied_tree, capsys):
    peers.main([str(varied_tree), "--rounds=1"])
    assert len(re.findall(r"ratio \d", capsys.readouterr().out)) == 9


def test_the_benchmark_of_photos(tree, capsys):
    photos.main([str(tree), "--rounds=1", "--photos=2", "--cases", "png"])
    assert len(re.findall(r"ratio \d", capsys.readouterr().out)) == 1


def test_the_benchmark_of_remote_reading(tree, capsys):
    require(shutil.which("weed"), "SeaweedFS is not installed")
    remote.main([str(tree), "--rounds=1", "--seconds=0.01", "--latency-ms=1", "--kinds", "tar"])
    assert len(re.findall(r"ratio \d", capsys.readouterr().out)) == 5


def test_the_scale_benchmark(tree, capsys):
    scale.main([str(tree), "--files=20", "--rows=100"])
    assert len(re.findall(r"10x .* MB", capsys.readouterr().out)) == 5


def test_the_gpu_tests_and_benchmark_need_few_libraries(tmp_path):
    absent = "cloudpickle hdf5plugin hypothesis imagecodecs matplotlib pandas platformdirs psutil scipy"
    absent += " skimage tifffile tqdm"
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    small = ["--device=cpu", "--batch-size=2", "--size=32", "--batches=2", "--rounds=1"]
    for command, wanted in (
        (["pytest", "--confcutdir", "tests/gpu", "tests/gpu"], " passed"),
        (["benchmarks.prefetch", *small], "ratio "),
    ):
        done = subprocess.run(
            [sys.executable, "-m", *command], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert wanted in done.stdout


def test_the_benchmark_of_copies(varied_tree, capsys):
    require(find_spec("timm"), "timm is not installed")
    copies.main([str(varied_tree), "--judge=resnet18.a1_in1k", "--samples=2"])
    assert len(re.findall(r"agreement \d.* of 2", capsys.readouterr().out)) == len(copies.COPIES)


@pytest.mark.parametrize(
    ("check", "printed"),
    [("itself", "native differs from itself in"), ("epochs", r"ratio \d"), ("scatter", "stay within 5%")],
)
def test_the_benchmarks_of_trust(tree, capsys, check, printed):
    trust.main([str(tree), f"--check={check}", "--rounds=1", "--seconds=0.01", "--backends", "hdf5"])
    assert re.search(printed, capsys.readouterr().out)


def test_the_cost_of_watching(capsys):
    watching.main(["--batches=100", "--rounds=1"])
    assert re.search(r"costs \d", capsys.readouterr().out)


def test_the_check_of_projections(tree, capsys):
    projection.main([str(tree), "--rounds=1", "--seconds=0.1", "--served=8"])
    assert len(re.findall(r"projected \d.* error [+-]\d", capsys.readouterr().out)) == 6


def test_the_benchmark_of_annotations(capsys):
    annotations.main([str(real_data("coco-50")), "--rounds=1", "--copies=1", "--opened=100"])
    printed = capsys.readouterr().out
    assert (len(re.findall(r"ratio \d", printed)), "pycocotools: " in printed) == (10, True)


def test_the_benchmark_of_datasets(varied_tree, capsys):
    datasets.main([str(varied_tree), "--rounds=1", "--memory"])
    assert len(re.findall(r"ratio \d.*\n  memory: \d", capsys.readouterr().out)) == len(datasets.WORKLOADS)


def test_the_benchmark_of_shards(tree, capsys):
    require(shutil.which("weed"), "SeaweedFS is not installed")
    shards.main([str(tree), "--shards=70", "--samples=100000", "--ranks=8"])
    assert len(re.findall(r"ms each|first batch", capsys.readouterr().out)) == 5


def test_the_reference_run(tree, tmp_path, capsys):
    reference.main(
        [str(tree), "--rounds=1", "--seconds=0.01", f"--results={tmp_path}", "--backends", "native"]
    )
    assert "pytorch textbook" in capsys.readouterr().out
    assert (tmp_path / "throughput.png").exists()


def test_the_command_for_every_figure_keeps_what_worked_and_names_what_failed(tmp_path):
    folders = [f"--coco={tmp_path / 'none'}", f"--results={tmp_path}"]
    with pytest.raises(SystemExit, match="failed: annotations"):
        every_figure.main(["demo", *folders, "--only", "watching", "annotations"])
    assert "watch costs" in (tmp_path / "figures.txt").read_text()
