"""The `spdl` backend: its pipeline, with processes as the executor of the stage that makes batches.

Its threads were slower, with Pillow and also with its own FFmpeg decoder.
"""

import weakref
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import call_in_pool, never_collect, process_pool
from benchlib.data.fetching import fetched_in_turn
from benchlib.loading.backend import Backend
from benchlib.loading.batch import Batches
from benchlib.loading.engine import Engine
from benchlib.loading.options import Options
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.setup import Setup
from benchlib.loading.workers.assemble import Assembler
from benchlib.loading.workers.loader import InProcesses, WorkerOptions, assembler_for

_AHEAD = 2


def _batch_or_error(assembler: Assembler, task: tuple[np.ndarray, np.ndarray]) -> Any:
    """Returns a batch, or the error that making it raised.

    SPDL would log an error, and go on without that batch.
    """
    torch.set_num_threads(1)
    try:
        return assembler.batch(
            *task, map(assembler.samples.image, fetched_in_turn(assembler.samples, task[0]))
        )
    except Exception as error:
        return error


class SpdlLoader(Engine):
    compiles, _transforms_targets = False, True

    def __init__(self, setup: Setup, options: Options) -> None:
        samples, settings = setup.samples, setup.settings
        super().__init__(setup)
        self._workers = max(1, settings.workers)
        self.batches_ahead, self.batches_per_cycle = _AHEAD + 2 * self._workers, self._workers
        self._assembler = assembler_for(samples, settings, InProcesses(self._workers, WorkerOptions(), False))
        self._processes: ProcessPoolExecutor | None = None

    def _executor(self) -> ProcessPoolExecutor:
        if self._processes is None:
            self._processes = process_pool(partial(_batch_or_error, self._assembler), self._workers)
            self._processes.submit(int).result()  # they must be forked before SPDL's threads start
            self._stop = weakref.finalize(self, self._processes.shutdown, cancel_futures=True)
        return self._processes

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        from spdl.pipeline import PipelineBuilder

        tasks = batches.with_seeds(self.settings.seed, epoch)
        stage = {"concurrency": self._workers, "executor": self._executor(), "output_order": "input"}
        builder = PipelineBuilder().add_source(tasks).pipe(call_in_pool, **stage)
        pipeline = builder.add_sink(_AHEAD).build(num_threads=1, max_failures=0)
        with pipeline.auto_stop():
            results = pipeline.get_iterator()
            for _ in batches:
                try:
                    result = next(results)
                except (StopIteration, RuntimeError) as error:
                    self.restart_workers()
                    raise BenchlibError(
                        f"SPDL's pipeline failed: {error!r}. A worker may have died."
                    ) from error
                if isinstance(result, Exception):
                    raise result
                yield result

    def restart_workers(self) -> None:
        if self._processes:
            self._stop()
        self._processes = None

    def _restart_after_fork(self) -> None:
        if self._processes:
            self._stop.detach()
            never_collect(self._processes)
        self._processes = None


SPDL = Backend(
    "spdl",
    SpdlLoader,
    ("files",),
    runs_own_code=True,
    reads_urls=True,
    is_usual=False,
    requires="spdl.pipeline",
    install="pip install spdl",
)
