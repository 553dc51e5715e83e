"""Find a target, and raise the load on it level by level."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Sequence
from urllib.parse import SplitResult

from tqdm import tqdm

from modelport.codecs import model_routes
from modelport.core.errors import ServingError, SetupError
from modelport.core.messages import Request
from modelport.system.terminal import plain
from modelport.tools import clients, inputs, v2_client
from modelport.tools.bench import load, openai
from modelport.tools.bench.load import Level
from modelport.tools.bench.target import SUCCESS, RequestOptions, RequestResult, Target
from modelport.tools.clients import GrpcClient, HttpClient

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
                target = await _grpc_target(client, model, options)
            elif url.path.endswith("/v1"):
                target = openai.target(client, model, options)
            else:
                target = await _http_target(client, model, options)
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


async def _http_target(client: HttpClient, model: str, options: RequestOptions) -> Target:
    path, requests = f"{model_routes.path_of(model)}/infer", await _requests(client, model, options)
    binary = options.encoding == "binary"
    if options.encoding is None:
        binary = await v2_client.takes_binary(client)
    prepared = [client.message("POST", path, *v2_client.body(r, binary)) for r in requests]
    messages = itertools.cycle(prepared)

    async def send() -> RequestResult:
        response = await client.send(next(messages))
        if response.status != 200:
            return RequestResult(f"HTTP {response.status}: {plain(response.body)}")
        return SUCCESS

    return Target(f"v2 over HTTP, as {'binary' if binary else 'JSON'}; {_shapes(requests)}", send)


async def _grpc_target(client: GrpcClient, model: str, options: RequestOptions) -> Target:
    requests = await _requests(client, model, options)
    head = client.head(f"{v2_client.SERVICE}ModelInfer", {})
    messages = itertools.cycle([v2_client.message(model, request) for request in requests])

    async def send() -> RequestResult:
        result = await client.send(head, next(messages))
        if result.status:
            return RequestResult(f"gRPC {result.status}: {plain(result.reason)}")
        return SUCCESS

    return Target(f"v2 over gRPC; {_shapes(requests)}", send)


async def _requests(
    client: HttpClient | GrpcClient, model: str, options: RequestOptions
) -> list[Request]:
    spec = await v2_client.describe(client, model)
    file = options.file
    return [inputs.read(file, spec)] if file else inputs.make_up(spec, options.shapes)


def _shapes(requests: list[Request]) -> str:
    return plain(", ".join(f"{t.name} {t.datatype} {list(t.shape)}" for t in requests[0].inputs))
