"""Times the stages of a pipeline apart, on one thread."""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch

from benchlib.base import progress
from benchlib.loading.transfer import each_array

# Seconds per image, by stage. Stages that cannot be told apart go under one name.
Stages = dict[str, float]

_IMAGES = 256
_PASSES = 3  # of which the fastest counts


class StageTimer:
    def __init__(self) -> None:
        self.seconds: Stages = defaultdict(float)

    def __call__(self, stage: str, work: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = work(*arguments)
        self.seconds[stage] += time.perf_counter() - began
        return result

    def transfer(self, batch: Any, between_processes: bool, device: torch.device) -> None:
        def send(tensor: torch.Tensor) -> None:
            if between_processes:
                tensor.share_memory_()
            if device.type == "cuda":
                tensor.pin_memory().to(device)

        self("transfer", each_array, send, batch)


def time_stages(one_batch: Callable[[StageTimer, np.ndarray], object], count: int, batch_size: int) -> Stages:
    """Times each stage of a pipeline.

    `one_batch` makes a batch of these indices out of `count`, and has the timer call each stage.
    """
    chosen = np.random.default_rng(0).permutation(count)[: max(_IMAGES, batch_size)]
    timers, threads = [StageTimer() for _ in range(_PASSES)], torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            for timer, indices in product(timers, np.array_split(chosen, -(-len(chosen) // batch_size))):
                progress.heartbeat()
                one_batch(timer, indices)
    finally:
        torch.set_num_threads(threads)
    return {stage: min(timer.seconds[stage] for timer in timers) / len(chosen) for stage in timers[0].seconds}
