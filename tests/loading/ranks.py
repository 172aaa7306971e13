"""Run under torchrun by test_distributed.py. Each rank writes down the samples that it was given."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import benchlib
from tests.support import SMALL, epoch_of

if __name__ == "__main__":
    source, out, cases = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    dist.init_process_group("gloo")
    seen = []
    for case in cases:
        with benchlib.load(source, recipe=SMALL, batch_size=7, workers=1, **case) as loader:
            seen.append({"samples": epoch_of(loader), "batches": len(loader)})
    (out / f"{dist.get_rank()}.json").write_text(json.dumps(seen))

    path, options = out / "regression.h5", {"x": "X", "y": "Y", "batch_size": 7}
    loaders = [
        *benchlib.load_regression(path, test=path, **options),
        *benchlib.load_regression(path, test=path, sampling="histogram", pairs=20, **options),
    ]
    inputs = [[row for x, _ in loader for row in x.tolist()] for loader in loaders]
    (out / f"regression-{dist.get_rank()}.json").write_text(json.dumps(inputs))
    dist.destroy_process_group()
