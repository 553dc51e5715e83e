"""Why an upstream gave no answer, whose fault that is, and what the caller is told."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from modelport.codecs import openai
from modelport.codecs.openai import OpenAIError

_LONGEST_WAIT = 60


class FailureKind(Enum):
    """The values are metric labels."""

    MISTAKE = "mistake"  # the caller's, so no other upstream would do better
    THROTTLED = "throttled"
    LATE = "timeout"
    BROKEN = "error"


class UpstreamFailure(NamedTuple):
    """An upstream's own words may echo the prompt, so the log has only `what`."""

    kind: FailureKind
    what: str  # that the upstream did
    said: str = ""
    status: int = 0  # these two are those of a mistake
    fields: dict[str, Any] | None = None
    wait: float = 0  # that it asked for, in seconds


def by_status(status: int, body: bytes | str, retry_after: bytes = b"") -> UpstreamFailure:
    """Of a model's own answer."""
    what = f"answered {status}"
    if status in (401, 403, 407):  # its words may quote our key
        return UpstreamFailure(FailureKind.BROKEN, f"refused the gateway's credentials ({status})")
    said, fields = openai.read_error(body)
    if status == 429:
        wait = min(int(retry_after[:9]), _LONGEST_WAIT) if retry_after.isdigit() else 0
        return UpstreamFailure(FailureKind.THROTTLED, what, said, wait=wait)
    if status in (408, 504):
        return UpstreamFailure(FailureKind.LATE, what)
    # The gateway chose the account (402), and the path and the model's name (404).
    # SageMaker's LMI container answers 424 when its model fails.
    if 400 <= status < 500 and status not in (402, 404, 424):
        return UpstreamFailure(FailureKind.MISTAKE, what, said, status, fields)
    return UpstreamFailure(
        FailureKind.BROKEN, what, "" if said[:1] == "<" or "Traceback" in said else said
    )


def in_answer(text: bytes) -> UpstreamFailure:
    """Of an error that came with a 200. vLLM and LMI give its status as `code`, and TGI a word."""
    code = openai.read_error(text)[1].get("code")
    usual = 422 if b'"error_type":"validation"' in text else 500
    found = by_status(code if isinstance(code, int) and 400 <= code < 600 else usual, text)
    return found._replace(what="sent an error")


def to_error(model: str, failures: Sequence[UpstreamFailure]) -> OpenAIError:
    """`failures` has one for each upstream that was tried."""
    last, kinds = failures[-1], {failure.kind for failure in failures}
    lines = b"x-should-retry: false\r\n" if len(failures) > 1 else b""
    if last.kind is FailureKind.MISTAKE:
        said = last.said or f"The upstream {last.what}"
        return OpenAIError(last.status, said, lines, **last.fields or {})
    start = "its upstream" if len(failures) == 1 else f"{len(failures)} upstreams failed; the last"
    message = f"Model `{model}`: {start} {last.what}" + (last.said and f": {last.said}")
    if kinds == {FailureKind.THROTTLED}:
        wait = math.ceil(max(1, min(failure.wait for failure in failures)))
        lines += b"Retry-After: %d\r\n" % wait
        return OpenAIError(429, message, lines, code="rate_limit_exceeded")
    if last.kind is FailureKind.LATE:
        return OpenAIError(504, message, lines, code="upstream_timeout")
    return OpenAIError(502, message, lines, code="upstream_error")
