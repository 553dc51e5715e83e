"""A model on any server of the Open Inference Protocol."""

import itertools
import json
from typing import Any
from urllib.parse import quote

from google.protobuf.json_format import MessageToDict

from modelport.codecs import grpc_schema, json_data
from modelport.core.errors import ServingError, SetupError
from modelport.core.messages import Request
from modelport.tools.bench import inputs
from modelport.tools.bench.target import WELL, Answer, Target, Wishes
from modelport.tools.clients import Grpc, Http
from modelport.tools.showing import plain

_SERVICE = "/inference.GRPCInferenceService/"
_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


async def over_http(client: Http, model: str, wishes: Wishes) -> Target:
    path = f"/v2/models/{quote(model)}"
    requests = _requests(model, await get(client, path), wishes)
    binary = wishes.encoding == "binary"
    if wishes.encoding is None:
        binary = "binary_tensor_data" in (await get(client, "/v2", {})).get("extensions", ())
    messages = itertools.cycle(
        [client.message("POST", f"{path}/infer", *_body(r, binary)) for r in requests]
    )

    async def ask() -> Answer:
        reply = await client.send(next(messages))
        return WELL if reply.status == 200 else Answer(f"HTTP {reply.status}: {plain(reply.body)}")

    return Target(f"v2 over HTTP, as {'binary' if binary else 'JSON'}; {_about(requests)}", ask)


async def over_grpc(client: Grpc, model: str, wishes: Wishes) -> Target:
    question = grpc_schema.message_class("inference.ModelMetadataRequest")(name=model)
    found = await client.send(
        client.head(f"{_SERVICE}ModelMetadata", {}), question.SerializeToString()
    )
    if found.status or not found.messages:
        raise SetupError(f"the server has no metadata of `{plain(model)}`: {plain(found.reason)}")
    kind = grpc_schema.message_class("inference.ModelMetadataResponse")
    requests = _requests(model, MessageToDict(grpc_schema.parse(kind, found.messages[0])), wishes)
    head = client.head(f"{_SERVICE}ModelInfer", {})
    messages = itertools.cycle([_message(model, request) for request in requests])

    async def ask() -> Answer:
        outcome = await client.send(head, next(messages))
        return Answer(f"gRPC {outcome.status}: {plain(outcome.reason)}") if outcome.status else WELL

    return Target(f"v2 over gRPC; {_about(requests)}", ask)


async def get(client: Http, path: str, otherwise: dict[str, Any] | None = None) -> dict[str, Any]:
    """A JSON object. Raises SetupError if there is none, unless it has an `otherwise`."""
    reply = await client.send(client.message("GET", path, {}))
    try:
        if reply.status == 200 and isinstance(found := json.loads(reply.body), dict):
            return found
    except ValueError:
        pass
    if otherwise is not None:
        return otherwise
    hint = "; an OpenAI server's URL ends in /v1" if reply.status == 404 else ""
    raise SetupError(f"GET {path} gave HTTP {reply.status}: {plain(reply.body)}{hint}")


def _requests(model: str, metadata: dict[str, Any], wishes: Wishes) -> list[Request]:
    try:
        spec = inputs.spec_of(model, metadata)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SetupError(f"the metadata is not v2's: {plain(json.dumps(metadata))}") from None
    return [inputs.read(wishes.file, spec)] if wishes.file else inputs.make_up(spec, wishes.shapes)


def _about(requests: list[Request]) -> str:
    return plain(", ".join(f"{t.name} {t.datatype} {list(t.shape)}" for t in requests[0].inputs))


def _body(request: Request, binary: bool) -> tuple[dict[str, str], bytes]:
    described = []
    for tensor in request.inputs:
        head = json.dumps({"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape})
        try:
            rest = (
                b'"parameters":{"binary_data_size":%d}' % len(tensor.data)
                if binary
                else b'"data":' + json_data.encode(tensor)
            )
        except ServingError:
            raise SetupError(f"`{tensor.name}` is not text; pass --encoding binary") from None
        described.append(b"%b,%b}" % (head[:-1].encode(), rest))
    more: dict[str, object] = {
        "parameters": (request.parameters or {}) | ({"binary_data_output": True} if binary else {}),
        "outputs": [{"name": name} for name in request.outputs],
    }
    tail = "".join(f',"{key}":{json.dumps(value)}' for key, value in more.items() if value)
    text = b'{"inputs":[%b]%b}' % (b",".join(described), tail.encode())
    if not binary:
        return {"content-type": "application/json"}, text
    headers = {
        "content-type": "application/octet-stream",
        "inference-header-content-length": str(len(text)),
    }
    return headers, b"".join([text, *(tensor.data for tensor in request.inputs)])


def _message(model: str, request: Request) -> bytes:
    message = grpc_schema.message_class("inference.ModelInferRequest")(
        model_name=model,
        inputs=[{"name": t.name, "datatype": t.datatype, "shape": t.shape} for t in request.inputs],
        raw_input_contents=[bytes(tensor.data) for tensor in request.inputs],
        outputs=[{"name": name} for name in request.outputs],
        parameters={k: {_FIELDS[type(v)]: v} for k, v in (request.parameters or {}).items()},
    )
    data: bytes = message.SerializeToString()
    return data
