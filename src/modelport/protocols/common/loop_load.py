"""Notice when large bodies would keep the event loop busy. It has no clock."""

_SHARE = 1 / 3  # of the loop's time, which parsing may take in the long run
_BURST = 0.1  # seconds of parsing beyond that share, after which the load is high


class LoopLoad:
    """A leaky bucket of the seconds that large bodies take to parse, wherever that is done."""

    def __init__(self) -> None:
        self._level = self._updated = self._seconds_per_byte = 0.0

    def learn(self, size: int, seconds: float) -> None:
        self._seconds_per_byte = seconds / size

    def add(self, size: int, now: float) -> bool:
        """Count a body, and return whether the load is high."""
        drained = (now - self._updated) * _SHARE
        level, self._updated = max(0.0, self._level - drained), now
        self._level = min(level + size * self._seconds_per_byte, 2 * _BURST)
        return level > _BURST
