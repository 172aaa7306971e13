"""Leaks and faults. Kills and a full disk are in test_convert, test_dataloader and test_runner."""

import gc
import hashlib
import resource
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from torchvision.transforms import v2

import benchlib
from benchlib import BenchlibError
from benchlib.native.kernels import library
from benchlib.native.worker import Worker
from benchlib.results.records import CaseResult, Method
from benchlib.results.store import RunFile
from tests.support import ROOT, SMALL, all_images, eventually, require_backend

BACKENDS = ["pytorch", "hdf5", "ffcv", "dali-cpu", "native"]


def held():
    gc.collect()
    me = psutil.Process()
    return me.num_threads(), me.num_fds(), len(me.children()), me.memory_info().rss / 1e6


def assert_flat(work, times):
    for _ in range(3):
        work()
    *counts, memory_mb = held()
    for _ in range(times):
        work()
    assert eventually(lambda: all(now <= then for now, then in zip(held(), counts, strict=False)), 5), (
        held(),
        counts,
    )
    assert held()[-1] < memory_mb + 25


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hundred_early_breaks(tree, backend):
    require_backend(backend)
    with benchlib.load(tree, backend=backend, image_size=96, batch_size=4, workers=1) as loader:
        assert_flat(lambda: next(iter(loader)), 100)


# FFCV compiles for seconds per loader, and Numba never frees code, so docs/backends.md gives that limit.
@pytest.mark.parametrize(
    ("backend", "workers"), [("pytorch", 1), ("hdf5", 0), ("dali-cpu", 1), ("native", 2)]
)
def test_many_loaders_opened_and_closed(tree, backend, workers):
    require_backend(backend)

    def cycle():
        with benchlib.load(tree, backend=backend, image_size=96, batch_size=4, workers=workers) as loader:
            next(iter(loader))

    assert_flat(cycle, 30)


def test_a_native_loader_that_is_dropped_ends_its_threads(tree):
    before = set(threading.enumerate())
    next(iter(benchlib.load(tree, backend="native", recipe=SMALL, workers=2)))
    assert eventually(lambda: set(threading.enumerate()) <= before, 5)


def test_shared_memory_that_runs_out_is_an_error_that_names_it(tree):
    # A limit on file sizes fails a worker's file in /dev/shm just as a full one does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def with_no_room(picture):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        return picture.resize((64, 64))

    with pytest.raises(BenchlibError, match="/dev/shm"):
        list(benchlib.load(tree, backend="pytorch", transform=with_no_room, workers=1))


def test_two_runs_at_once_keep_their_own_results(tmp_path):
    runs = [RunFile(tmp_path, {"cpu": "x", "cores": 1}, {}, Method(1, 1, 1, 1)) for _ in range(2)]
    for number, run in enumerate(runs):
        run.save([CaseResult(f"backend {number}", {})])
    assert [benchlib.read_results(run.path)["backend"][0] for run in runs] == ["backend 0", "backend 1"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda kept: kept[:-1],
        lambda kept: hashlib.sha256(b"hello" + kept[32:]).digest() + b"hello" + kept[32:],
    ],
)
def test_damaged_machine_code_is_never_run(tmp_path, monkeypatch, damage):
    made = iter([b"\x7fELF first", b"\x7fELF second"])
    monkeypatch.setattr(library, "_compile", lambda name: next(made))
    assert library._kept_in(tmp_path, "batch") == library._kept_in(tmp_path, "batch") == b"\x7fELF first"
    (kept,) = tmp_path.glob("*.bin")
    kept.write_bytes(damage(kept.read_bytes()))
    assert library._kept_in(tmp_path, "batch") == b"\x7fELF second"


def test_a_step_is_compiled_from_its_own_modules_alone():
    of_fill, of_blur = (
        {name.partition("kernels.")[2] for name in library.modules_of(one)} for one in ("batch", "steps.blur")
    )
    assert {"jpeg.huffman", "resize_rows", "simd"} <= of_fill
    assert {"steps.blur", "pixels", "simd"} <= of_blur
    assert not {name for name in of_fill | of_blur if name.startswith("steps.")} - {"steps.blur"}
    assert "benchlib.data.extents" in library.modules_of("batch")


def test_another_step_leaves_a_steps_random_numbers_as_they_are(varied_tree):
    def images(*first):
        transform = v2.Compose([v2.Resize((16, 16)), *first, v2.ColorJitter(0.5), v2.PILToTensor()])
        with benchlib.load(varied_tree, backend="native", transform=transform, seed=0) as loader:
            assert "own code" not in str(loader.steps)
            return all_images(loader)

    assert torch.equal(images(v2.RandomVerticalFlip(0), v2.RandomInvert(0)), images())


def test_nothing_linux_only_is_needed_at_import():
    script = """
import os, pkgutil, sys, torch, torchvision
import psutil, filelock, h5py, pandas, numba, IPython, ipywidgets
for name in ("sched_getaffinity", "posix_fadvise", "POSIX_FADV_WILLNEED", "pread", "killpg"):
    delattr(os, name)
sys.modules["resource"] = sys.modules["fcntl"] = None
import benchlib
names = [found.name for found in pkgutil.walk_packages(benchlib.__path__, "benchlib.")]
print(len([__import__(name) for name in names if "ffcv" not in name and "dali" not in name]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert int(done.stdout or 0) > 100, done.stderr


def test_an_epoch_that_is_collected_on_a_worker_thread_does_not_hang_it(tree, monkeypatch):
    with benchlib.load(tree, backend="native", recipe=SMALL, batch_size=4, workers=1) as loader:
        epochs, draw, ready = [iter(loader)], Worker.draw, threading.Event()

        def draw_and_drop(*arguments):
            if started:
                ready.wait()
                epochs.clear()
            started.append(draw(*arguments))

        started = []
        monkeypatch.setattr(Worker, "draw", draw_and_drop)
        next(epochs[0])
        ready.set()
        assert eventually(lambda: len(started) > 1, 10)
        assert len(list(loader)) == 6
