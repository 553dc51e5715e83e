"""The one request and one response that every dialect and runtime shares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Union

from modelport.core.errors import ServingError
from modelport.core.tensor import Tensor
from modelport.core.trace_context import TraceContext, trace_context_of

Parameters = dict[str, Union[str, int, float, bool]]


class Request:
    """An inference request. `outputs` names those that the client wants; empty means all.

    `key` is set by the engine, and names the request on a worker's channel. `deadline` is by
    `time.monotonic_ns`, or 0 for none; it stays in the server, as does `trace_context`.
    `owns_inputs` says that nothing else uses its inputs' buffers, so a model may write into them.
    """

    __slots__ = (
        "_trace_context", "deadline", "id", "inputs", "key", "outputs", "owns_inputs", "parameters",
        "trace_headers",
    )  # fmt: skip

    def __init__(
        self,
        inputs: list[Tensor],
        id: str = "",
        parameters: Parameters | None = None,
        outputs: tuple[str, ...] = (),
        key: int = 0,
    ) -> None:
        self.inputs = inputs
        self.id = id
        self.parameters = parameters
        self.outputs = outputs
        self.key = key
        self.deadline = 0
        self.owns_inputs = False
        self.trace_headers: Mapping[bytes, bytes] | None = None  # those of the client's request
        self._trace_context: TraceContext | None = None

    @property
    def trace_context(self) -> TraceContext | None:
        """It is read from `trace_headers` only when a log line or a span needs it."""
        if self.trace_headers is not None:
            self._trace_context, self.trace_headers = trace_context_of(self.trace_headers), None
        return self._trace_context

    @trace_context.setter
    def trace_context(self, context: TraceContext | None) -> None:
        self._trace_context, self.trace_headers = context, None

    def __reduce__(self) -> tuple[Any, ...]:
        """For `protocols.common.codec_pool`, which has it before it has a key or a deadline."""
        return Request, (self.inputs, self.id, self.parameters, self.outputs)

    def number(self, name: str) -> int:
        """A parameter that steers a queue; 0 if there is none. A header of that name is text."""
        value = (self.parameters or {}).get(name, 0)
        return max(0, value) if isinstance(value, int) else 0


class Response:
    """A model's outputs, an error, or (with neither) the bare end of a stream.

    A request gets any number of responses, of which exactly the last is `final`. `version` is set
    only if another version than the requested one responded, to continue its own sequence.
    """

    __slots__ = ("error", "final", "outputs", "parameters", "version")

    def __init__(
        self,
        outputs: list[Tensor] | None = None,
        parameters: Parameters | None = None,
        error: ServingError | None = None,
        final: bool = True,
        version: int | None = None,
    ) -> None:
        self.outputs = outputs
        self.parameters = parameters
        self.error = error
        self.final = final
        self.version = version

    def __reduce__(self) -> tuple[Any, ...]:
        return Response, (self.outputs, self.parameters, self.error, self.final, self.version)
