import os
import subprocess
import sys
import time

import pytest

import benchlib
from benchlib.bench.team import together
from benchlib.results.records import Repeat
from tests.advice.test_diagnose import plainly
from tests.support import ROOT

PLUGIN = """
import benchlib
from tests.bench.test_ranks import uneven

benchlib.register_backend("uneven", uneven, options=["crash"])
"""


def uneven(samples, settings, batches, epoch, crash):
    for batch in plainly(samples, settings, batches, epoch):
        if os.environ["RANK"] == "1":
            assert not crash, "rank 1 gives up"
            time.sleep(0.1)
        yield batch


def check_ranks(table, count):
    sound, crashed = table.iloc
    assert (sound["ranks"], sound["slowest_rank"]) == (count, 1)
    assert sound["images_per_s_slowest_rank"] <= 80  # it sleeps 0.1 s for 8 images
    assert sound["images_per_s"] == pytest.approx(sum(sound["images_per_s_by_rank"]))
    assert crashed["status"] == "failed"
    assert crashed["reason"].startswith("rank 1: AssertionError: rank 1 gives up")


def test_two_ranks_are_each_reported_and_fail_together(varied_tree, tmp_path, register):
    register("uneven", uneven, options=["crash"])
    options = {"repeats": 1, "seconds": 0.3, "image_size": 16, "batch_size": 8, "workers": 0}
    table = benchlib.run(
        varied_tree, backend="uneven", crash=[False, True], ranks=2, results_dir=tmp_path, **options
    )
    check_ranks(table, 2)


@pytest.mark.slow
def test_the_command_under_torchrun_reports_once(varied_tree, tmp_path):
    (tmp_path / "uneven.py").write_text(PLUGIN)
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    flags = "--plugin uneven --backend uneven --crash false,true --baseline false --repeats 1 --seconds 0.3"
    flags += " --image-size 16 --batch-size 8 --workers 0"
    command = [sys.executable, "-m", *torchrun, "-m", "benchlib", "bench", varied_tree, *flags.split()]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert done.stdout.count("total of 3 ranks") == 1, done.stderr
    assert len(list(tmp_path.glob("results/local/*/*.json"))) == 1
    check_ranks(benchlib.read_results(tmp_path / "results"), 3)


def test_the_total_is_the_sum_of_the_ranks_rates():
    same = {
        "waits_s": [0.1],
        "first_batch_s": 1,
        "peak_memory_bytes": 1,
        "cpu_s": 1,
        "decoded": {"pillow": 2},
    }
    total = together([Repeat(100, 1, step_s=0.9, **same), Repeat(60, 3, step_s=1.5, **same)])
    assert total.images_per_s == pytest.approx(120)
    assert (total.step_s / total.elapsed_s, total.cpu_s, total.decoded) == (0.5, 2, {"pillow": 4})


def test_torchrun_as_ranks_needs_torchrun(tree):
    with pytest.raises(benchlib.BenchlibError, match="needs torchrun"):
        benchlib.run(tree, ranks="torchrun")
