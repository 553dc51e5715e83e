"""Counts of values, by the bounds that they fall under."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any


class Histogram:
    """A count of values for each upper bound, and their sum."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is for all above
        self.total: Any = 0  # an int for as long as the values are

    def observe(self, value: Any) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    @property
    def count(self) -> int:
        return sum(self.counts)
