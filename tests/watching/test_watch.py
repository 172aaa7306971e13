"""`watch`, on loaders that are built to have a fault. They sleep or spin, so no speed is judged."""

import json
import os
import pickle
import socket
import threading
import time
from itertools import pairwise

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from torch.utils.data import DataLoader

import benchlib
from benchlib import BenchlibError
from benchlib.base.limits import usable_cores
from benchlib.watching.causes import cause_of
from benchlib.watching.evidence import Evidence
from benchlib.watching.record import STEADY, STEP, Record, Span
from tests.support import on_ranks, require_disk


class Slow(torch.utils.data.Dataset):
    def __init__(self, work, length=10_000):
        self.work, self.length = work, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.work(index)
        return index


def spin(index):
    began = time.thread_time()
    while time.thread_time() - began < 0.02:
        pass


def report_after(loader, seconds=1.2):
    watched, began = benchlib.watch(loader), None
    for _ in watched:
        began = began or time.perf_counter()
        time.sleep(0.001)
        if time.perf_counter() - began > seconds:
            break
    return watched.report()


@pytest.fixture
def spend(monkeypatch):
    """Moves a clock of the test's own."""
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    return lambda seconds: clock.__setitem__(0, clock[0] + seconds)


@pytest.fixture
def scripted(spend):
    """Three epochs of 100 steps of 10 ms, each after a wait of 5 ms, with a start, turns and one stall."""

    class Loader:
        epoch = 0

        def __iter__(self):
            spend(0.5 if self.epoch else 2)
            for number in range(100):
                spend(3 if (self.epoch, number) == (1, 40) else 0.005 * bool(number))
                yield number

    watched = benchlib.watch(Loader())
    for watched.epoch in range(3):
        for _ in watched:
            spend(0.01)
        spend(1)  # validation, which is neither a wait nor a step
    return watched.report()


def test_the_same_objects_and_attributes_pass_through(tree):
    batches = [object(), {"a": 1}, None]
    watched = benchlib.watch(batches)
    assert [*map(id, watched), len(watched)] == [*map(id, batches), 3]
    stream = benchlib.watch(iter(batches))
    assert ([next(stream), *stream], list(stream), stream.report().batches) == (batches, [], 3)
    with benchlib.watch(loader := benchlib.load(tree, image_size=8)) as watched:
        watched.set_epoch(3)
        assert (watched.classes, watched.state_dict()) == (loader.classes, loader.state_dict())


