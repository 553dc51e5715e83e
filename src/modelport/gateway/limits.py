"""A key's requests and tokens per minute, counted in this process. It has no clock.

Each limit is a bucket that holds a minute's worth, and fills evenly. A request needs something to
be left in both. Its tokens are known only afterwards, so their bucket may go below zero.
"""

import math
from collections.abc import Sequence

from modelport.codecs.openai import OpenAIError
from modelport.gateway.settings import GatewayKey

_UNITS = ("requests", "tokens")


class Buckets:
    """The token buckets of every key."""

    def __init__(self) -> None:
        self._levels: dict[str, tuple[float, list[float]]] = {}  # with the time of that reading

    def take(self, key: GatewayKey, tokens: int, now: float) -> None:
        """Admit a request and charge for it, or raise OpenAIError and charge nothing."""
        check(key, self._fill(key, now))
        self.charge(key, 1, tokens, now)

    def charge(self, key: GatewayKey, requests: int, tokens: int, now: float) -> None:
        """Charge the key, even past its limit. A negative amount is a refund."""
        levels = self._fill(key, now)
        self._levels[key.name] = now, [levels[0] - requests, levels[1] - tokens]

    def _fill(self, key: GatewayKey, now: float) -> list[float]:
        sizes = key.requests_per_minute, key.tokens_per_minute
        then, levels = self._levels.get(key.name, (now, sizes))
        minutes = (now - then) / 60
        return [min(size, at + size * minutes) for size, at in zip(sizes, levels, strict=True)]


def check(key: GatewayKey, levels: Sequence[float]) -> None:
    """Raises OpenAIError if a bucket is empty, with the time until none is."""
    sizes = key.requests_per_minute, key.tokens_per_minute
    waits = [
        (math.ceil((1 - level) * 60 / size), size, unit)
        for size, level, unit in zip(sizes, levels, _UNITS, strict=True)
        if size and level < 1
    ]
    if waits:
        seconds, size, unit = max(waits)
        raise OpenAIError(
            429,
            f"The key `{key.name}` has used its {size} {unit} per minute; try again in {seconds} s",
            b"Retry-After: %d\r\n" % seconds,
            type=unit,
            code="rate_limit_exceeded",
        )
