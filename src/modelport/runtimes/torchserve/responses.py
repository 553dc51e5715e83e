"""A handler's answers: whole, streamed as it runs, or one step in each batch."""

from __future__ import annotations

from typing import Any

from modelport.compat.ts.protocol.otf_message_handler import Message
from modelport.core import payload
from modelport.core.errors import Code, ServingError
from modelport.core.handler_setup import HandlerSetup
from modelport.core.messages import Parameters, Response
from modelport.core.runtime import Host
from modelport.runtimes.torchserve.results import to_bytes
from modelport.runtimes.torchserve.rows import Call


class Answers:
    """It is also the context's `cl_socket`."""

    def __init__(self, host: Host, setup: HandlerSetup) -> None:
        self.calls: dict[str, Call] = {}  # of the running batch, by their ids
        self._host = host
        self._setup = setup
        self._limit = setup.rules.max_response_size
        self._between: dict[int, bytes] = {}  # what is held of requests that will come again

    def sendall(self, message: Message) -> None:
        for place, id in message.request_ids.items():
            call = self.calls.get(id)
            if call is None:
                continue
            if message.results is None or message.status != 200:
                error = self._host.report(refusal(message.text, message.status))
                self._host.send(call.source, Response(error=error))
            elif message.more:
                self._piece(call, message.results[place])
            else:
                self._host.send(call.source, self.last(call, message.results[place]))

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
            if len(self._between) > 1024 + self._setup.batch_size:  # of callers that have left
                del self._between[next(iter(self._between))]
        return None

    def _piece(self, call: Call, result: Any) -> None:
        data = self._checked(to_bytes(result))
        if call.given.get(payload.STREAM):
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
                f"the answer has {len(body)} bytes; the limit is {self._limit} (max_response_size)",
                Code.INTERNAL,
            )
        return body


def refusal(message: object, code: object) -> ServingError:
    status = payload.status(code)
    return ServingError(str(message), Code.INVALID_ARG if status < 500 else Code.UNKNOWN, status)
