"""Send one request to a model of any v2 or OpenAI server, and print the answer."""

import contextlib
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote

import numpy as np

from modelport.codecs import model_routes, openai
from modelport.codecs.sse import EventReader
from modelport.codecs.v2 import json_data
from modelport.content import conversions, media_types
from modelport.core.errors import ServingError, SetupError
from modelport.core.messages import Request
from modelport.core.spec import ModelSpec
from modelport.core.tensor import Tensor, pack_strings
from modelport.formats import documents
from modelport.tools import clients, contents, images, inputs, v2_client
from modelport.tools.clients import GrpcClient, HttpClient, HttpResponse
from modelport.tools.showing import error_message

_JSON = {"content-type": media_types.JSON}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class InferOptions:
    url: SplitResult
    model: str
    file: Path | None
    text: str  # if there is no file
    headers: clients.Headers
    timeout: float
    max_tokens: int | None
    preprocess: str | None  # a preset or a file, in place of the model's own steps for an image


async def run(order: InferOptions) -> int:
    """Raises SetupError, also for an answer that is an error."""
    with contextlib.closing(clients.connect(order.url, order.headers, order.timeout)) as client:
        try:
            if isinstance(client, HttpClient) and order.url.path.endswith("/v1"):
                await _ask_openai(client, "", order)
                return 0
            spec = await v2_client.describe(client, order.model)
            if isinstance(client, GrpcClient):
                await _ask_over_grpc(client, order.model, await _request(client, order, spec))
            elif await _speaks_openai(client, order):
                await _ask_openai(client, "/v1", order)
            elif "features" in (
                metadata := await v2_client.get(client, model_routes.path_of(order.model))
            ):
                await _ask_a_table_model(client, order, spec, metadata["outputs"])
            elif spec.platform.startswith(("torchserve", "sagemaker")):
                await _send_as_it_is(client, order)
            else:
                await _ask_over_http(client, order.model, await _request(client, order, spec))
        except ConnectionError as error:
            raise SetupError(f"{order.url.geturl()} {error}") from None
        except ServingError as error:
            raise SetupError(error.message) from None
    return 0


async def _ask_a_table_model(
    client: HttpClient, order: InferOptions, spec: ModelSpec, outputs: Any
) -> None:
    """Only its server knows the types of its columns, so that reads the table."""
    if order.file is not None:
        body, kind = inputs.bytes_of(order.file), inputs.type_of(order.file)
    else:
        body = order.text.encode(errors="surrogateescape")
        kind = media_types.JSON if body.lstrip()[:1] in (b"[", b"{") else media_types.CSV
    is_a_text = order.file is None and [t.datatype for t in (spec.inputs or {}).values()] == [
        "BYTES"
    ]
    if is_a_text or (kind == media_types.JSON and b'"datatype"' in body and inputs.is_v2(body)):
        await _ask_over_http(client, order.model, await _request(client, order, spec))
        return
    names = [output["name"] for output in outputs]
    path = f"{model_routes.path_of(order.model, '/predictions')}?outputs={quote(','.join(names))}"
    headers = {"content-type": kind, "accept": media_types.JSON}
    found = json.loads(_well(await client.send(client.message("POST", path, headers, body))).body)
    _write(
        json.dumps(
            found if type(found) is dict else {(*names, "predict")[0]: found}, ensure_ascii=False
        )
        + "\n"
    )


async def _request(
    client: HttpClient | GrpcClient, order: InferOptions, spec: ModelSpec
) -> Request:
    """Text is a model's one BYTES input, or else JSON or a line of CSV."""
    if order.file is not None:
        steps = None
        if order.preprocess is not None:
            steps = images.named(order.preprocess)
        elif inputs.is_image_for(order.file, spec):
            steps = images.published(await v2_client.config(client, order.model))
        return inputs.read(order.file, spec, steps)
    data, declared = order.text.encode(errors="surrogateescape"), [*(spec.inputs or {}).values()]
    if len(declared) == 1 and declared[0].datatype == "BYTES":
        shape = (1,) * len(declared[0].dims or (1,))
        return Request([Tensor(declared[0].name, "BYTES", shape, pack_strings([data]))])
    kind = media_types.JSON if data.lstrip()[:1] in (b"[", b"{") else media_types.CSV
    return conversions.to_request(data, media_types.parse(kind), spec, inputs.RULES, len(data))


async def _ask_over_http(client: HttpClient, model: str, request: Request) -> None:
    path, binary = model_routes.path_of(model), await v2_client.takes_binary(client)
    config = await v2_client.config(client, model)
    if (config.get("model_transaction_policy") or {}).get("decoupled"):
        fields = {t.name: json.loads(json_data.encode(t)) for t in request.inputs}
        body = json.dumps(fields | (request.parameters or {})).encode()
        await _stream(client, f"{path}/generate_stream", body, lambda e: json.dumps(e) + "\n")
        return
    message = client.message("POST", f"{path}/infer", *v2_client.body(request, binary))
    _print_outputs(contents.of_reply(_well(await client.send(message))))


