"""Put one level of load on a target, and measure it."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from modelport.tools.bench.target import RequestResult, Target

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}

_TIMER = 0.002  # how late the loop's timers may be on an idle machine, which is not held against it
_MOST_OPEN = 10_000
_MOST_FAILURES = 20  # different ones
_BUSY, _BEHIND_MS = 0.9, 10


@dataclass(frozen=True)
class Level:
    """Its fields are those of the JSON report."""

    concurrency: int | None
    offered_rate: float | None
    seconds: float
    requests: int  # that succeeded
    rate: float
    latency_ms: dict[str, float] | None
    first_token_ms: dict[str, float] | None
    tokens_per_second: float | None
    errors: dict[str, int]
    client_cpu: float  # in cores; it can use one
    client_limited: bool


class _Tally:
    def __init__(self, target: Target) -> None:
        self._ask = target.ask
        self._latencies: list[float] = []
        self._first_tokens: list[float] = []
        self._tokens = 0
        self.errors = Counter[str]()
        self.began, self._cpu = perf_counter(), time.process_time()

    async def ask(self, start: float) -> bool:
        try:
            answer = await self._ask()
        except ConnectionError as error:
            answer = RequestResult(f"the server {error}")
        if answer.failure:
            known = answer.failure in self.errors or len(self.errors) < _MOST_FAILURES
            self.errors[answer.failure if known else "others"] += 1
            return False
        self._latencies.append(perf_counter() - start)
        self._tokens += answer.tokens
        if answer.first_token:
            self._first_tokens.append(answer.first_token - start)
        return True

    def level(self, concurrency: int | None, rate: float | None, behind: bool) -> Level:
        seconds = perf_counter() - self.began
        cpu = (time.process_time() - self._cpu) / seconds
        return Level(
            concurrency,
            rate,
            round(seconds, 3),
            len(self._latencies),
            round(len(self._latencies) / seconds, 3),
            spread(self._latencies),
            spread(self._first_tokens),
            round(self._tokens / seconds, 3) if self._tokens else None,
            dict(self.errors.most_common()),
            round(cpu, 2),
            behind or cpu >= _BUSY,
        )


async def closed_loop(target: Target, concurrency: int, seconds: float) -> Level:
    """Each caller asks again as soon as it is answered. What has begun is waited for."""
    tally = _Tally(target)

    async def call() -> None:
        await tally.ask(perf_counter())
        while (now := perf_counter()) < tally.began + seconds:
            await tally.ask(now)

    await asyncio.gather(*(call() for _ in range(concurrency)))
    return tally.level(concurrency, None, behind=False)


async def open_loop(target: Target, rate: float, seconds: float) -> Level:
    """Requests come at random times, whatever is answered. Latency counts from when each was due.

    So a stall counts against every request that it holds up: there is no coordinated omission.
    """
    tally, chance = _Tally(target), random.Random(0)
    lags, running, unsent = [0.0], set[asyncio.Task[bool]](), 0
    async with asyncio.TaskGroup() as group:
        left, due = max(1, round(rate * seconds)), tally.began
        while left:  # the times of a Poisson process that is known to have so many events
            due += (tally.began + seconds - due) * (1 - chance.random() ** (1 / left))
            left -= 1
            if (early := due - perf_counter()) > 0 or not left % 64:
                await asyncio.sleep(max(early, 0.001) if early > 0 else 0)
            now = perf_counter()
            lags.append(now - due)
            if now > tally.began + 2 * seconds + 1:
                unsent += left + 1
                break
            if len(running) >= _MOST_OPEN:
                unsent += 1
                continue
            running.add(task := group.create_task(tally.ask(min(now, due + _TIMER))))
            task.add_done_callback(running.discard)
        await asyncio.sleep(tally.began + seconds - perf_counter())
    if unsent:
        tally.errors[f"not sent: the client was far behind, or {_MOST_OPEN} were open"] = unsent
    return tally.level(None, rate, behind=bool(np.percentile(lags, 90) * 1000 > _BEHIND_MS))


def spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = np.percentile(seconds, list(PERCENTILES.values()), method="inverted_cdf") * 1000
    return {name: round(float(value), 4) for name, value in zip(PERCENTILES, values, strict=True)}
