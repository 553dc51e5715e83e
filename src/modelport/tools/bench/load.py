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
_MAX_OPEN = 10_000
_MAX_FAILURES = 20  # different ones
_BUSY, _BEHIND_MS = 0.9, 10


@dataclass(frozen=True)
class Level:
    """The measurements at one level of load. Its fields are those of the JSON report."""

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


class _Recorder:
    def __init__(self, target: Target) -> None:
        self._send = target.send
        self._latencies: list[float] = []
        self._first_tokens: list[float] = []
        self._tokens = 0
        self.errors = Counter[str]()
        self.began, self._cpu = perf_counter(), time.process_time()

    async def send(self, start: float) -> bool:
        try:
            result = await self._send()
        except ConnectionError as error:
            result = RequestResult(f"the server {error}")
        if result.failure:
            known = result.failure in self.errors or len(self.errors) < _MAX_FAILURES
            self.errors[result.failure if known else "others"] += 1
            return False
        self._latencies.append(perf_counter() - start)
        self._tokens += result.tokens
        if result.first_token:
            self._first_tokens.append(result.first_token - start)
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
            percentiles(self._latencies),
            percentiles(self._first_tokens),
            round(self._tokens / seconds, 3) if self._tokens else None,
            dict(self.errors.most_common()),
            round(cpu, 2),
            behind or cpu >= _BUSY,
        )


async def closed_loop(target: Target, concurrency: int, seconds: float) -> Level:
    """Measure with clients that each send again on a response. Open requests are waited for."""
    recorder = _Recorder(target)

    async def call() -> None:
        await recorder.send(perf_counter())
        while (now := perf_counter()) < recorder.began + seconds:
            await recorder.send(now)

    await asyncio.gather(*(call() for _ in range(concurrency)))
    return recorder.level(concurrency, None, behind=False)


async def open_loop(target: Target, rate: float, seconds: float) -> Level:
    """Measure with requests at random times. Latency counts from when each was due.

    So a stall counts against every request that it holds up: there is no coordinated omission.
    """
    recorder, rng = _Recorder(target), random.Random(0)
    lags, running, unsent = [0.0], set[asyncio.Task[bool]](), 0
    async with asyncio.TaskGroup() as group:
        left, due = max(1, round(rate * seconds)), recorder.began
        while left:  # the times of a Poisson process that is known to have so many events
            due += (recorder.began + seconds - due) * (1 - rng.random() ** (1 / left))
            left -= 1
            if (early := due - perf_counter()) > 0 or not left % 64:
                await asyncio.sleep(max(early, 0.001) if early > 0 else 0)
            now = perf_counter()
            lags.append(now - due)
            if now > recorder.began + 2 * seconds + 1:
                unsent += left + 1
                break
            if len(running) >= _MAX_OPEN:
                unsent += 1
                continue
            running.add(task := group.create_task(recorder.send(min(now, due + _TIMER))))
            task.add_done_callback(running.discard)
        await asyncio.sleep(recorder.began + seconds - perf_counter())
    if unsent:
        recorder.errors[f"not sent: the client was far behind, or {_MAX_OPEN} were open"] = unsent
    return recorder.level(None, rate, behind=bool(np.percentile(lags, 90) * 1000 > _BEHIND_MS))


def percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = np.percentile(seconds, list(PERCENTILES.values()), method="inverted_cdf") * 1000
    return {name: round(float(value), 4) for name, value in zip(PERCENTILES, values, strict=True)}
