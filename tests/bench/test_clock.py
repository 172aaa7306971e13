"""The clock's rules, on simulated loaders and simulated time."""

import subprocess
import sys

import numpy as np
import pytest

from benchlib import BenchlibError
from benchlib.bench.clock import Clock, time_batches
from benchlib.bench.counting import images_of
from benchlib.bench.resources import Resources

BATCH = np.zeros((10, 1)), np.zeros(10)


class Simulation:
    """`workers` each take `batch_s` for a batch. Also stands in for Resources."""

    def __init__(self, batch_s, *, workers=1, length=10**9, ahead=0, ready=0, compile_s=0.0, epoch_s=0.0):
        vars(self).update(locals(), time=0.0)

    def __iter__(self):
        self.time += self.epoch_s + self.compile_s
        ready, self.ready, self.compile_s = self.ready, 0, 0.0
        for number in range(self.length):
            if number >= ready and (number - ready) % self.workers == 0:
                self.time += self.batch_s
            yield BATCH

    def usage(self):
        return self.time * self.workers, self.time * self.workers, 0, 0

    def wait_until_idle(self):
        self.time += 1

    def memory_bytes(self):
        return 1

    def timing(self, seconds=2.0, loader=None, ahead=None):
        ahead = self.ahead if ahead is None else ahead
        return time_batches(
            loader or self, self, seconds=seconds, ahead=ahead, cycle=self.workers, now=lambda: self.time
        )


def rate(timing):
    return timing.images / timing.elapsed_s


def test_compilation_counts_towards_the_first_batch_only():
    timing = Simulation(0.1, compile_s=7).timing()
    assert timing.first_batch_s == pytest.approx(7.1)
    assert rate(timing) == pytest.approx(100)
    assert timing.waits_s == [0.1] * len(timing.waits_s)
    assert timing.cpu_s / timing.images == pytest.approx(0.01)


@pytest.mark.parametrize("declared", [0, 500])
def test_batches_made_before_the_clock_starts_do_not_count(declared):
    assert rate(Simulation(0.1, ready=500).timing(seconds=20, ahead=declared)) == pytest.approx(100)


@pytest.mark.parametrize("workers", [2, 7, 32])
def test_bursts_from_many_workers_do_not_bend_the_rate(workers):
    assert rate(Simulation(0.9, workers=workers, ahead=2 * workers).timing()) == pytest.approx(
        workers * 10 / 0.9
    )


def test_short_epochs_count_whole_with_their_restarts():
    assert rate(Simulation(0.1, length=7, epoch_s=0.3).timing()) == pytest.approx(70)


class SizedSimulation(Simulation):
    def __len__(self):
        return self.length


@pytest.mark.parametrize("kind", [Simulation, SizedSimulation])
@pytest.mark.parametrize(("length", "workers"), [(100, 1), (28, 1), (200, 4)])
def test_a_window_bears_its_share_of_a_restart_whether_it_meets_one_or_not(kind, length, workers):
    simulation = kind(0.1, length=length, workers=workers, ahead=2 * workers, epoch_s=2.5)
    assert rate(simulation.timing()) == pytest.approx(10 * length / (2.5 + 0.1 * length / workers))


def test_an_endless_loader_is_not_waited_for():
    endless = Simulation(0.1, epoch_s=2.5)
    assert (rate(endless.timing()), endless.time < 30) == (pytest.approx(100), True)


def test_a_slow_loader_is_bounded_by_time():
    slow = Simulation(9.0, ahead=64)
    assert rate(slow.timing()) == pytest.approx(10 / 9)
    assert slow.time < 60


def test_an_iterator_that_runs_out_is_timed_on_its_second_half():
    simulation = Simulation(0.01, length=20, ready=5)
    timing = simulation.timing(loader=iter(simulation))
    assert timing.cut_short
    assert rate(timing) == pytest.approx(1000)


def test_an_empty_loader_is_an_error():
    with pytest.raises(BenchlibError, match="no batch"):
        Simulation(0.1, length=0).timing()


def test_samples_are_counted_in_any_usual_batch():
    images = BATCH[0]
    for batch in (
        images,
        [images, 1],
        {"names": ["a"], "image": images},
        [{"data": images}],
        ([images, images], 3),
    ):
        assert images_of(batch) is images
    with pytest.raises(BenchlibError, match="holds int"):
        images_of(3)


def test_resources_include_child_processes():
    resources = Resources()
    cpu, memory = resources.usage().cpu_s, resources.memory_bytes()
    work = "import time\nheld = b'x' * 300_000_000\nwhile time.process_time() < 0.5: pass\ninput('ready\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", work], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert resources.usage().cpu_s - cpu > 0.45
        assert resources.memory_bytes() - memory > 200e6
        child.communicate(b"\n")
    assert resources.usage().cpu_s - cpu > 0.45


class ShortLastBatch(SizedSimulation):
    def __iter__(self):
        for number, batch in enumerate(super().__iter__(), 1):
            if number == self.length:
                self.time -= 0.9 * self.batch_s
                batch = batch[0][:1], batch[1][:1]
            yield batch


def test_short_windows_have_the_rate_of_the_epoch_also_across_its_short_last_batch():
    loader = ShortLastBatch(0.1, length=30, ahead=2, epoch_s=0.2)
    clock = Clock(loader, loader, ahead=2, cycle=1, now=lambda: loader.time)
    clock.start()
    clock.warm_up(0.3, loader.wait_until_idle)
    rates = [rate(clock.window(0.29)) for _ in range(25)]
    assert rates == pytest.approx([291 / 3.11] * 25, rel=0.03)
