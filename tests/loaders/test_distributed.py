import json
import os
import subprocess
import sys

from tests.support import COUNT, ROOT, require_backend


def test_three_ranks_share_the_samples_on_every_backend(tree, tmp_path):
    require_backend("ffcv")
    require_backend("dali")
    backends = ("pytorch", "hdf5", "ffcv", "dali-cpu")
    loaders = [
        *({"backend": name} for name in backends),
        {"backend": "hdf5", "chunk": 10, "compression": "lzf"},
    ]
    cases = [{**loader, "split": split} for loader in loaders for split in ("train", "val")]
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    # With an empty cache, the ranks also ask for each conversion together.
    environment = {**os.environ, "BENCHLIB_CACHE": str(tmp_path / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", *launch, "-m", "tests.loaders.ranks", tree, tmp_path, json.dumps(cases)]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)

    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    for case, *seen in zip(cases, *ranks, strict=True):
        samples = sorted(sample for rank in seen for sample in rank["samples"])
        if case["split"] == "val":
            assert samples == list(range(COUNT)), case
            assert [rank["batches"] for rank in seen] == [2, 2, 1], case
        else:
            assert (len(samples), set(samples)) == (24, set(range(COUNT))), case
            assert [rank["batches"] for rank in seen] == [2, 2, 2], case
