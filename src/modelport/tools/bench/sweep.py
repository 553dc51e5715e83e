"""Find a target, and raise the load on it level by level."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Sequence
from urllib.parse import SplitResult

from tqdm import tqdm

from modelport.core.errors import ServingError, SetupError
from modelport.tools import clients
from modelport.tools.bench import load, openai, v2
from modelport.tools.bench.load import Level
from modelport.tools.bench.target import RequestOptions, Target

_MOST_CALLERS = 512
_GAIN = 1.05


@contextlib.asynccontextmanager
async def reach(
    url: SplitResult, model: str, wishes: RequestOptions, headers: clients.Headers, seconds: float
) -> AsyncIterator[Target]:
    """It has answered one request well. Raises SetupError."""
    with contextlib.closing(clients.connect(url, headers, seconds)) as client:
        try:
            if isinstance(client, clients.GrpcClient):
                target = await v2.over_grpc(client, model, wishes)
            elif url.path.endswith("/v1"):
                target = openai.target(client, model, wishes)
            else:
                target = await v2.over_http(client, model, wishes)
            failure = (await target.ask()).failure
        except (ConnectionError, ServingError) as error:
            raise SetupError(f"{url.geturl()} {error}") from None
        if failure:
            hint = "" if wishes.file else "\nIts inputs were made up; see --input and --shape"
            raise SetupError(f"the first request failed: {failure}{hint}")
        yield target


async def levels(
    target: Target, seconds: float, warmup: float, callers: Sequence[int], rates: Sequence[float]
) -> AsyncIterator[Level]:
    """With neither `callers` nor `rates`, callers double until that has twice gained nothing."""
    for rate in rates:
        async with progress(f"{rate:g} a second", warmup + seconds):
            if warmup:
                await load.open_loop(target, rate, warmup)
            level = await load.open_loop(target, rate, seconds)
        yield level
    best, flat, searching = 0.0, 0, not (callers or rates)
    for count in [2**n for n in range(int(math.log2(_MOST_CALLERS)) + 1)] if searching else callers:
        async with progress(f"{count} at once", warmup + seconds):
            if warmup:
                await load.closed_loop(target, count, warmup)
            level = await load.closed_loop(target, count, seconds)
        yield level
        best, flat = max(best, level.rate), 0 if level.rate > _GAIN * best else flat + 1
        if searching and (flat == 2 or level.errors):
            return


@contextlib.asynccontextmanager
async def progress(what: str, seconds: float) -> AsyncIterator[None]:
    """On a terminal."""

    async def advance() -> None:
        while True:
            await asyncio.sleep(0.25)
            bar.update(min(0.25, seconds - bar.n))

    form = "{desc} {percentage:3.0f}%|{bar:30}|"
    with tqdm(desc=what, total=seconds, leave=False, disable=None, bar_format=form) as bar:
        task = asyncio.create_task(advance())
        try:
            yield
        finally:
            task.cancel()
