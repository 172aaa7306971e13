"""Keeps the ranks of one benchmark in step, through torch.distributed's store."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain, count, repeat
from typing import Any

import torch.distributed as dist

from benchlib.base import progress
from benchlib.base.errors import BenchlibError, Unavailable
from benchlib.bench.isolation import JobFailed
from benchlib.loading.ranks import local_rank, under_torchrun
from benchlib.results.records import Repeat

_PATIENCE = timedelta(days=2)  # a conversion can take hours, and torchrun ends all ranks if one dies
_runs = count()


@dataclass(frozen=True)
class RankBarrier:
    """Where the ranks' timing jobs, each in a process of its own, wait for each other."""

    prefix: str
    rank: int
    size: int

    def key(self, point: str, rank: int) -> str:
        return f"{self.prefix}/{point}/{rank}"

    def wait_for_all(self, point: str, meanwhile: Iterable[Any] | None = None) -> None:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PATIENCE)
        store.set(self.key(point, self.rank), "")
        busy = chain.from_iterable(repeat(meanwhile)) if meanwhile else None
        while not store.check([self.key(point, rank) for rank in range(self.size)]):
            progress.heartbeat()
            next(busy) if busy else time.sleep(0.002)


class Team:
    """A process that works alone. `Ranks` is the same for several."""

    rank, local_rank, size = 0, 0, 1

    def barrier(self) -> RankBarrier | None:
        return None

    def each(self, work: Callable[[], Any], barrier: RankBarrier | None = None) -> list[Any]:
        """Returns what `work` gave on every rank, which must be JSON.

        If it failed on one, it fails on all.
        """
        return [work()]

    def first(self, work: Callable[[], Any]) -> Any:
        """Returns what `work` gave on rank 0, where alone it runs."""
        return self.each(work if self.rank == 0 else lambda: None)[0]

    def leave(self) -> None:
        """Ends the teamwork."""


class Ranks(Team):
    def __init__(self) -> None:
        if not under_torchrun():
            raise BenchlibError(
                "ranks='torchrun' needs torchrun to start the program. Or give a number of ranks."
            )
        self._store, self.rank, self.size = next(dist.rendezvous("env://", timeout=_PATIENCE))
        self.local_rank, self._turns = local_rank(), count()
        self._prefix = f"benchlib/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"

    def barrier(self) -> RankBarrier:
        return RankBarrier(f"{self._prefix}/{next(self._turns)}", self.rank, self.size)

    def each(self, work: Callable[[], Any], barrier: RankBarrier | None = None) -> list[Any]:
        try:
            outcome = ["done", work()]
        except (JobFailed, Unavailable) as error:
            outcome = ["skipped" if isinstance(error, Unavailable) else "failed", str(error)]
        for point in ("ready", "done") if barrier else ():  # so that none waits for a job that has crashed
            self._store.set(barrier.key(point, self.rank), "")  # type: ignore[union-attr]
        turn = self.barrier()
        self._store.set(turn.key("outcome", self.rank), json.dumps(outcome))
        outcomes = [json.loads(self._store.get(turn.key("outcome", rank))) for rank in range(self.size)]
        for rank, (status, value) in enumerate(outcomes):
            if status != "done":
                raise (Unavailable if status == "skipped" else JobFailed)(f"rank {rank}: {value}")
        return [value for _, value in outcomes]

    def leave(self) -> None:
        last = self.barrier()
        self._store.set(last.key("left", self.rank), "")
        if self.rank == 0:  # which may host the store
            self._store.wait([last.key("left", rank) for rank in range(self.size)])


def _first_epoch_of_all(epochs: list[dict[str, float]]) -> dict[str, float]:
    total = {name: sum(epoch[name] for epoch in epochs) for name in epochs[0]}
    return total | {"elapsed_s": total["images"] / sum(e["images"] / e["elapsed_s"] for e in epochs)}


def together(repeats: Sequence[Repeat]) -> Repeat:
    """Joins the repeats of all ranks into one, whose rate is the sum of theirs."""
    if len(repeats) == 1:
        return repeats[0]
    images = sum(repeat.images for repeat in repeats)
    elapsed_s = images / sum(repeat.images_per_s for repeat in repeats)

    def of_all(combine: Callable[[list[Any]], Any], *names: str) -> dict[str, Any]:
        values = {name: [getattr(repeat, name) for repeat in repeats] for name in names}
        return {name: None if None in each else combine(each) for name, each in values.items()}

    return replace(
        repeats[0],
        images=images,
        elapsed_s=elapsed_s,
        # All wait for the rank that is fed worst.
        step_s=repeats[0].step_s and elapsed_s * min((r.step_s or 0) / r.elapsed_s for r in repeats),
        waits_s=[wait for repeat in repeats for wait in repeat.waits_s],
        decoded=dict(sum((Counter(repeat.decoded) for repeat in repeats), Counter[str]())),
        ranks=[{"images": repeat.images, "elapsed_s": repeat.elapsed_s} for repeat in repeats],
        **of_all(sum, "peak_memory_bytes", "cpu_s", "other_cpu_s", "read_bytes", "storage_bytes"),
        **of_all(sum, "requests", "remote_bytes"),
        **of_all(_first_epoch_of_all, "first_epoch"),
        **of_all(max, "setup_s", "first_batch_s"),
    )
