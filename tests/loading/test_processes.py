"""Workers that start afresh, and loaders that live through a fork."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

import benchlib
from benchlib import BenchlibError
from benchlib.loading.registry import choose_backend
from tests.support import (
    CPU_BACKENDS,
    ROOT,
    SMALL,
    epoch_of,
    eventually,
    in_fresh_process,
    require_backend,
    running,
)


def python(script, *arguments):
    """As a notebook runs it: in a main module that has no file."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_notebooks_transform_reaches_spawned_workers_and_its_dataset_is_explained(tree):
    script = """
        import sys, torch, benchlib

        class Shrink:
            def __call__(self, picture): return picture.resize((5, 5))
            def __len__(self): return 4
            def __getitem__(self, index): return torch.zeros(2)

        hooks = {"transform": Shrink(), "target_transform": lambda label: label + 10}
        with benchlib.load(sys.argv[1], start_method="spawn", workers=1, **hooks) as loader:
            ((images, labels),) = loader
        print(tuple(images.shape), int(labels.max()))
        own = torch.utils.data.DataLoader(Shrink(), num_workers=1, multiprocessing_context="forkserver")
        try:
            benchlib.measure(own)
        except benchlib.BenchlibError as error:
            print(error)
    """
    assert re.match(
        r"\(23, 3, 5, 5\) 12\n.*forkserver.*dataset.*Shrink is defined in a notebook", python(script, tree)
    )


def test_a_transform_that_cannot_be_pickled_is_named_before_any_worker_starts(tree):
    lock = threading.Lock()
    with pytest.raises(BenchlibError, match=r"The transform cannot be sent.*lock"):
        benchlib.load(tree, transform=lambda picture: lock and picture, start_method="spawn", workers=1)


def test_workers_under_forkserver_end_when_their_owner_is_killed(tree):
    script = """
        import os, sys, psutil, benchlib
        loader = benchlib.load(sys.argv[1], backend="pytorch", start_method="forkserver", workers=1)
        next(iter(loader))
        print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
        os._exit(0)
    """
    children = [int(pid) for pid in python(script, tree).split()]
    assert len(children) > 1
    assert eventually(lambda: not any(map(running, children)))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_loader_that_was_used_before_a_fork_works_on_both_sides(tree, tmp_path, backend):
    def outcome(work):
        try:
            return str(work())
        except BenchlibError as error:
            return str(error)

    def fork_in_an_epoch():
        torch.set_num_threads(1)  # PyTorch's own threads survive no fork
        loader = benchlib.load(tree, backend=backend, recipe=SMALL, batch_size=4, workers=2)
        begun = iter(loader)
        next(begun)
        if not (child := os.fork()):
            signal.alarm(30)
            outcomes = [outcome(lambda: next(begun)), outcome(lambda: len(set(epoch_of(loader))))]
            (tmp_path / "child").write_text("\n".join(outcomes))
            loader.close()
            os._exit(0)
        return os.waitpid(child, 0)[1], len(list(begun)), len(set(epoch_of(loader)))

    require_backend(backend)
    assert in_fresh_process(fork_in_an_epoch) == (0, 5, 23)
    old_epoch, new_epoch = (tmp_path / "child").read_text().splitlines()
    assert "before a fork" in old_epoch
    assert "by spawn" in new_epoch if backend == "ffcv" else new_epoch == "23"


def test_loaders_that_are_made_before_the_process_group_share_the_samples(tree, tmp_path):
    script = """
        import json, os, sys, h5py, numpy, benchlib, torch.distributed as dist
        from tests.support import SMALL
        from tests.support import epoch_of

        with h5py.File(path := f"{sys.argv[2]}/a.h5", "w") as file:
            file["X"] = numpy.arange(23)
        rank = int(not os.fork())
        options = {"recipe": SMALL, "batch_size": 4, "workers": 0, "split": "all"}
        loaders = [benchlib.load(sys.argv[1], backend=name, **options) for name in ("native", "pytorch")]
        rows = benchlib.load_regression(path, x="X", y="X")
        sampler = benchlib.RegressionSampler(numpy.arange(23), split="test")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
        seen = [len(loaders[0]), *map(epoch_of, loaders), list(sampler), len(next(iter(rows))[0])]
        open(f"{sys.argv[2]}/{rank}.json", "w").write(json.dumps(seen))
        dist.barrier()
        os._exit(0)
    """
    python(script, tree, tmp_path)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert seen == [[3, *[list(range(rank, 23, 2))] * 3, 12] for rank in range(2)]


def test_importing_ffcv_keeps_torchs_threads_and_compiles_nothing():
    def import_ffcv():
        torch.set_num_threads(3)
        choose_backend("ffcv", "files", {}).loader_class()
        from ffcv.fields.rgb_image import IMAGE_MODES

        return torch.get_num_threads(), type(IMAGE_MODES).__name__

    require_backend("ffcv")
    assert in_fresh_process(import_ffcv) == (3, "dict")
