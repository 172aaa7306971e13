"""Workers that start afresh, and loaders that live through a fork."""

import re
import subprocess
import sys
import textwrap
import threading

import pytest

import benchlib
from benchlib import BenchlibError
from tests.support import ROOT, eventually, running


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
        with benchlib.load(sys.argv[1], backend="pytorch", start_method="spawn", workers=1, **hooks) as loader:
            ((images, labels),) = loader
        print(tuple(images.shape), int(labels.max()))
        try:
            benchlib.measure(torch.utils.data.DataLoader(Shrink(), num_workers=1, multiprocessing_context="forkserver"))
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
