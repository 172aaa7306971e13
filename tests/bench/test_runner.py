import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import benchlib
from benchlib.bench.isolation import Isolation
from benchlib.bench.resources import Resources
from benchlib.loading.registry import BACKENDS
from benchlib.results.table import COLUMNS
from tests.support import ROOT, eventually, running


def test_a_run_verifies_times_and_stores_every_case(varied_tree, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "ffcv", replace(BACKENDS["ffcv"], requires="not_installed"))
    options = {"image_size": 32, "batch_size": 16, "workers": 1, "size": 40, "encoding": "raw"}
    table = benchlib.run(
        varied_tree,
        backend=["pytorch", "hdf5", "ffcv"],
        repeats=2,
        seconds=0.1,
        results_dir=tmp_path,
        **options,
    )

    assert table[["case", "reads", "status"]].values.tolist() == [
        ["pytorch textbook", "original files", "ok"],
        ["pytorch fast", "original files", "ok"],
        ["hdf5", "40-px raw", "ok"],
        ["ffcv", "40-px raw", "skipped"],
    ]
    assert "pip install ffcv" in table["reason"][3]
    timed = table[:3]
    assert sorted(timed["rank"]) == [1, 2, 3]
    assert not timed[list(COLUMNS)].drop(columns="read_amplification").isna().any().any()
    assert (timed["read_amplification"] > 0).tolist() == [False, False, True]
    assert ((timed["speedup_low"] <= timed["speedup"]) & (timed["speedup"] <= timed["speedup_high"])).all()
    rounds = np.array(timed["images_per_s_by_round"].tolist())
    assert timed["speedup"].tolist() == pytest.approx(np.sqrt((rounds / rounds[0]).prod(axis=1)).tolist())
    assert timed[["original_pixels", "loses"]].values.tolist()[1:] == [
        [True, ""],
        [False, "resolution, edges"],
    ]
    assert (timed["convert_s"] > 0).tolist() == [False, False, True]
    assert table["disk_bytes"][0] == sum(file.stat().st_size for file in varied_tree.glob("*/*"))

    text = Path(table.attrs["path"]).read_text()
    stored = json.loads(text)
    assert (stored["format_version"], stored["finished"]) == (1, True)
    assert stored["libraries"]["torch"] in torch.__version__
    assert stored["cases"][0]["dataset"]["fingerprint"]
    assert str(varied_tree.parent) not in text
    assert benchlib.read_results(tmp_path).equals(table)
    assert len(benchlib.plot_samples(table).images) == 3


def test_a_run_counts_what_an_hdf5_loader_reads(varied_tree, tmp_path):
    path = benchlib.convert(varied_tree, tmp_path / "a.h5", size=40, encoding="raw")
    # With no worker nothing is read ahead, so the bytes are those of the timed batches, however few.
    options = {"image_size": 32, "batch_size": 65, "workers": 0, "repeats": 1, "seconds": 0.1}
    table = benchlib.run(path, backend="hdf5", baseline=False, results_dir=tmp_path, **options)
    assert 0.9 < table["read_amplification"].item() < 1.3


def test_faulty_cases_fail_with_their_reasons_and_the_others_go_on(varied_tree, tmp_path, broken):
    reasons = {
        "raises": "ValueError: a deliberate error",
        "segfaults": "killed by SIGSEGV",
        "hangs": "no progress for 4 s",
        "labels-rolled": "wrong data",
        "wrong-later": "wrong data",  # only from the third epoch on, which the clock reaches
    }
    log = tmp_path / "log"
    options = {
        "repeats": 3,
        "seconds": 0.3,
        "timeout_s": 4,
        "results_dir": tmp_path,
        "log": str(log),
        **broken,
    }
    table = benchlib.run(varied_tree, fault=[*reasons, "none", "blurred"], **options).set_index("fault")

    for fault, reason in reasons.items():
        assert table["status"][fault] == "failed"
        assert reason in table["reason"][fault]
    assert table["rank"].isna().tolist() == table["images_per_s"].isna().tolist() == [True] * 5 + [False] * 2
    assert eventually(
        lambda: not any(running(int(pid)) for pid in Path(f"{log}.pids").read_text().split()), 5
    )

    # The sound cases were verified on all cores, and then timed on one, in processes of their own.
    timed = [line.split() for line in log.read_text().splitlines() if line.startswith(("none", "blurred"))][
        -2:
    ]
    assert len({pid for _, pid, _ in timed}) == 2
    assert {cores for _, _, cores in timed} == {"1"}
    assert table["repeats"][-2:].tolist() == [3, 3]


