"""Requests, responses, response senders, and calls to other models."""

from __future__ import annotations

import _thread
import contextlib
import json
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, Callable

from modelport.compat.triton_python_backend_utils import _worker
from modelport.compat.triton_python_backend_utils._errors import (
    TritonError,
    TritonModelException,
    as_text,
)
from modelport.compat.triton_python_backend_utils._tensor import Tensor
from modelport.core import causes
from modelport.core.errors import Code, ServingError
from modelport.core.messages import Parameters, Request, Response
from modelport.core.runtime import Responses

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2

# Parameters on the wire that a model reads through accessors of their own.
_RESERVED = ("sequence_id", "sequence_start", "sequence_end", "priority", "timeout")


class MemoryType(IntEnum):
    TRITONSERVER_MEMORY_CPU = 0
    TRITONSERVER_MEMORY_GPU = 2


class PreferredMemory:
    """Where a model would like a call's outputs. They always come in CPU memory."""

    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        self.memory_type, self.device_id = preferred_memory_type, preferred_device_id


class InferenceTrace:
    """A request's trace, which is always off."""

    def get_context(self) -> None:
        """None, as in Triton when tracing is off."""


class InferenceResponse:
    """One response: its output tensors, or an error."""

    __slots__ = ("_error", "_outputs", "_parameters")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._outputs = _tensors(output_tensors)
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"`error` must be a TritonError, not a {type(error).__name__}")
        self._error = error
        self._parameters = _checked(parameters) if parameters else None

    @classmethod
    def _from_core(cls, response: Response) -> InferenceResponse:
        error = TritonError(response.error.message, response.error.code) if response.error else None
        return cls(map(Tensor._from_core, response.outputs or ()), error, response.parameters)

    def _to_core(self, final: bool) -> Response:
        if self._error is not None:
            error = ServingError(self._error.message(), self._error.code())
            error.reason = causes.reason_of_a_message(error.message)
            return Response(error=error, final=final)
        outputs = list(map(Tensor._to_core, self._outputs))
        return Response(outputs, self._parameters, None, final)

    def output_tensors(self) -> list[Tensor]:
        return self._outputs[:]

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""


