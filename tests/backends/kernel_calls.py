"""Calls the kernel for one image, with memory that shows a stray read or write."""

import ctypes
import mmap
from functools import cache

import numpy as np
import torch

from benchlib.data.arrays import Arrays
from benchlib.data.extents import ENCODED
from benchlib.data.targets import Targets
from benchlib.loading.settings import DTYPES
from benchlib.native.jobs import Jobs
from benchlib.native.kernels import layout
from benchlib.native.kernels.library import compiled_fill
from benchlib.native.store import Store, in_memory
from benchlib.transforms.steps import shape_after
from tests.support import ROOT

GUARD = 256


def fenced(size):
    """Bytes that end where touching memory kills the process."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert (
        ctypes.CDLL(None).mprotect(*map(ctypes.c_void_p, (whole.ctypes.data + pages, mmap.PAGESIZE, 0))) == 0
    )
    return whole[pages - size : pages]


@cache
def jobs_for(recipe, augment, dtype, planar):
    samples = Arrays(ROOT, np.zeros((1, 1, 1, 3), np.uint8), Targets.of_classes([0], ["a"]))
    samples.exif = True
    return Jobs(Store(samples), [recipe.steps(augment)], (recipe.mean, recipe.std), dtype, planar)


def job_for(recipe, augment, dtype="uint8", planar=False, streams=False):
    job = jobs_for(recipe, augment, dtype, planar).records.copy()
    job["key"], job["streams"] = 7, streams
    return job


def made(
    stored, recipe, augment, sample=0, dtype="uint8", planar=False, streams=False, coding=None, thread=None
):
    """One image as (C, H, W), or the kernel's outcome. Nothing beside its memory may be written."""
    job = job_for(recipe, augment, dtype, planar, streams)
    height, width = shape_after(
        recipe.steps(augment), (0, 0) if isinstance(stored, bytes) else stored.shape[:2]
    )
    job["height"], job["width"] = height, width
    if isinstance(stored, bytes):
        held = fenced(len(stored))
        held[:] = np.frombuffer(stored, np.uint8)
        place = np.array([[layout.IN_MEMORY, held.ctypes.data, len(stored), ENCODED, 0, 0]])
    else:
        held = np.ascontiguousarray(np.moveaxis(stored, 2, 0) if coding == "planar" else stored)
        place = in_memory(held[None], np.zeros(1, np.int64), coding == "planar")
    size, samples, outcome = (
        recipe.channels * height * width * DTYPES[dtype].itemsize,
        np.array([sample]),
        np.array([64]),
    )
    first, thread = np.zeros(1, np.int64), np.array(layout.NEW_THREAD) if thread is None else thread
    while outcome[0] > 0:  # with exactly the room that it asks for, full of NaN
        room = int(outcome[0])
        out, scratch = layout.new_scratch(size + 2 * GUARD), fenced(-(-room // 64) * 64 + 2 * GUARD)
        out[:] = scratch[:] = 255
        dests = np.array([out[GUARD:].ctypes.data])
        arrays = job, place, first, samples, thread, dests, scratch[GUARD:], outcome
        addresses = [array.ctypes.data for array in arrays]
        compiled_fill()(*addresses[:4], 1, 0, *addresses[4:7], room, addresses[7])
        assert all(
            (part == 255).all() for array in (out, scratch) for part in (array[:GUARD], array[-GUARD:])
        )
    if outcome[0]:
        return int(outcome[0])
    image = torch.from_numpy(out[GUARD:-GUARD].copy()).view(DTYPES[dtype])
    return image.view(-1, height, width) if planar else image.view(height, width, -1).permute(2, 0, 1)
