"""`run(ranks=N)`: starts torchrun on this machine, and follows what its first rank reports."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import exit_with
from benchlib.base.system import environment_for_children
from benchlib.bench.watcher import Progress, Watcher
from benchlib.loading.registry import BACKENDS, registered

_MARK = "benchlib reports: "


def launch(work: Callable[[Watcher], str | None], ranks: int, watcher: Watcher) -> str:
    """Calls `work` on each rank, and returns what rank 0 does."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        job = Path(folder, "job")
        try:
            job.write_bytes(cloudpickle.dumps((sys.path, cloudpickle.dumps((work, registered())))))
        except Exception as error:
            raise BenchlibError(f"The options cannot be sent to other processes: {error}") from error
        torchrun = [
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        command = [sys.executable, "-m", *torchrun, "-m", __name__, str(job), str(os.getpid())]
        news: dict[str, Any] = {}
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, env=environment_for_children(), text=True, **pipes) as process:
            try:
                for line in process.stdout or ():
                    if _MARK in line:
                        news |= json.loads(line.partition(_MARK)[2])
                        if "progress" in news:
                            watcher(Progress(*news.pop("progress")))
            except BaseException:
                process.terminate()
                raise
        if "result" not in news:
            log.seek(0)
            raise BenchlibError(news.get("error") or f"torchrun failed:\n{log.read()[-2000:]}")
    return str(news["result"])


def _tell(**news: Any) -> None:
    print(_MARK + json.dumps(news), flush=True)


def _serve(job: Path, caller: int) -> None:
    exit_with(caller)
    sys.path[:], pickled = cloudpickle.loads(job.read_bytes())
    work, backends = cloudpickle.loads(pickled)
    BACKENDS.update(backends)
    try:
        if result := work(lambda progress: _tell(progress=progress)):
            _tell(result=result)
    except BenchlibError as error:
        _tell(error=str(error))
        sys.exit(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