async def _ask_over_grpc(client: GrpcClient, model: str, request: Request) -> None:
    method = f"{v2_client.SERVICE}ModelInfer"
    outcome = await client.send(client.head(method, {}), v2_client.message(model, request))
    if outcome.status:
        raise SetupError(f"gRPC {outcome.status}: {error_message(outcome.reason)}")
    _print_outputs(contents.of_messages(method, outcome.messages))


async def _send_as_it_is(client: HttpClient, order: InferOptions) -> None:
    """So is the answer, so that an image can go into a file."""
    if order.file is not None:
        body, kind = inputs.bytes_of(order.file), inputs.type_of(order.file)
    else:
        body, kind = order.text.encode(errors="surrogateescape"), "text/plain"
        with contextlib.suppress(ValueError):
            kind = media_types.JSON if isinstance(json.loads(body), dict | list) else kind
    path = model_routes.path_of(order.model, "/predictions")
    reply = _well(await client.send(client.message("POST", path, {"content-type": kind}, body)))
    if sys.stdout.isatty():
        _write(reply.body.decode(errors="replace").removesuffix("\n") + "\n")
    else:
        sys.stdout.buffer.write(reply.body)


async def _speaks_openai(client: HttpClient, order: InferOptions) -> bool:
    listed = (
        await v2_client.get(client, model_routes.path_of(order.model, "/v1/models"), {})
    ).keys()
    return {"object", "id"} <= listed


async def _ask_openai(client: HttpClient, start: str, order: InferOptions) -> None:
    """Text is tried as a chat, as a prompt and as something to embed."""
    text, given = documents.text_of(order.file) if order.file else order.text, None
    if order.file and order.file.suffix.lower() == ".json":
        given = documents.parse_json(text, order.file)
    refusals = []
    for api in openai.APIS:
        body = api.asking(text) if given is None else given
        if not isinstance(body, dict) or api.field not in body:
            continue
        body = body | {"model": order.model}
        try:
            if api.field == "input":
                message = client.message("POST", start + api.path, _JSON, json.dumps(body).encode())
                _write(_well(await client.send(message)).body.decode(errors="replace"))
            else:
                body |= {"stream": True} | ({"max_tokens": n} if (n := order.max_tokens) else {})
                await _stream(client, start + api.path, json.dumps(body).encode(), _piece)
        except _WrongRouteError as error:
            refusals.append(error)
        else:
            print()
            return
    raise (
        refusals[0]
        if refusals
        else SetupError(f"{order.file} has none of `messages`, `prompt` and `input`")
    )


def _piece(event: dict[str, Any]) -> str:
    choices = event.get("choices") or ()
    return "".join(c.get("text") or (c.get("delta") or {}).get("content") or "" for c in choices)


async def _stream(
    client: HttpClient, path: str, body: bytes, show: Callable[[dict[str, Any]], str]
) -> None:
    reader, failures = EventReader(contents.json_object), []

    def hear(data: bytes) -> None:
        for event in reader.feed(data):
            if isinstance(event, tuple) and event[1].get("error"):
                failures.append(event[0])
            elif isinstance(event, tuple):
                _write(show(event[1]))

    _well(await client.send(client.message("POST", path, _JSON, body), hear))
    if failures:
        raise SetupError(f"the answer broke off: {error_message(failures[0])}")


class _WrongRouteError(SetupError):
    """Another may yet take the request."""


def _well(reply: HttpResponse) -> HttpResponse:
    if reply.status >= 300:
        kind = _WrongRouteError if reply.status in (400, 404) else SetupError
        raise kind(f"HTTP {reply.status}: {error_message(reply.body)}")
    return reply


def _print_outputs(outputs: Any) -> None:
    try:
        nested = {name: _nested(item["data"], item["shape"]) for name, item in outputs.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SetupError("the answer is not as the v2 protocol has it") from None
    _write(json.dumps(nested, ensure_ascii=False) + "\n")


def _nested(flat: Any, shape: list[int]) -> object:
    if flat.dtype == object:
        flat = np.array([item.decode(errors="backslashreplace") for item in flat], object)
    elif flat.dtype.kind == "f":  # with the digits of its own type, and no more
        flat = flat.astype(str).astype(float)
    return flat.reshape(shape).tolist()


def _write(text: str) -> None:
    if sys.stdout.isatty():
        text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    print(text, end="", flush=True)
