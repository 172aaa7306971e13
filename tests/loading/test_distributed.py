import json
import os
import subprocess
import sys

import numpy as np

import benchlib
from tests.regression.test_split import write
from tests.support import COUNT, ROOT, require_backend, write_coded_tree


def torchrun(ranks, tmp_path, module, *arguments):
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    # With an empty cache, the ranks also ask for each conversion together.
    environment = {**os.environ, "BENCHLIB_CACHE": str(tmp_path / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", module, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def launch(ranks, tree, tmp_path, cases):
    regression = write(tmp_path / "regression.h5", X=np.arange(COUNT), Y=np.arange(COUNT) ** 2)
    return torchrun(ranks, tmp_path, "tests.loading.ranks", tree, tmp_path, json.dumps(cases)), regression


def test_two_ranks_repeat_nothing_where_the_samples_divide_evenly(tmp_path):
    cases = [
        {"backend": name, "split": split} for name in ("pytorch", "native") for split in ("train", "val")
    ]
    launch(2, write_coded_tree(tmp_path / "tree", count=22), tmp_path, cases)
    for first, second in zip(
        *(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)), strict=True
    ):
        assert sorted(first["samples"] + second["samples"]) == list(range(22))
        assert first["batches"] == second["batches"] == 2


def test_three_ranks_share_the_samples_on_every_backend(tree, tmp_path):
    require_backend("ffcv")
    require_backend("dali")
    backends = ("pytorch", "hdf5", "ffcv", "dali-cpu", "native")
    loaders = [
        *({"backend": name} for name in backends),
        {"backend": "hdf5", "chunk": 10, "compression": "lzf"},
        {"backend": "native", "chunk": 10, "compression": "lzf"},
    ]
    cases = [{**loader, "split": split} for loader in loaders for split in ("train", "val")]
    done, regression = launch(3, tree, tmp_path, cases)
    assert done.stderr.count("are in memory") == 4  # once for each loader, and not for each rank
    by_rank = [json.loads((tmp_path / f"regression-{rank}.json").read_text()) for rank in range(3)]
    train, test, train_pairs, test_pairs = zip(*by_rank, strict=True)
    assert ([len(rows) for rows in train], {row for rows in train for row in rows}) == (
        [8] * 3,
        set(range(COUNT)),
    )
    assert sorted(row for rows in test for row in rows) == list(range(COUNT))
    alone = benchlib.load_regression(
        regression, test=regression, x="X", y="Y", sampling="histogram", pairs=20
    )
    drawn, fixed = (next(iter(loader))[0].tolist() for loader in alone)
    assert list(train_pairs) == [[*drawn, drawn[0]][rank::3] for rank in range(3)]
    assert list(test_pairs) == [fixed[rank::3] for rank in range(3)]

    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    for case, *seen in zip(cases, *ranks, strict=True):
        samples = sorted(sample for rank in seen for sample in rank["samples"])
        if case["split"] == "val":
            assert samples == list(range(COUNT)), case
            assert [rank["batches"] for rank in seen] == [2, 2, 1], case
        else:
            assert (len(samples), set(samples)) == (24, set(range(COUNT))), case
            assert [rank["batches"] for rank in seen] == [2, 2, 2], case
