"""A handler's responses: in one piece, streamed as it runs, or one step in each batch."""

from __future__ import annotations

import io
import json
import sys
from functools import lru_cache
from typing import Any

from modelport.compat.ts.protocol.otf_message_handler import Message
from modelport.core import payload
from modelport.core.errors import Code, ServingError
from modelport.core.handler_setup import HandlerSetup
from modelport.core.messages import Parameters, Response
from modelport.core.runtime import Host
from modelport.runtimes.torchserve.rows import Call

_SCALARS = frozenset((str, int, float, bool, type(None)))


class Responder:
    """The sender of a batch's responses, which is also the context's `cl_socket`."""

    def __init__(self, host: Host, setup: HandlerSetup) -> None:
        self.calls: dict[str, Call] = {}  # of the running batch, by their ids
        self._host = host
        self._setup = setup
        self._limit = setup.rules.max_response_size
        self._between: dict[int, bytes] = {}  # what is held of requests that will come again

    def sendall(self, message: Message) -> None:
        for index, id in message.request_ids.items():
            call = self.calls.get(id)
            if call is None:
                continue
            if message.results is None or message.status != 200:
                error = self._host.report(handler_error(message.text, message.status))
                self._host.send(call.source, Response(error=error))
            elif message.more:
                self._piece(call, message.results[index])
            else:
                self._host.send(call.source, self.last(call, message.results[index]))

    def last(self, call: Call, result: Any) -> Response:
        body = call.held + to_bytes(result) if call.held else to_bytes(result)
        head = self._head(call) if call.response or call.status != 200 else None
        return Response(payload.wrap(self._checked(body)), head)

    def step(self, call: Call, result: Any, done: bool) -> Response | None:
        """Under continuous batching, a request comes again in each batch until it is `done`."""
        call.held = self._between.pop(call.source.key, b"") + call.held
        if done:
            return self.last(call, result)
        self._piece(call, result)
        self._host.reschedule(call.source)
        if call.held:
            self._between[call.source.key] = call.held
            if len(self._between) > 1024 + self._setup.batch_size:  # of clients that have left
                del self._between[next(iter(self._between))]
        return None

    def _piece(self, call: Call, result: Any) -> None:
        data = self._checked(to_bytes(result))
        if call.parameters.get(payload.STREAM):
            head = {**self._head(call), "ts_stream_next": "true"}
            self._host.send(call.source, Response(payload.wrap(data), head, final=False))
        else:
            call.held = bytes(self._checked(call.held + data))

    def _head(self, call: Call) -> Parameters:
        head: Parameters = {str(name): str(value) for name, value in call.response.items()}
        if self._setup.stateful and self._setup.rules.sequence_end in head:
            head[payload.LAST] = True
        return {**head, payload.STATUS: payload.status(200 if call.status is None else call.status)}

    def _checked(self, body: bytes | bytearray) -> bytes | bytearray:
        if 0 < self._limit < len(body):
            raise ServingError(
                f"the response has {len(body)} bytes; the limit is {self._limit} "
                "(max_response_size)",
                Code.INTERNAL,
            )
        return body


def handler_error(message: object, code: object) -> ServingError:
    status = payload.status(code)
    return ServingError(str(message), Code.INVALID_ARG if status < 500 else Code.UNKNOWN, status)


def to_bytes(result: Any) -> bytes | bytearray:
    """Text and bytes as they are, a tensor as `torch.save` writes it, and the rest as JSON."""
    if isinstance(result, (bytes, bytearray)):
        return result
    if isinstance(result, str):
        return result.encode(errors="replace")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(result, torch.Tensor):
        saved = io.BytesIO()
        # A row of a batch is a view, and would bring the other clients' rows along.
        torch.save(result.clone(), saved)
        return saved.getvalue()
    try:
        return _indented(result, "\n").encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ServingError(f"Unsupported model output data type: {error}", Code.UNKNOWN) from None


def _indented(value: Any, margin: str) -> str:
    """As `json.dumps(value, indent=2)`, which leaves its C encoder unused (benchmark `echo`)."""
    cls, inner = type(value), margin + "  "
    if cls in _SCALARS:
        return _flat("").encode(value)
    if cls not in (list, dict) or not value:
        return json.dumps(value, indent=2).replace("\n", margin)
    if _SCALARS.issuperset(map(type, value if cls is list else value.values())):
        text = _flat(inner).encode(value)
        return f"{text[0]}{inner}{text[1:-1]}{margin}{text[-1]}"
    if cls is list:
        return f"[{inner}{f',{inner}'.join([_indented(item, inner) for item in value])}{margin}]"
    # A key is written as it is in `{KEY: 0}`.
    pairs = [_flat("").encode({k: 0})[1:-2] + _indented(v, inner) for k, v in value.items()]
    return f"{{{inner}{f',{inner}'.join(pairs)}{margin}}}"


@lru_cache(maxsize=64)
def _flat(margin: str) -> json.JSONEncoder:
    return json.JSONEncoder(separators=(f",{margin}", ": "), check_circular=False)
