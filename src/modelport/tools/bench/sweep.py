"""Find a target, and raise the load on it level by level."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from urllib.parse import SplitResult

from tqdm import tqdm

from modelport.core.errors import ServingError, SetupError
from modelport.tools import clients
from modelport.tools.bench import load, openai, v2
from modelport.tools.bench.load import Level
from modelport.tools.bench.target import RequestOptions, Target

_DOUBLING = [2**n for n in range(10)]  # up to 512 clients
_GAIN = 1.05


@contextlib.asynccontextmanager
async def open_target(
    url: SplitResult, model: str, options: RequestOptions, headers: clients.Headers, seconds: float
) -> AsyncIterator[Target]:
    """Connect to a model, and check that one request succeeds. Raises SetupError."""
    with contextlib.closing(clients.connect(url, headers, seconds)) as client:
        try:
            if isinstance(client, clients.GrpcClient):
                target = await v2.over_grpc(client, model, options)
            elif url.path.endswith("/v1"):
                target = openai.target(client, model, options)
            else:
                target = await v2.over_http(client, model, options)
            failure = (await target.send()).failure
        except (ConnectionError, ServingError) as error:
            raise SetupError(f"{url.geturl()} {error}") from None
        if failure:
            hint = "" if options.file else "\nIts inputs were made up; see --input and --shape"
            raise SetupError(f"the first request failed: {failure}{hint}")
        yield target


async def levels(
    target: Target,
    seconds: float,
    warmup: float,
    concurrencies: Sequence[int],
    rates: Sequence[float],
) -> AsyncIterator[Level]:
    """Run each level. By default the clients double, until that has twice gained nothing."""
    for rate in rates:
        async with progress(f"{rate:g} a second", warmup + seconds):
            if warmup:
                await load.open_loop(target, rate, warmup)
            level = await load.open_loop(target, rate, seconds)
        yield level
    best, flat, searching = 0.0, 0, not (concurrencies or rates)
    for count in _DOUBLING if searching else concurrencies:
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
    """Show a progress bar, if there is a terminal."""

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
