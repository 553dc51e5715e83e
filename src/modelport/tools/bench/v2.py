"""A model on any server of the Open Inference Protocol."""

import itertools

from modelport.codecs import model_routes
from modelport.core.messages import Request
from modelport.system.terminal import plain
from modelport.tools import inputs, v2_client
from modelport.tools.bench.target import WELL, RequestOptions, RequestResult, Target
from modelport.tools.clients import GrpcClient, HttpClient


async def over_http(client: HttpClient, model: str, wishes: RequestOptions) -> Target:
    path, requests = f"{model_routes.path_of(model)}/infer", await _requests(client, model, wishes)
    binary = wishes.encoding == "binary"
    if wishes.encoding is None:
        binary = await v2_client.takes_binary(client)
    messages = itertools.cycle(
        [client.message("POST", path, *v2_client.body(r, binary)) for r in requests]
    )

    async def ask() -> RequestResult:
        reply = await client.send(next(messages))
        return (
            WELL
            if reply.status == 200
            else RequestResult(f"HTTP {reply.status}: {plain(reply.body)}")
        )

    return Target(f"v2 over HTTP, as {'binary' if binary else 'JSON'}; {_about(requests)}", ask)


async def over_grpc(client: GrpcClient, model: str, wishes: RequestOptions) -> Target:
    requests = await _requests(client, model, wishes)
    head = client.head(f"{v2_client.SERVICE}ModelInfer", {})
    messages = itertools.cycle([v2_client.message(model, request) for request in requests])

    async def ask() -> RequestResult:
        outcome = await client.send(head, next(messages))
        return (
            RequestResult(f"gRPC {outcome.status}: {plain(outcome.reason)}")
            if outcome.status
            else WELL
        )

    return Target(f"v2 over gRPC; {_about(requests)}", ask)


async def _requests(
    client: HttpClient | GrpcClient, model: str, wishes: RequestOptions
) -> list[Request]:
    spec = await v2_client.describe(client, model)
    return [inputs.read(wishes.file, spec)] if wishes.file else inputs.make_up(spec, wishes.shapes)


def _about(requests: list[Request]) -> str:
    return plain(", ".join(f"{t.name} {t.datatype} {list(t.shape)}" for t in requests[0].inputs))
