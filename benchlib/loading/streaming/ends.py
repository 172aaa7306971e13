"""Lets ranks whose shards differ in length end an epoch together."""

import time

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from benchlib.base.errors import BenchlibError
from benchlib.base.stopping import check_not_stopped
from benchlib.loading.ranks import has_process_group

_POLL_S = 0.05


class CommonEnd:
    """How many batches the longest rank has, through the process group's store.

    A collective would have to come in the same order as the training's own, which another thread cannot
    ensure. `key` stands for all that decides those numbers, so an earlier pass's entries are still true.
    """

    def __init__(self, key: str, rank: int, world_size: int) -> None:
        if not has_process_group():
            raise BenchlibError(
                "Ranks that stream shards need a process group, so that they can end an epoch together. "
                "Call init_process_group first, or give stream=False."
            )
        self._store = dist.PrefixStore(f"benchlib/{key}", dist.distributed_c10d._get_default_store())
        self._rank, self._world_size, self._most = rank, world_size, 0

    def _exchange(self, expected: str, wanted: int) -> None:
        self._most = int(self._store.compare_set("most", expected, str(wanted)))

    def has_at_least(self, batches: int) -> None:
        """Tells the others that this rank has that many."""
        while self._most < batches:
            self._exchange(str(self._most) if self._most else "", batches)

    def has_ended(self) -> None:
        """Tells the others that this rank has no more."""
        if self._store.add(f"ended/{self._rank}", 1) == 1:
            self._store.add("ended", 1)

    def any_has(self, batches: int) -> bool:
        """Waits until another rank has that many, or all have ended with fewer."""
        deadline = time.monotonic() + default_pg_timeout.total_seconds()
        while self._most < batches:
            all_ended = self._store.add("ended", 0) >= self._world_size
            self._most = int(self._store.get("most")) if self._store.check(["most"]) else 0
            if all_ended or self._most >= batches:
                break
            if time.monotonic() > deadline:
                raise BenchlibError(
                    "Other ranks have not gone on with this epoch. Iterate the loader on all of them."
                )
            check_not_stopped()
            time.sleep(_POLL_S)
        return self._most >= batches
