"""Why an upstream failed, whose fault that is, and which error the client gets."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from modelport.codecs import openai
from modelport.codecs.openai import OpenAIError

_MAX_WAIT = 60


class FailureKind(Enum):
    """The class of an upstream's failure. The values are metric labels."""

    CLIENT_ERROR = "mistake"  # the client's, so no other upstream would do better
    THROTTLED = "throttled"
    TIMEOUT = "timeout"
    BROKEN = "error"


class UpstreamFailure(NamedTuple):
    """One failed try. The upstream's own message may echo the prompt, so only `what` is logged."""

    kind: FailureKind
    what: str  # what the upstream did
    detail: str = ""
    status: int = 0  # these two are set for a client's error
    fields: dict[str, Any] | None = None
    wait: float = 0  # its Retry-After, in seconds


def by_status(status: int, body: bytes | str, retry_after: bytes = b"") -> UpstreamFailure:
    """Classify a model's own error response."""
    what = f"returned {status}"
    if status in (401, 403, 407):  # its words may quote our key
        return UpstreamFailure(FailureKind.BROKEN, f"rejected the gateway's credentials ({status})")
    detail, fields = openai.read_error(body)
    if status == 429:
        wait = min(int(retry_after[:9]), _MAX_WAIT) if retry_after.isdigit() else 0
        return UpstreamFailure(FailureKind.THROTTLED, what, detail, wait=wait)
    if status in (408, 504):
        return UpstreamFailure(FailureKind.TIMEOUT, what)
    # The gateway chose the account (402), and the path and the model's name (404).
    # SageMaker's LMI container returns 424 when its model fails.
    if 400 <= status < 500 and status not in (402, 404, 424):
        return UpstreamFailure(FailureKind.CLIENT_ERROR, what, detail, status, fields)
    is_internal = detail[:1] == "<" or "Traceback" in detail
    return UpstreamFailure(FailureKind.BROKEN, what, "" if is_internal else detail)


def in_body(text: bytes) -> UpstreamFailure:
    """Classify an error that came with a 200. vLLM and LMI give a `code`, and TGI a word."""
    code = openai.read_error(text)[1].get("code")
    default_status = 422 if b'"error_type":"validation"' in text else 500
    status = code if isinstance(code, int) and 400 <= code < 600 else default_status
    return by_status(status, text)._replace(what="sent an error")


def to_error(model: str, failures: Sequence[UpstreamFailure]) -> OpenAIError:
    """Make the client's error. `failures` has one for each upstream that was tried."""
    last, kinds = failures[-1], {failure.kind for failure in failures}
    lines = b"x-should-retry: false\r\n" if len(failures) > 1 else b""
    if last.kind is FailureKind.CLIENT_ERROR:
        detail = last.detail or f"The upstream {last.what}"
        return OpenAIError(last.status, detail, lines, **last.fields or {})
    start = "its upstream" if len(failures) == 1 else f"{len(failures)} upstreams failed; the last"
    message = f"Model `{model}`: {start} {last.what}" + (last.detail and f": {last.detail}")
    if kinds == {FailureKind.THROTTLED}:
        wait = math.ceil(max(1, min(failure.wait for failure in failures)))
        lines += b"Retry-After: %d\r\n" % wait
        return OpenAIError(429, message, lines, code="rate_limit_exceeded")
    if last.kind is FailureKind.TIMEOUT:
        return OpenAIError(504, message, lines, code="upstream_timeout")
    return OpenAIError(502, message, lines, code="upstream_error")
