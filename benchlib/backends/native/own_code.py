"""What a worker process does for a transform with code of the user's own: compiled steps, then that code."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from benchlib.backends.native.jobs import Jobs
from benchlib.backends.native.store import Store, in_memory
from benchlib.backends.native.worker import Part, Worker
from benchlib.loading.workers.assemble import Assembler
from benchlib.order.epoch import sample_seeds
from benchlib.recipes.steps import Steps


class OwnCodeWorker:
    def __init__(self, assembler: Assembler, steps: Steps, seed: int) -> None:
        self._assembler, self._steps, self._seed = assembler, steps, seed
        self._opened: tuple[int, Store, Jobs, Worker] | None = None
        assembler.samples.close()  # the processes that are about to start must not inherit an open file

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def _pictures(self, part: Part, epoch: int) -> Iterator[Image.Image]:
        samples = self._assembler.samples
        if not self._opened or self._opened[0] != os.getpid():
            store, plain = Store(samples), ((0.0,) * 3, (1.0,) * 3)
            self._opened = (
                os.getpid(),
                store,
                Jobs(store, [self._steps], plain, any_shape=True),
                Worker(store),
            )
        job, worker = self._opened[2].for_epoch(self._seed, epoch), self._opened[3]
        for slot in range(len(part.indices)):
            picture = Image.fromarray(worker.pixels(job, part(slice(slot, slot + 1))))
            yield picture.convert("L") if samples.channels == 1 else picture

    def batch(self, indices: np.ndarray, draws: np.ndarray, epoch: int, rows: Any) -> tuple[Any, Any]:
        """`rows` are the stored pixels and whether they are planar, if they have been read already."""
        places = rows and in_memory(rows[0], np.arange(len(indices)), rows[1])
        pictures = self._pictures(Part(indices, draws, places, []), epoch)
        return self._assembler.batch(indices, sample_seeds(draws, self._seed, epoch), pictures)

    def __del__(self) -> None:
        if self._opened:
            self._opened[1].close()
