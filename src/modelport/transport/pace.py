"""Tell a caller that is slow from one that has stalled. It has no clock."""

MIN_RATE = 512  # bytes a second, of a request that has begun
WHOLE = 1 << 40  # what a completed request counts as, in bytes


class StallDetector:
    __slots__ = ("_mark", "_since")

    def __init__(self) -> None:
        self._since: float | None = None
        self._mark = 0

    def has_stalled(self, count: int | None, least: float, now: float, timeout: float) -> bool:
        """Whether `count` has changed by less than `least` for so long. None owes nothing."""
        if count is None:
            self._since = None
            return False
        if self._since is None or abs(count - self._mark) >= least:
            self._since, self._mark = now, count
        return now - self._since >= timeout


def too_slow(timeout: float) -> str:
    return (
        f"the request came at under {MIN_RATE} bytes a second for {timeout:g} s (--stall-timeout)"
    )


NOT_READ = "A caller has stopped reading its answer, and is cut off (--stall-timeout)"
