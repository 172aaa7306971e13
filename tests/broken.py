"""Loaders with one deliberate fault each, chosen by the option `fault`."""

import ctypes
import os
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import benchlib
from benchlib.backends.pytorch import PytorchLoader, PytorchOptions
from benchlib.loading.backend import Backend
from benchlib.loading.options import Options
from benchlib.loading.orders.order import Order
from benchlib.order.sequences import listed


@dataclass(frozen=True)
class BrokenOptions(Options):
    fault: str = "none"
    log: str | None = None


BROKEN = Backend("broken", "tests.broken:BrokenLoader", ("files",), BrokenOptions)

_IMAGE_FAULTS = {
    "bgr": lambda images: images.flip(1),
    "mirrored": lambda images: images.flip(3),
    "transposed": lambda images: images.transpose(2, 3),
    "black": torch.zeros_like,
    "brighter": lambda images: images + 0.1 if images.is_floating_point() else images + 6,
    "cropped": lambda images: images[..., 1:],
    "nan": lambda images: images * float("nan"),
    "blurred": lambda images: torch.nn.functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False),
}


class BrokenOrder(Order):
    def of_all_ranks(self, epoch):
        order = listed(super().of_all_ranks(0 if self.fault == "same-every-epoch" else epoch))
        if self.fault == "unshuffled":
            return np.sort(order)
        if self.fault == "small-buffer":
            return np.concatenate(
                [np.random.default_rng(epoch).permutation(p) for p in np.array_split(np.sort(order), 8)]
            )
        if self.fault == "always-shuffled":
            return np.random.default_rng(epoch).permutation(order)
        if self.fault == "repeats-within-class":  # the labels alone cannot show this one
            return np.where(order == listed(self.indices)[1], listed(self.indices)[0], order)
        return order


class BrokenLoader(PytorchLoader):
    def __init__(self, setup, options):
        fault, log = options.fault, options.log
        self.fault, self.log, self.buffer = fault, log, None
        if fault == "no-augmentation":
            setup = setup.with_settings(augment=False)
        super().__init__(setup, PytorchOptions(variant="textbook"))
        self.order = BrokenOrder(self.settings, len(self.samples))
        self.order.fault = fault
        if log:
            with open(log, "a") as file:
                print(fault, os.getpid(), len(os.sched_getaffinity(0)), file=file)

    def _batches(self, batches, epoch):
        fault = self.fault
        if fault == "drops-last":
            batches = replace(batches, numbers=batches.numbers[:-1])
        if fault == "pads-last":
            padded = [np.resize(batch, self.settings.batch_size) for batch in batches]
            batches = replace(batches, indices_of=padded.__getitem__)
        for images, labels in super()._batches(batches, epoch):
            self._misbehave(epoch)
            labels = torch.as_tensor(labels)
            images = _IMAGE_FAULTS.get(fault, lambda same: same)(images)
            if fault == "labels-rolled" or (fault == "training-labels-rolled" and self.settings.augment):
                images = images.roll(1, 0)
            if fault == "labels-shifted" or (fault == "wrong-later" and epoch > 1):
                labels = labels + 1
            if fault == "int32-labels":
                labels = labels.int()
            if fault == "reuses-buffer":
                self.buffer = images if self.buffer is None else self.buffer
                images = self.buffer[: len(images)].copy_(images)
            yield images, labels

    def _has_been_timed(self):
        return benchlib.read_results(Path(self.log).parent)["repeats"].min() > 0

    def _misbehave(self, epoch):
        if self.fault == "raises":
            raise ValueError("a deliberate error")
        if self.fault == "segfaults":
            ctypes.string_at(0)
        if self.fault == "hangs" or (self.fault == "hangs-once-timed" and self._has_been_timed()):
            helper = subprocess.Popen(["sleep", "100"])
            Path(f"{self.log}.pids").write_text(f"{os.getpid()} {helper.pid}")
            time.sleep(100)
