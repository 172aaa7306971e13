"""What resizing, cropping, padding and mirroring have done along one axis of an image."""

from typing import NamedTuple


class Span(NamedTuple):
    """`length` stored pixels from `start` are resized to `resized`. The other fields count in those.

    The result has the `size` pixels from `first` on, before any mirroring. Those from `low` up to `high` are
    the image's, and the rest is padding.
    """

    start: int
    length: int
    resized: int
    first: int
    size: int
    low: int
    high: int
    is_mirrored: bool = False

    @classmethod
    def whole(cls, length: int) -> "Span":
        return cls(0, length, length, 0, length, 0, length)

    @property
    def is_resized(self) -> bool:
        return self.length != self.resized

    @property
    def shown(self) -> int:
        """How many of the result's pixels are no padding."""
        return max(0, self.high - self.low)

    @property
    def padding(self) -> tuple[int, int]:
        """The result's pixels before the image's, and after them."""
        before, after = self.low - self.first, self.first + self.size - self.high
        return (after, before) if self.is_mirrored else (before, after)

    def window(self, offset: int, size: int) -> "Span":
        """Returns the span of `size` pixels from `offset`, which may reach past either end."""
        first = self.first + (self.size - offset - size if self.is_mirrored else offset)
        return self._replace(
            first=first, size=size, low=max(self.low, first), high=min(self.high, first + size)
        )

    def mirrored(self) -> "Span":
        return self._replace(is_mirrored=not self.is_mirrored)

    def resized_to(self, size: int) -> "Span":
        """Returns the span resized. It must have been neither resized nor padded before."""
        return Span(self.start + self.low, self.shown, size, 0, size, 0, size, self.is_mirrored)
