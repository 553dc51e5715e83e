"""One invocation of any kind of model, whichever route it came by."""

import re
from functools import partial
from typing import Any

from modelport.codecs import rows, xgboost_answers
from modelport.core import array_formats, conversions, media, payload
from modelport.core.errors import ServingError, clip
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.core.tensor import Tensor, to_array
from modelport.engine.model import Target
from modelport.protocols import payloads
from modelport.protocols.intake import Intake, send
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.protocols.v2.generate import Generate
from modelport.protocols.v2.infer import Infer
from modelport.protocols.v2.service import Service
from modelport.transport.exchange import JSON, Exchange, header_lines

_BINARY_TYPE = "application/vnd.sagemaker-triton.binary+json"
_BINARY = f"Content-Type: {_BINARY_TYPE};json-header-size=%d\r\n".encode()
_JSON_SIZE = re.compile(r';\s*json-header-size\s*=\s*"?([0-9]{1,18})"?\s*(;|$)', re.IGNORECASE)
_FIRST_BYTE = re.compile(rb"[\s\xef\xbb\xbf\xff\xfe\0]*(.?)", re.DOTALL)  # past a byte-order mark
_NOT_FOR_MODELS = (b"authorization", b"x-amz-security-token", b"content-encoding")


class Invoker:
    def __init__(self, service: Service, intake: Intake, endpoint: Endpoint | None) -> None:
        """With no `endpoint`, a model answers in plain arrays, and not as its container would."""
        self._intake = intake
        self._endpoint = endpoint
        self._infer = Infer(service, intake)
        self._generate = Generate(service.engine, intake)

    def invoke(self, exchange: Exchange, model: Target) -> None:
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
            kind = media.parse(headers.get(b"content-type", b"").decode("latin-1"))
            body = self._intake.body(exchange, spec.name)
            if kind.name == _BINARY_TYPE:
                self._infer.run(exchange, model, body, _json_size(kind), _BINARY)
            elif _is_v2(body, kind, spec):
                self._infer.run(exchange, model, body, None, _BINARY)
            else:
                self._convert(exchange, model, body, kind)

    def _hand_over(self, exchange: Exchange, model: Target) -> None:
        body = self._intake.body(exchange, model.spec.name)
        self._intake.screen(exchange, body, model.spec.name)
        headers = payloads.parameters(exchange.head, _NOT_FOR_MODELS, ((payload.STREAM, True),))
        request = Request(payload.wrap(body), "", headers)
        payloads.hand_over(exchange, model, request)

    def _convert(
        self, exchange: Exchange, model: Target, body: bytes, kind: media.MediaType
    ) -> None:
        spec, given = model.spec, self._endpoint
        as_xgboost = given and "xgboost" in spec.traits
        offered = xgboost_answers.WRITABLE if as_xgboost else array_formats.WRITABLE
        request = self._intake.convert(body, kind, spec)
        try:
            accept = exchange.head.headers.get(b"accept", b"").decode("latin-1")
            wanted = media.negotiate(
                accept, offered, (given and given.default_accept) or offered[0]
            )
        except ServingError as error:
            raise error.about(spec.name) from None
        self._intake.add_headers(exchange, request)
        answer = partial(self._answer_arrays, exchange, spec, wanted)
        send(exchange, model, request, answer)

    def _answer_arrays(
        self, exchange: Exchange, spec: ModelSpec, kind: str, response: Response
    ) -> None:
        outputs, learner = response.outputs or [], spec.traits.get("xgboost")
        if kind == media.JSON and learner is None and (quick := rows.write(outputs)):
            exchange.respond(200, quick, JSON)
            return
        respond = partial(exchange.respond, 200, headers=header_lines({"Content-Type": kind}))
        given = outputs, kind, learner, self._endpoint
        is_copy = kind == media.NPY and all(t.datatype != "BYTES" for t in outputs)
        self._intake.write(exchange, response, spec, respond, _write, *given, is_copy=is_copy)


def _write(outputs: list[Tensor], kind: str, learner: Any, endpoint: Endpoint | None) -> bytes:
    if endpoint and learner:
        selected, batch = endpoint.selected_outputs, endpoint.batch
        body = xgboost_answers.write(to_array(outputs[0]), kind, learner, selected, batch)
    else:
        body = conversions.to_body(outputs, kind)
    return body.encode() if isinstance(body, str) else body


def _json_size(kind: media.MediaType) -> int:
    if match := _JSON_SIZE.search(kind.clean):
        return int(match[1])
    raise ServingError(
        f"Content-Type is `{clip(kind.clean, 120)}`; expected `json-header-size=` and a number"
    )


def _is_v2(body: bytes, kind: media.MediaType, spec: ModelSpec) -> bool:
    """Triton reads any body as a v2 request, whatever its type, and its clients rely on that."""
    found = None if body.startswith(b"[") else _FIRST_BYTE.match(body)
    if found is None or found[1] != b"{":
        return False
    return b'"datatype"' in body or not (spec.bare or kind.name == media.JSON)
