"""Cases that take turns. Loaders here burn CPU time or sleep, so that no speed of the machine is judged."""

import json
import pickle
import shutil
import time
from pathlib import Path

import numpy as np

import benchlib
from benchlib.bench import turns
from benchlib.bench.runner import Request
from benchlib.bench.stopwatch import Stopwatch
from benchlib.data.decoding.decode import to_array
from benchlib.results import summary
from tests.support import put


def paced(samples, settings, batches, epoch, waits):
    for indices in batches:
        pictures = [to_array(settings.transform(samples.image(index))) for index in indices]
        if waits:
            time.sleep(0.05)
        yield np.moveaxis(np.stack(pictures), 3, 1), samples.labels[indices]


def test_a_stopwatch_leaves_out_the_time_that_its_process_was_stopped(tmp_path):
    owner = Stopwatch(str(put(tmp_path / "stopped", bytes(8))))
    other = pickle.loads(pickle.dumps(owner))
    began = other.now()
    owner.was_stopped(1000)
    assert -1000 <= other.now() - began < -990


def stored_cases(table):
    return json.loads(Path(table.attrs["path"]).read_text())["cases"]


OPTIONS = {"split": "all", "image_size": 16, "batch_size": 26, "workers": 0, "repeats": 2, "seconds": 0.35}


def test_a_loader_that_mostly_waits_gains_nothing_while_others_run(varied_tree, tmp_path, register):
    register("paced", paced, options=["waits"])
    table = benchlib.run(varied_tree, backend="paced", waits=[False, True], results_dir=tmp_path, **OPTIONS)
    _, waiting = stored_cases(table)
    assert len({repeat["pid"] for repeat in waiting["repeats"]}) == 2
    assert table["images_per_s_high"][1] <= 26 / 0.05
    assert [block[0] for repeat in waiting["repeats"] for block in repeat["blocks"]] == [0, 2]


def test_cases_that_do_not_fit_beside_the_others_get_fresh_processes(varied_tree, tmp_path, monkeypatch):
    free = iter([np.array([9e9, 0]), np.array([1e9, 0])])
    monkeypatch.setattr(turns, "_free_bytes", lambda: next(free, np.array([1e9, 0])))
    monkeypatch.setattr(turns, "_LEAST_BUSY", 0)
    table = benchlib.run(varied_tree, backend="pytorch", results_dir=tmp_path, **OPTIONS)
    assert [len({repeat["pid"] for repeat in case["repeats"]}) for case in stored_cases(table)] == [1, 2]
    assert table["speedup_low"][1] < table["speedup"][1] < table["speedup_high"][1]
    assert 0.8 < table["peak_memory_mb"][0] / table["peak_memory_mb"][1] < 1.25


def test_a_run_scans_its_source_once_and_converts_only_its_sample(varied_tree, tmp_path):
    source = shutil.copytree(varied_tree, tmp_path / "tree")

    def add_a_bad_file(progress):  # which a second scan would find
        put(source / "class9" / "late.jpg", b"not an image")

    options = {"image_size": 16, "workers": 1, "encoding": [None, "raw"], "size": 20}
    request = Request(
        source, "native", repeats=1, seconds=0.02, results_dir=tmp_path, options=options, sample=40
    )
    table = request.measure(add_a_bad_file)
    assert table[["status", "samples_used", "dataset_samples"]].values.tolist() == [["ok", 40, 130]] * 2
    assert [row["samples"] for row in benchlib.list_cache().iloc if row["source"] == str(source)] == [40]
    assert any("40 of the 130" in sentence for sentence in summary.conclusion(table))
