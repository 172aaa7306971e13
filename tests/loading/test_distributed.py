import io
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr
from functools import partial

import numpy as np

import benchlib
from tests.regression.test_split import write
from tests.support import (
    COUNT,
    CPU_BACKENDS,
    ROOT,
    SMALL,
    epoch_of,
    on_ranks,
    require_backend,
    write_coded_tree,
)


def torchrun(ranks, tmp_path, module, *arguments):
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    # With an empty cache, the ranks also ask for each conversion together.
    environment = {**os.environ, "BENCHLIB_CACHE": str(tmp_path / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", module, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def epochs_of(source, cases):
    seen = []
    for case in cases:
        with benchlib.load(source, recipe=SMALL, batch_size=7, workers=1, **case) as loader:
            seen.append({"samples": epoch_of(loader), "batches": len(loader)})
    return seen


def test_two_ranks_repeat_nothing_where_the_samples_divide_evenly(tmp_path):
    tree = write_coded_tree(tmp_path / "tree", count=22)
    cases = [
        {"backend": name, "split": split} for name in ("pytorch", "native") for split in ("train", "all")
    ]
    for first, second in zip(*on_ranks(2, partial(epochs_of, tree, cases), tmp_path), strict=True):
        assert sorted(first["samples"] + second["samples"]) == list(range(22))
        assert first["batches"] == second["batches"] == 2


def test_three_ranks_share_the_samples_on_every_backend(tree, tmp_path):
    require_backend("ffcv")
    require_backend("dali")
    tree = shutil.copytree(tree, tmp_path / "tree")  # so that all ask for each conversion together
    loaders = [
        *({"backend": name} for name in CPU_BACKENDS),
        {"backend": "hdf5", "chunk": 10, "compression": "lzf"},
        {"backend": "native", "chunk": 10, "compression": "lzf"},
    ]
    cases = [{**loader, "split": split} for loader in loaders for split in ("train", "all")]
    for case, *seen in zip(cases, *on_ranks(3, partial(epochs_of, tree, cases), tmp_path), strict=True):
        samples = sorted(sample for rank in seen for sample in rank["samples"])
        if case["split"] == "all":
            assert samples == list(range(COUNT)), case
            assert [rank["batches"] for rank in seen] == [2, 2, 1], case
        else:
            assert (len(samples), set(samples)) == (24, set(range(COUNT))), case
            assert [rank["batches"] for rank in seen] == [2, 2, 2], case


def test_three_ranks_share_rows_and_pairs(tmp_path):
    path, other = (
        write(tmp_path / name, X=np.arange(COUNT), Y=np.arange(COUNT) ** 2) for name in ("a.h5", "b.h5")
    )
    options = {"test": other, "x": "X", "y": "Y", "seed": 0}
    of_pairs = {**options, "sampling": "histogram", "pairs": 20}

    def inputs():
        with redirect_stderr(io.StringIO()) as said:
            loaders = [
                *benchlib.load_regression(path, batch_size=7, **options),
                *benchlib.load_regression(path, batch_size=7, **of_pairs),
            ]
        rows = [[row for x, _ in loader for row in x.tolist()] for loader in loaders]
        return *rows, said.getvalue().count("are in memory")

    train, test, train_pairs, test_pairs, notes = zip(*on_ranks(3, inputs, tmp_path), strict=True)
    assert notes == (4, 0, 0)
    assert [len(rows) for rows in train] == [8] * 3
    assert {row for rows in train for row in rows} == set(range(COUNT))
    assert sorted(row for rows in test for row in rows) == list(range(COUNT))
    drawn, fixed = (next(iter(loader))[0].tolist() for loader in benchlib.load_regression(path, **of_pairs))
    assert list(train_pairs) == [[*drawn, drawn[0]][rank::3] for rank in range(3)]
    assert list(test_pairs) == [fixed[rank::3] for rank in range(3)]
