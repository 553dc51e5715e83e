"""Turn what a script returned, or raised, into an answer."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from modelport.compat.sagemaker import errors
from modelport.compat.ts.context import RequestProcessor
from modelport.content import media_types
from modelport.core import causes, payload
from modelport.core.errors import Code, ServingError, summary
from modelport.core.messages import Parameters
from modelport.runtimes import user_code


def unpack(result: Any, accept: str, request: RequestProcessor) -> Any:
    """The body, whole or as an iterator. Its type, status and headers go into `request`."""
    kind = None
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], str):
        result, kind = result
    if hasattr(result, "status_code") and hasattr(result, "response"):  # as Flask's
        request.report_status(result.status_code)
        for name, value in result.headers.items():
            request.add_response_property(name, value)
        whole = isinstance(result.response, list) and hasattr(result, "get_data")
        result = result.get_data() if whole else result.response
    if inspect.isasyncgen(result):
        result = user_code.items(result)
    if kind is None and request.get_response_header("Content-Type") is None:
        kind = next(
            (name for name in media_types.accepted(accept) if "*" not in name), media_types.JSON
        )
        is_json = not isinstance(result, (str, bytes, bytearray, memoryview, Iterator))
        kind = media_types.JSON if is_json and "json" not in kind else kind
    if kind is not None:
        request.add_response_property("Content-Type", kind)
    return result


def to_bytes(value: Any, piece: bool = False) -> bytes:
    """What is neither bytes nor text is JSON: as a `piece` of a stream, a line of it."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    return (media_types.write_json(value) + "\n" * piece).encode()


def head(request: RequestProcessor) -> Parameters:
    return {**request.response, payload.STATUS: payload.status(request.status)}


def failure(error: BaseException, usual: int, writing: bool) -> BaseException:
    """The error to report. `usual` is the status of any exception; `writing` says when it came."""
    if isinstance(error, errors.UnsupportedFormatError):
        return ServingError(error.message, status=406 if writing else 415)
    if isinstance(error, errors.BaseInferenceToolkitError):
        message, status = str(error.message), payload.status(error.status_code)
    elif usual == 500 or isinstance(error, ServingError) or causes.lacked_memory(error):
        return error
    else:
        message, status = summary(error), usual
    found = ServingError(message, Code.INVALID_ARG if status < 500 else Code.INTERNAL, status)
    if not (isinstance(error, errors.BaseInferenceToolkitError) and status < 500):
        found.__cause__ = error  # so that the log has its traceback
    return found