class InferenceResponseSender:
    """The means by which a model responds to one request, from any thread."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._closed = False
        self._responded = False
        self._rescheduled = False  # a later batch's sender ends the request

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        final = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if self._closed:
            raise TritonModelException("this sender has already sent its final response")
        if response is None and not final:
            raise TritonModelException("send() needs a response, the final flag, or both")
        if not _worker.spec.streams:  # its one response ends the request, with the flag or without
            if self._responded == (response is not None):
                raise TritonModelException(
                    "a model that is not decoupled sends exactly one response"
                )
            self._responded = True
        outgoing = Response() if response is None else response._to_core(final or self._responded)
        self._closed = final
        _worker.host.send(self._request, outgoing)

    def is_cancelled(self) -> bool:
        return _worker.host.cancelled(self._request)

    def _end(self, response: Response) -> None:
        if not self._closed:
            self._closed = True
            _worker.host.send(self._request, response)

    def __del__(self) -> None:
        if not (self._closed or self._responded or self._rescheduled):
            error = ServingError(
                "the model dropped the request without a final response", Code.INTERNAL
            )
            _later(_worker.host.send, self._request, Response(error=error.about(_worker.spec.name)))


class ResponseIterator:
    """The responses of a call to a decoupled model. Dropping it cancels the call."""

    def __init__(self, responses: Responses) -> None:
        self._responses = responses
        self._over = False

    def __iter__(self) -> ResponseIterator:
        return self

    def __next__(self) -> InferenceResponse:
        """As in Triton, a stream that ends with only the flag ends with an empty response."""
        response = next(self._responses)
        self._over = response.final
        return InferenceResponse._from_core(response)

    def cancel(self) -> None:
        self._responses.cancel()

    def __del__(self) -> None:
        if not self._over:
            _later(self._responses.cancel)


class InferenceRequest:
    """A request that the model was given, or one that it makes for another model."""

    _sender: InferenceResponseSender | None = None
    _target: tuple[str, int | None] | None = None
    _reschedule = False

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        reserved = {"sequence_id": correlation_id, "timeout": timeout}
        values = _checked({**(parameters or {}), **{k: v for k, v in reserved.items() if v}})
        outputs = tuple(map(as_text, requested_output_names))
        self._request = Request([], as_text(request_id), values, outputs)
        self._inputs = _tensors(inputs)
        self._target = (as_text(model_name), None if model_version == -1 else int(model_version))
        self.set_flags(flags)

    @classmethod
    def _received(cls, request: Request) -> InferenceRequest:
        made = cls.__new__(cls)
        made._request = request
        made._inputs = list(map(Tensor._from_core, request.inputs))
        return made

    def inputs(self) -> list[Tensor]:
        return self._inputs[:]

    def request_id(self) -> str:
        return self._request.id

    def correlation_id(self) -> Any:
        return self._values().get("sequence_id", 0)

    def timeout(self) -> Any:
        return self._values().get("timeout", 0)

    def flags(self) -> int:
        values = self._values()
        return bool(values.get("sequence_start")) | bool(values.get("sequence_end")) << 1

    def set_flags(self, flags: int) -> None:
        values = {
            k: v for k, v in self._values().items() if k not in ("sequence_start", "sequence_end")
        }
        if flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            values["sequence_start"] = True
        if flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            values["sequence_end"] = True
        self._request.parameters = values

    def parameters(self) -> str:
        return json.dumps({k: v for k, v in self._values().items() if k not in _RESERVED})

    def requested_output_names(self) -> set[str]:
        """As in Triton, a row of a batch that holds no step of a sequence asks for none."""
        if self._request.outputs or self._target:
            return set(self._request.outputs)
        is_filler = "sequence_batching" in _worker.spec.config and not self.correlation_id()
        return set() if is_filler else set(_worker.spec.outputs or ())

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._target is None and _worker.host.cancelled(self._request)

    def get_response_sender(self) -> InferenceResponseSender:
        if self._target is not None:
            raise TritonModelException(
                "only a request that the model was given has a response sender"
            )
        if self._sender is None:
            self._sender = InferenceResponseSender(self._request)
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        self._reschedule = bool(flags & TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        model, version = self._target or (_worker.spec.name, _worker.spec.version)
        source, inputs = self._request, [tensor._to_core() for tensor in self._inputs]
        request = Request(inputs, source.id, source.parameters, source.outputs)
        responses = _worker.host.call(model, version, request, bool(decoupled))
        if decoupled:
            return ResponseIterator(responses)
        return InferenceResponse._from_core(next(responses))

    def async_exec(self, decoupled: bool = False) -> Any:
        import asyncio

        return asyncio.get_running_loop().run_in_executor(None, self.exec, decoupled)

    def _values(self) -> Parameters:
        return self._request.parameters or {}


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request._inputs:
        if tensor._name == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response._outputs if tensor._name == name), None)


def _tensors(items: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(items)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(
                f"expected a list of Tensor; it holds a {type(tensor).__name__}"
            )
    return tensors


def _checked(parameters: dict[str, Any]) -> Parameters:
    for key, value in parameters.items():
        if not isinstance(key, str) or not isinstance(value, (str, int, float)):
            raise TritonModelException(
                f"parameter {key!r} must be a str, int, float or bool, with a str as its name"
            )
    exact: Parameters = json.loads(json.dumps(parameters))  # subclasses become the plain types
    return exact


def _later(function: Callable[..., object], *arguments: object) -> None:
    """Run a function on a new thread, since a finalizer's own may hold the channel's locks."""
    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
        _thread.start_new_thread(function, arguments)
