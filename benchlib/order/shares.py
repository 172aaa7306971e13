"""Each rank's share of an epoch's order."""

from typing import NamedTuple

import numpy as np

from benchlib.order.sequences import Computed, Indices


class Share(NamedTuple):
    """One rank among all. With `even`, an order's first few samples repeat so that all get equally many."""

    rank: int
    world_size: int
    even: bool

    def size(self, count: int) -> int:
        """Returns how many of that many samples this rank gets."""
        if self.even:
            return -(-count // self.world_size)
        return len(range(self.rank, count, self.world_size))

    def in_turns(self, order: Indices) -> Indices:
        """Returns this rank's samples, where the ranks take one each in turn."""
        if self.world_size == 1:
            return order
        count = len(order)
        return Computed(self.size(count), lambda at: order[(self.rank + at * self.world_size) % count])

    def start_of_stretch(self, count: int) -> int:
        if self.even:
            return self.rank * self.size(count)
        return self.rank * (count // self.world_size) + min(self.rank, count % self.world_size)

    def stretch(self, order: Indices) -> Indices:
        """Returns this rank's samples as one stretch of the order, so that ranks read different chunks."""
        count, start = len(order), self.start_of_stretch(len(order))
        return Computed(self.size(count), lambda at: order[(start + at) % count])

    def by_batch(self, order: Indices, batch_size: int) -> Indices:
        """Returns this rank's samples, such that the ranks' batches joined end to end are the order again.

        The last batches have one length too, so a few samples repeat at the very end.
        """
        count, per_round = len(order), self.world_size * batch_size
        whole_rounds = count // per_round
        last_size = self.size(count) - whole_rounds * batch_size

        def at(positions: np.ndarray) -> np.ndarray:
            rounds, slots = np.divmod(positions, batch_size)
            sizes = np.where(rounds < whole_rounds, batch_size, last_size)
            return order[(rounds * per_round + self.rank * sizes + slots) % count]

        return Computed(self.size(count), at)
