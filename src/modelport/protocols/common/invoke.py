"""One invocation of any kind of model, whichever route it came by."""

import re
from functools import partial
from typing import Any

from modelport.codecs import json_rows, xgboost_responses
from modelport.content import array_formats, conversions, media_types, text
from modelport.core import payload, table_requests
from modelport.core.errors import ServingError, clip
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.core.tensor import Tensor, to_array
from modelport.engine.scheduling.model import Servable
from modelport.protocols.common import payloads
from modelport.protocols.common.bodies import BodyReader, send
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.protocols.v2.http.generate import Generate
from modelport.protocols.v2.http.infer import HttpInfer
from modelport.protocols.v2.service import V2Service
from modelport.transport.exchange import JSON, Exchange, header_lines

_BINARY_TYPE = "application/vnd.sagemaker-triton.binary+json"
_BINARY = f"Content-Type: {_BINARY_TYPE};json-header-size=%d\r\n".encode()
_JSON_SIZE = re.compile(r';\s*json-header-size\s*=\s*"?([0-9]{1,18})"?\s*(;|$)', re.IGNORECASE)
_WRITABLE = (*array_formats.WRITABLE, *media_types.JSON_LINES)
_NOT_FOR_MODELS = (b"authorization", b"x-amz-security-token", b"content-encoding")


class Invoker:
    def __init__(
        self, service: V2Service, body_reader: BodyReader, endpoint: Endpoint | None
    ) -> None:
        """With no `endpoint`, a model answers in plain arrays, and not as its container would."""
        self._body_reader = body_reader
        self._endpoint = endpoint
        self._infer = HttpInfer(service, body_reader)
        self._generate = Generate(service.engine, body_reader)

    def invoke(self, exchange: Exchange, model: Servable) -> None:
        """Answers the exchange, or raises ServingError."""
        spec, headers = model.spec, exchange.head.headers
        mode = self._endpoint.inference_type if self._endpoint else "infer"
        if spec.payload:
            self._hand_over(exchange, model)
        elif mode == "generate":
            self._generate.once_from(exchange, model)
        elif mode == "generate_stream" or spec.streams:
            self._generate.stream_from(exchange, model)
        else:
            kind = media_types.parse(headers.get(b"content-type", b"").decode("latin-1"))
            body = self._body_reader.body(exchange, spec.name)
            if kind.name == _BINARY_TYPE:
                self._infer.run(exchange, model, body, _json_size(kind), _BINARY)
            elif _is_v2(body, kind, spec):
                self._infer.run(exchange, model, body, None, _BINARY)
            else:
                self._convert(exchange, model, body, kind)

    def _hand_over(self, exchange: Exchange, model: Servable) -> None:
        body = self._body_reader.body(exchange, model.spec.name)
        self._body_reader.screen(exchange, body, model.spec.name)
        headers = payloads.parameters(exchange.head, _NOT_FOR_MODELS, ((payload.STREAM, True),))
        request = Request(payload.wrap(body), "", headers)
        payloads.hand_over(exchange, model, request)

    def _convert(
        self, exchange: Exchange, model: Servable, body: bytes, kind: media_types.MediaType
    ) -> None:
        spec, endpoint = model.spec, self._endpoint
        request = self._body_reader.convert_plain(body, kind, spec, exchange.head.target)
        if request.inputs and request.inputs[0].name == table_requests.BODY:
            route = "invocations" if endpoint else "predictions"
            request.parameters = {**(request.parameters or {}), table_requests.ROUTE: route}
        is_usual = request.outputs == spec.default_outputs
        learner = spec.traits.xgboost if endpoint and is_usual else None
        offered = xgboost_responses.WRITABLE if learner else _WRITABLE
        try:
            accept = exchange.head.headers.get(b"accept", b"").decode("latin-1")
            default = endpoint.default_accept if endpoint else ""
            wanted = media_types.negotiate(accept, offered, default or offered[0])
            for_mlflow = (
                media_types.negotiate(accept, offered, media_types.JSON) if learner else wanted
            )
        except ServingError as error:
            raise error.about(spec.name) from None
        self._body_reader.add_headers(exchange, request)
        answer = partial(self._answer_arrays, exchange, spec, wanted, for_mlflow, learner)
        send(exchange, model, request, answer)

    def _answer_arrays(
        self,
        exchange: Exchange,
        spec: ModelSpec,
        kind: str,
        kind_for_mlflow: str,
        learner: Any,
        response: Response,
    ) -> None:
        """`learner` describes an XGBoost model, if it is to respond as SageMaker's own does."""
        outputs = response.outputs or []
        form = response.parameters.get(table_requests.FORM) if response.parameters else None
        if form is not None:
            kind, learner = (
                media_types.JSON if form == table_requests.JSON_TEXT else kind_for_mlflow,
                None,
            )
        elif kind == media_types.JSON and learner is None and (quick := json_rows.write(outputs)):
            exchange.respond(200, quick, JSON)
            return
        respond = partial(exchange.respond, 200, headers=header_lines({"Content-Type": kind}))
        given = outputs, kind, form, learner, self._endpoint
        is_copy = kind == media_types.NPY and all(t.datatype != "BYTES" for t in outputs)
        self._body_reader.write(exchange, response, spec, respond, _write, *given, is_copy=is_copy)


def _write(
    outputs: list[Tensor], kind: str, form: object, learner: Any, endpoint: Endpoint | None
) -> bytes:
    if form == table_requests.JSON_TEXT:
        return bytes(payload.unwrap(outputs))
    if form == table_requests.MLFLOW and kind == media_types.JSON:
        return f'{{"predictions": {conversions.to_rows(outputs)}}}'.encode()
    if endpoint and learner:
        selected, batch = endpoint.selected_outputs, endpoint.batch
        body = xgboost_responses.write(to_array(outputs[0]), kind, learner, selected, batch)
    else:
        body = conversions.to_body(outputs, kind)
    return body.encode() if isinstance(body, str) else body


def _json_size(kind: media_types.MediaType) -> int:
    if match := _JSON_SIZE.search(kind.clean):
        return int(match[1])
    raise ServingError(
        f"Content-Type is `{clip(kind.clean, 120)}`; expected `json-header-size=` and a number"
    )


def _is_v2(body: bytes, kind: media_types.MediaType, spec: ModelSpec) -> bool:
    """Triton reads any body as a v2 request, whatever its type, and its clients rely on that."""
    if body.startswith(b"[") or not text.start(body).startswith("{"):
        return False
    if spec.traits.table is not None:  # whose columns may have any names
        return b'"datatype"' in body and b'"shape"' in body and b'"inputs"' in body
    return b'"datatype"' in body or not (spec.bare or kind.name == media_types.JSON)
