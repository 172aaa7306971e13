"""Where this process stands among those that train together."""

import inspect
import os
import sys

import torch
import torch.distributed as dist

from benchlib.limits import usable_cores


def under_torchrun() -> bool:
    # Clusters set some of these names for purposes of their own, but not all three.
    return all(os.environ.get(name, "").isdigit() for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def _from_torchrun(name: str, default: int) -> int:
    return int(os.environ.get(name, default)) if under_torchrun() else default


def rank_and_world_size() -> tuple[int, int]:
    """From the process group, or from torchrun for a loader that is made before there is one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return _from_torchrun("RANK", 0), _from_torchrun("WORLD_SIZE", 1)


def sharded_by_caller() -> bool:
    """Whether Accelerate is asking a sampler. It shards whatever it gets, and cannot be told not to."""
    frame = inspect.currentframe() if "accelerate.data_loader" in sys.modules else None
    while frame and frame.f_globals.get("__name__") != "accelerate.data_loader":
        frame = frame.f_back
    return frame is not None


def local_rank() -> int:
    """As the launcher says. mp.spawn says nothing, and numbers a machine's ranks in a row."""
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    # The first of srun's tasks may be the only one on its machine, and have spawned the ranks itself.
    task = os.environ.get("SLURM_LOCALID", "")
    return int(task) if task.isdigit() and int(task) else rank_and_world_size()[0]


def cores_per_rank() -> int:
    return max(1, usable_cores() // _from_torchrun("LOCAL_WORLD_SIZE", 1))


def own_gpu() -> int:
    """The GPU that the program chose, or else the local rank's."""
    return torch.cuda.current_device() or local_rank() % torch.cuda.device_count()
