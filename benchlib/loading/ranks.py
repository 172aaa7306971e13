"""Where this process stands among those that train together."""

import os
import re
import sys
from typing import Any

import torch
import torch.distributed as dist

from benchlib.base.limits import cores_of_job, usable_cores


def under_torchrun() -> bool:
    # Clusters set some of these names for purposes of their own, but not all three.
    return all(os.environ.get(name, "").isdigit() for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int, int]:
    """Returns them from the process group, or from torchrun for a loader that is made before there is one."""
    if has_process_group():
        return dist.get_rank(), dist.get_world_size()
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if under_torchrun() else (0, 1)


def local_rank() -> int:
    """Returns this rank's number on its machine.

    mp.spawn does not say, and numbers a machine's ranks in a row.
    """
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    # The first of srun's tasks may be the only one on its machine, and have spawned the ranks itself.
    task = os.environ.get("SLURM_LOCALID", "")
    return int(task) if task.isdigit() and int(task) else rank_and_world_size()[0]


def _number_in(name: str) -> int:
    """Returns the number that a variable starts with, as in Slurm's "8(x2)", or 0."""
    found = re.match(r"\d+", os.environ.get(name, ""))
    return int(found[0]) if found else 0


def ranks_on_this_machine() -> int:
    """Returns what the launcher says. Lightning's and mp.spawn say nothing, and start a rank for each GPU."""
    world_size = rank_and_world_size()[1]
    if world_size == 1 and "LOCAL_RANK" in os.environ:  # Lightning's, before it makes the process group
        world_size = _number_in("WORLD_SIZE") or 1
    if told := _number_in("LOCAL_WORLD_SIZE") or _number_in("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return min(told, world_size)
    if _number_in("SLURM_NTASKS") == world_size and (told := _number_in("SLURM_STEP_TASKS_PER_NODE")):
        return told
    return min(world_size, torch.cuda.device_count() or world_size)


def cores_per_rank() -> int:
    """Returns this rank's share of its job's cores. A rank that is pinned to its own cores keeps them all."""
    ranks = ranks_on_this_machine()
    return usable_cores() if ranks == 1 else max(1, min(usable_cores(), cores_of_job() // ranks))


def own_gpu() -> int:
    """Returns the GPU that `model.cuda()` uses. One of several ranks that has chosen none gets its own."""
    chosen = torch.cuda.current_device()
    return chosen if chosen or rank_and_world_size()[1] == 1 else local_rank() % torch.cuda.device_count()


def accelerators_state() -> Any:
    """Returns the state of this process's Accelerator, or None if it has none."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module and module.is_initialized() else None
