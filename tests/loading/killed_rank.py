"""Run under torchrun by test_resuming_anywhere.py."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import benchlib


def train(source, folder, batch_size):
    """Saves a state after each step. In the first job, a rank is killed at its second batch."""
    torch.distributed.init_process_group("gloo")
    rank, saved = torch.distributed.get_rank(), folder / "state.json"
    loader = benchlib.load(source, image_size=16, with_index=True, batch_size=batch_size, workers=0)
    if is_resumed := saved.exists():
        loader.load_state_dict(json.loads(saved.read_text()))
    torch.distributed.barrier()
    for number, (_, _, indices) in enumerate(loader):
        if (rank, number, is_resumed) == (1, 1, False):
            os.kill(os.getpid(), signal.SIGKILL)
        torch.distributed.barrier()
        (folder / f"{batch_size}-{rank}-{number}.seen").write_text(json.dumps(indices.tolist()))
        if rank == 0:
            saved.write_text(json.dumps(loader.state_dict()))
        torch.distributed.barrier()


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
