"""A user's `sampler` or `batch_sampler`: its order for each epoch, and how an epoch of it is resumed."""

import base64
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils import data

from benchlib.base.errors import BenchlibError
from benchlib.base.randomness import seeded

_FROM_TORCHS_GENERATOR = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    tuple,
    range,
)


class EpochTeller:
    """Calls an object's `set_epoch` for each epoch, until the user is seen to do that themselves."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._told, self._numbers = owner, 0, self._whole_numbers(owner)
        self._is_ours = hasattr(owner, "set_epoch") and not getattr(owner, "epoch", 0)

    @staticmethod
    def _whole_numbers(owner: Any) -> dict[str, int]:
        found = {**getattr(owner, "__dict__", {}), "epoch": getattr(owner, "epoch", None)}
        return {name: int(value) for name, value in found.items() if isinstance(value, Integral)}

    def tell(self, epoch: int) -> None:
        self._is_ours = self._is_ours and self._whole_numbers(self._owner) == self._numbers
        if self._is_ours and (epoch or self._told):
            self._owner.set_epoch(epoch)
            self._told, self._numbers = epoch, self._whole_numbers(self._owner)


def _packed(numbers: Any) -> str:
    return base64.b64encode(zlib.compress(np.asarray(numbers, "<i8").tobytes(), 1)).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8")


@dataclass
class Drawn:
    """One epoch of a sampler."""

    epoch: int
    keys: Any  # what it gave: an array of indices, or a list of anything else that a Dataset takes
    sizes: np.ndarray | None  # of its batches, if it makes them itself

    @cached_property
    def as_state(self) -> dict[str, str]:
        return {"order": _packed(self.keys), **({} if self.sizes is None else {"sizes": _packed(self.sizes)})}


class OwnSampler:
    """The user's sampler or batch_sampler, which is iterated once for each epoch, as by a DataLoader."""

    def __init__(self, sampler: Any, makes_batches: bool) -> None:
        self.sampler, self.makes_batches = sampler, makes_batches
        self._inner = getattr(sampler, "sampler", sampler) if makes_batches else sampler
        self._teller = EpochTeller(sampler if hasattr(sampler, "set_epoch") else self._inner)
        self.latest: Drawn | None = None
        self._is_spent = False

    @property
    def shards_by_itself(self) -> bool:
        return isinstance(self._inner, data.DistributedSampler)

    def length(self, is_running: bool) -> int:
        """Returns how many indices or batches the epoch under way has, or else the next."""
        if self.latest is None or (self._is_spent and not is_running):
            return len(self.sampler)
        return len(self.latest.keys if self.latest.sizes is None else self.latest.sizes)

    def draw(self, epoch: int, seed: int) -> Drawn:
        if self.latest and self.latest.epoch == epoch and not self._is_spent:
            return self.latest
        self._teller.tell(epoch)
        with seeded(seed):
            given = [*map(list, self.sampler)] if self.makes_batches else list(self.sampler)
        keys: Any = [*chain(*given)] if self.makes_batches else given
        with suppress(ValueError, TypeError):
            if (numbers := np.asarray(keys)).ndim == 1 and (numbers.dtype.kind in "iu" or not keys):
                keys = numbers.astype(np.int64)
        sizes = np.array([*map(len, given)], np.int64) if self.makes_batches else None
        self.latest, self._is_spent = Drawn(epoch, keys, sizes), False
        return self.latest

    def spend(self) -> None:
        """Notes that the latest draw is being delivered, so that the next epoch asks the sampler anew."""
        self._is_spent = True

    def state(self, epoch: int) -> dict[str, str]:
        """Returns the epoch's order, unless its seed gives that again."""
        is_plain = type(self._inner) in _FROM_TORCHS_GENERATOR and not getattr(self._inner, "generator", None)
        is_plain = is_plain and (self._inner is self.sampler or type(self.sampler) is data.BatchSampler)
        if (
            is_plain
            or self.latest is None
            or self.latest.epoch != epoch
            or isinstance(self.latest.keys, list)
        ):
            return {}
        return self.latest.as_state

    def restore(self, epoch: int, state: Mapping[str, Any]) -> None:
        try:
            sizes = _unpacked(state["sizes"]) if self.makes_batches else None
            self.latest, self._is_spent = Drawn(epoch, _unpacked(state["order"]), sizes), False
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise BenchlibError("This state is damaged. Start an epoch afresh with set_epoch.") from error
