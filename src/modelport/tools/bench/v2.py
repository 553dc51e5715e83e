"""A model on any server of the Open Inference Protocol."""

import itertools

from modelport.codecs import model_routes
from modelport.core.messages import Request
from modelport.system.terminal import plain
from modelport.tools import inputs, v2_client
from modelport.tools.bench.target import SUCCESS, RequestOptions, RequestResult, Target
from modelport.tools.clients import GrpcClient, HttpClient


async def over_http(client: HttpClient, model: str, options: RequestOptions) -> Target:
    path, requests = f"{model_routes.path_of(model)}/infer", await _requests(client, model, options)
    binary = options.encoding == "binary"
    if options.encoding is None:
        binary = await v2_client.takes_binary(client)
    messages = itertools.cycle(
        [client.message("POST", path, *v2_client.body(r, binary)) for r in requests]
    )

    async def send() -> RequestResult:
        response = await client.send(next(messages))
        if response.status != 200:
            return RequestResult(f"HTTP {response.status}: {plain(response.body)}")
        return SUCCESS

    return Target(f"v2 over HTTP, as {'binary' if binary else 'JSON'}; {_shapes(requests)}", send)


async def over_grpc(client: GrpcClient, model: str, options: RequestOptions) -> Target:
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
    return (
        [inputs.read(options.file, spec)] if options.file else inputs.make_up(spec, options.shapes)
    )


def _shapes(requests: list[Request]) -> str:
    return plain(", ".join(f"{t.name} {t.datatype} {list(t.shape)}" for t in requests[0].inputs))