def test_lightning_trains_with_it_and_saves_the_loaders_state(tree, tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return (batch[0] * self.weight).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    watched = benchlib.watch(benchlib.load(tree, image_size=8, batch_size=8))
    trainer = lightning.Trainer(max_steps=4, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(Model(), watched)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    (state,) = torch.load(tmp_path / "a.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    assert (watched.report().batches, state["epoch"], state["batches"]) == (4, 1, 1)


def test_the_share_of_waiting_agrees_with_a_stopwatch():
    watched, step_s = benchlib.watch(DataLoader(Slow(lambda _: time.sleep(0.02), 30), num_workers=2)), 0
    began = time.perf_counter()
    for _ in range(2):
        for _ in watched:
            step_began = time.perf_counter()
            time.sleep(0.005)
            step_s += time.perf_counter() - step_began
    outside = 1 - step_s / (time.perf_counter() - began)
    assert watched.report().waiting == pytest.approx(outside, abs=0.03)


def test_the_kinds_of_wait_are_told_apart(scripted):
    wanted = {"start-up": 2, "turn of an epoch": 1, "steady waiting": 296 * 0.005, "stalls": 3}
    assert scripted.seconds == pytest.approx(wanted)
    assert (scripted.batches, scripted.step_s) == (300, pytest.approx(0.01))
    assert scripted.metrics()["data/waiting"] == pytest.approx(7.48 / 10.48)
    assert "The longest was 3 s, at batch 40 of epoch 1." in repr(scripted)
    assert "would save 1.48 s, or 14% of the time" in repr(scripted)


def test_a_burst_from_many_workers_is_no_stall(spend):
    class Bursts:
        num_workers = 32

        def __iter__(self):
            return (spend(0 if number % 32 else 1) for number in range(320))

    watched = benchlib.watch(Bursts())
    list(watched)
    assert (watched.report().seconds["stalls"], watched.report().seconds["steady waiting"]) == (0, 9)


def test_the_plot_has_every_second(scripted):
    ax = scripted.plot()
    areas = [
        ((one.values - one.baseline) * np.diff(one.edges)).sum() for one in (p.get_data() for p in ax.patches)
    ]
    assert areas == pytest.approx([4.48, 1, 2, 3])
    assert "71%" in ax.get_title("left")


def test_the_trace_has_each_span_and_replaces_only_a_trace(scripted, tmp_path):
    for _ in range(2):
        scripted.save_trace(tmp_path / "trace.json")
    spans = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert sum(span["name"] == "step" for span in spans) == 300
    assert sum(span["dur"] for span in spans) == pytest.approx(10.48e6, abs=1000)
    assert all(one["ts"] + one["dur"] <= later["ts"] for one, later in pairwise(spans))
    (tmp_path / "labels.json").write_text("{}")
    with pytest.raises(BenchlibError, match="overwrite=True"):
        scripted.save_trace(tmp_path / "labels.json")
    assert (tmp_path / "labels.json").read_text() == "{}"


def test_memory_does_not_grow_over_days():
    record, sizes = Record(), []
    for number, seconds in enumerate(np.random.default_rng(0).exponential(3, 120_000).tolist()):
        record.add(Span(seconds, 6.0 * number, STEADY if number % 2 else STEP, 0, number % 100))
        if number in (30_000, 119_999):
            sizes.append(len(pickle.dumps(record)))
    assert sizes[1] < 1.01 * sizes[0]
    assert sum(record.timeline.bins[STEADY]) == pytest.approx(record.seconds[STEADY])


def test_a_loader_that_keeps_up_has_no_cause(spend):
    watched = benchlib.watch(range(50))
    assert "not had a batch" in repr(watched.report())
    for _ in watched:
        spend(0.01)
    assert (watched.report().waiting, watched.report().cause) == (0, None)


def test_the_main_thread_is_named():
    assert report_after(DataLoader(Slow(spin))).cause == "the main thread"


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_busy_cores_are_named():
    loader = DataLoader(Slow(spin), batch_size=4, num_workers=usable_cores() + 1)
    assert report_after(loader, 2).cause == "busy cores"


def test_idle_workers_are_named():
    assert report_after(DataLoader(Slow(lambda _: time.sleep(0.04)), num_workers=2)).cause == "idle workers"


def test_too_few_workers_are_named():
    """From given evidence, since other tests may keep the cores busy."""
    evidence = Evidence(cores=8, seconds=10, batches=100, worker_cpu_s=19, busy_core_s=25, wait_s=5)
    assert cause_of(evidence, workers=2, is_remote=False).name == "too few workers"


def test_a_slow_disk_is_named(tmp_path):
    require_disk(tmp_path)
    with (tmp_path / "data").open("wb+") as file:
        file.write(os.urandom(1 << 18))
        file.flush()
        os.fsync(file.fileno())

        def read(index):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.pread(file.fileno(), 1 << 18, 0)
            time.sleep(0.04)

        report = report_after(DataLoader(Slow(read), num_workers=1))
    assert (report.cause, "a disk delivers" in repr(report)) == ("storage", True)


def test_a_slow_server_is_named():
    def serve():
        with server.accept()[0] as connection:
            while connection.recv(1):
                time.sleep(0.04)
                connection.send(b"x")

    def fetch(index):
        if not connections:
            connections.append(socket.create_connection(server.getsockname()))
        connections[0].send(b"x")
        connections[0].recv(1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        connections = []
        threading.Thread(target=serve, daemon=True).start()
        report = report_after(DataLoader(Slow(fetch), num_workers=1))
    assert (report.cause, "the network" in repr(report)) == ("storage", True)


def train_with_a_slow_rank():
    is_slow = torch.distributed.get_rank() == 1
    watched = benchlib.watch(time.sleep(0.05 * is_slow) for _ in range(10))
    for _ in watched:
        time.sleep(0.005)
        torch.distributed.all_reduce(torch.zeros(1))
    report = watched.report(all_ranks=True)
    return [report.cause, report.slow_rank, report.table["batches"].tolist(), len(watched.report().table)]


def test_one_slow_rank_is_named_on_every_rank(tmp_path):
    assert on_ranks(2, train_with_a_slow_rank, tmp_path) == [["one slow rank", 1, [10, 10], 1]] * 2


def watch_before_accelerate():
    from accelerate import Accelerator

    accelerator, loader = Accelerator(cpu=True), DataLoader(range(8))
    with pytest.raises(BenchlibError, match="Every rank would get all samples"):
        iter(accelerator.prepare(benchlib.watch(loader)))
    return [int(batch) for batch in benchlib.watch(accelerator.prepare(loader))]


def test_a_dataloader_that_a_framework_would_not_share_out_is_refused(tmp_path):
    def on_rank():
        rank = str(torch.distributed.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        return watch_before_accelerate()

    assert on_ranks(2, on_rank, tmp_path) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_the_measured_step_goes_to_diagnose():
    watched = benchlib.watch([torch.zeros(4)] * 5)
    with pytest.raises(BenchlibError, match="No step has been measured"):
        watched.report().diagnose()
    for _ in watched:
        time.sleep(0.01)
    report = watched.report()
    assert report.diagnose(repeats=1, seconds=0.01).step == f"{report.step_s:.3g} s"


def test_the_live_line_is_one_output_in_jupyter():
    code = "import time, benchlib\nfor _ in benchlib.watch(range(3)): time.sleep(0.6)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    (output,) = NotebookClient(notebook).execute().cells[0].outputs
    assert output["data"]["text/plain"].endswith("over 3 batches")


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [(3, {}, "cannot be watched"), ("photos/", {}, "is no loader"), ([], {"live": True}, "needs Jupyter")],
)
def test_bad_arguments(given, options, message):
    with pytest.raises(BenchlibError, match=message):
        benchlib.watch(given, **options)
