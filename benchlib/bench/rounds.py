"""The order in which contenders are timed, so that a drift of the machine's speed favours none."""

from collections.abc import Sequence
from typing import TypeVar

Contender = TypeVar("Contender")


def in_order_of_round(contenders: Sequence[Contender], round: int) -> Sequence[Contender]:
    """Returns the contenders in the order of that round. Every other round runs backwards."""
    return contenders[::-1] if round % 2 else contenders
