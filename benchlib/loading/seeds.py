"""The seed of a loader that was given none, and how ranks come to have the same."""

from collections import Counter
from dataclasses import dataclass

import torch
import torch.distributed as dist

from benchlib.base.errors import BenchlibError, check_int
from benchlib.loading.ranks import has_process_group

BATCH_TRANSFORM, MIXING, TARGETS, WORKERS, SAMPLER = 3, 4, 5, 7, 8  # tell the seeds of an epoch apart
_ORDER_WITHOUT_A_GROUP = 0
_agreements = Counter[tuple[int, str]]()  # so far, by the process group and the kind of loader


def drawn_seed(generator: torch.Generator | None = None) -> int:
    """Returns a seed from `generator`, or from torch's own, so that `torch.manual_seed` decides it."""
    device = generator.device if generator else "cpu"
    return int(torch.randint(1 << 48, (), generator=generator, device=device))


def _seed_of_rank_0(own: int, kind: str) -> int:
    """Returns rank 0's seed, from the group's store. Unlike a broadcast, that never holds rank 0 up."""
    counted = id(dist.group.WORLD), kind
    _agreements[counted] += 1
    store, key = dist.distributed_c10d._get_default_store(), f"benchlib/{kind}/{_agreements[counted]}"
    if dist.get_rank() == 0:
        store.set(key, str(own))
        return own
    try:
        return int(store.get(key))
    except RuntimeError as error:
        raise BenchlibError(
            "Rank 0 has not started this loader, so the ranks cannot agree on its order. Make the same "
            "loaders on every rank, or give a seed."
        ) from error


@dataclass
class Seeds:
    """What a loader's order and augmentation follow from, together with the epoch."""

    seed: int
    is_given: bool
    order_seed: int | None = None  # where the order has one of its own
    is_settled: bool = False
    order_version: int | None = None  # that of a loaded state

    @classmethod
    def of(cls, seed: int | None, generator: torch.Generator | None = None) -> "Seeds":
        if generator is not None and (seed is not None or not isinstance(generator, torch.Generator)):
            raise BenchlibError("generator is not valid. Give a torch.Generator, and no seed beside it.")
        if seed is None:
            return cls(drawn_seed(generator), is_given=False)
        return cls(check_int("seed", seed, 0), is_given=True, is_settled=True)

    @property
    def of_order(self) -> int:
        return self.seed if self.order_seed is None else self.order_seed

    def agree(self, kind: str, world_size: int) -> None:
        """Makes the order the same on all ranks. Their loaders of one `kind` pair off as they are started."""
        if self.is_settled:
            return
        if has_process_group():
            self.seed, self.order_seed, self.is_settled = _seed_of_rank_0(self.seed, kind), None, True
        elif world_size > 1:
            self.order_seed = _ORDER_WITHOUT_A_GROUP
