"""What a model's batches take, learned from those that it ran. It has no clock."""

from bisect import bisect_left
from collections import defaultdict, deque
from functools import partial
from typing import NamedTuple

_KEPT = 8  # batches of each band
_FORGOTTEN = 10 * 10**9  # a band that is this much older than the newest batch counts no more


class _Point(NamedTuple):
    rows: float
    mean: float
    fastest: int


class LatencyEstimator:
    """An estimate of a batch's time by its rows, in nanoseconds.

    Batches fall into bands: 1 row, 2, 3 to 4, 5 to 8, and so on. Each band's slowest batch is left
    out, so one slow batch changes no estimate.
    """

    def __init__(self) -> None:
        self._bands = defaultdict[int, deque[tuple[int, int, int]]](partial(deque, maxlen=_KEPT))
        self._points: list[_Point] | None = []
        self._stale = False
        self.longest = 0  # no batch that is still kept took longer
        self.learned = 0  # when the newest batch ended

    def learn(self, rows: int, took: int, now: int) -> None:
        if self._stale:
            self._stale = False
            if 2 * took < self.estimate(rows):
                self._bands.clear()
        self._bands[(rows - 1).bit_length()].append((took, rows, now))
        self._points, self.learned, self.longest = None, now, max(self.longest, took)

    def mark_stale(self) -> None:
        """If the next batch is far quicker than expected, all that came before is forgotten."""
        self._stale = True

    def slowest(self) -> float:
        """Of the sizes that were seen; 0 while nothing is known."""
        return max([point.mean for point in self._curve()], default=0)

    def fastest(self) -> int:
        """The quickest of the recent batches, of any size."""
        return min([point.fastest for point in self._curve()], default=0)

    def estimate(self, rows: int) -> int:
        """0 while nothing is known.

        Up to twice the largest batch so far is expected to follow the trend, so that larger
        batches get tried. Beyond that, time is taken to grow with the rows.
        """
        points = self._curve()
        if not points:
            return 0
        at = bisect_left(points, (rows,))
        if at == 0:
            return int(points[0].mean)
        high = points[min(at, len(points) - 1)]
        low = points[max(0, min(at, len(points) - 1) - 1)]
        slope = 0 if low is high else (high.mean - low.mean) / (high.rows - low.rows)
        if rows <= high.rows:
            return int(high.mean - slope * (high.rows - rows))
        near = min(rows, 2 * high.rows)
        return int((high.mean + max(0, slope) * (near - high.rows)) * rows / near)

    def _curve(self) -> list[_Point]:
        if self._points is None:
            self._points = []
            self.longest = max([max(batches)[0] for batches in self._bands.values()], default=0)
            for _, batches in sorted(self._bands.items()):
                if self.learned - batches[-1][2] > _FORGOTTEN and len(self._bands) > 1:
                    continue
                if kept := sorted(batches)[:-1]:
                    times, rows, _ = zip(*kept, strict=True)
                    point = _Point(sum(rows) / len(kept), sum(times) / len(kept), times[0])
                    self._points.append(point)
        return self._points
