"""Orders in which a sample may come several times, since each epoch is drawn from all of them."""

from benchlib.loading.orders.order import Order
from benchlib.loading.origin import Origin
from benchlib.loading.settings import Settings
from benchlib.order.sequences import Indices


class DrawnOrder(Order):
    """The order for `sampling="balanced"` and `sampling="histogram"`."""

    def __init__(self, settings: Settings, count: int, origin: Origin) -> None:
        super().__init__(settings, count)
        self._origin = origin
        self._length, self._draw = settings.selection.draws(origin.source)

    def grow_to(self, count: int) -> None:
        super().grow_to(count)
        self._length, self._draw = self.settings.selection.draws(self._origin.source)

    def count_of_all_ranks(self) -> int:
        return self._length

    def of_all_ranks(self, epoch: int) -> Indices:
        return self._origin.as_stored(self._draw(self.settings.seed_of_order, epoch))