@pytest.mark.parametrize(
    "stop",
    [
        signal.SIGINT,
        *(pytest.param(kill, marks=pytest.mark.slow) for kill in (signal.SIGKILL, signal.SIGHUP)),
    ],
)
def test_stopping_a_run_keeps_what_is_done_and_leaves_no_process(varied_tree, tmp_path, stop, request):
    script = f"""
import signal, benchlib
from benchlib.bench import turns
from benchlib.loading.registry import BACKENDS
from tests.broken import BROKEN
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
BACKENDS["broken"] = BROKEN
turns._LEAST_BUSY = turns._ROOM = 0  # so that both cases take turns, however busy the machine is
benchlib.run({str(varied_tree)!r}, backend="broken", fault=["none", "hangs-once-timed"], image_size=32,
             workers=0, repeats=500, seconds=0.1,
             log={str(tmp_path / "log")!r}, results_dir={str(tmp_path)!r})
"""
    pids = tmp_path / "log.pids"
    run = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.PIPE, text=True)
    request.addfinalizer(run.kill)
    assert eventually(lambda: pids.exists() and pids.read_text(), 120)
    family = psutil.Process(run.pid).children(recursive=True)
    assert eventually(lambda: any(process.status() == psutil.STATUS_STOPPED for process in family))
    if stop == signal.SIGHUP:  # as when the whole job is killed: its host dies with no chance to tidy up
        family[0].kill()
    run.send_signal(stop)
    errors = run.communicate(timeout=30)[1]
    assert run.returncode != 0
    assert ("read_results" in errors) == (stop == signal.SIGINT)
    assert eventually(lambda: not any(running(process.pid) for process in family), 10)
    table = benchlib.read_results(tmp_path)
    assert (table["status"].tolist(), table.attrs["finished"]) == (["ok", "ok"], False)


def test_measure_takes_a_users_dataloader_or_any_iterable():
    data = torch.utils.data.TensorDataset(torch.zeros(50, 3), torch.zeros(50))
    table = benchlib.measure(torch.utils.data.DataLoader(data, batch_size=5), repeats=2, seconds=0.05)
    assert list(table.columns) == list(COLUMNS)
    assert table.loc[0, ["backend", "status", "workers", "batch_size", "repeats"]].tolist() == [
        "DataLoader",
        "ok",
        0,
        5,
        2,
    ]
    assert table["images_per_s"][0] > 0

    once = benchlib.measure((torch.zeros(4) for _ in range(10)), name="mine")
    assert once.loc[0, ["case", "repeats", "noisy"]].tolist() == ["mine", 1, True]
    with pytest.raises(benchlib.BenchlibError, match=r"benchlib\.run"):
        benchlib.measure("photos/")


def test_benchmarks_share_a_host_that_follows_the_callers_surroundings(tmp_path, monkeypatch):
    def surroundings():
        return os.getppid(), os.getcwd(), os.environ.get("COLOUR")

    with Isolation(30) as isolation:
        host, _, colour = isolation.call(surroundings, 1)
        sleeper = isolation.start(lambda: time.sleep(100), 1)
        assert eventually(lambda: psutil.Process(host).children())
    assert (colour, sleeper.pid) == (None, None)
    assert eventually(lambda: not psutil.Process(host).children(), 5)
    assert host not in [process.pid for process in Resources()._processes()]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "red")
    with Isolation(30) as isolation:
        assert isolation.call(surroundings, 1) == (host, str(tmp_path), "red")
