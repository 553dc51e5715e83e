"""Where a request comes from, by its headers: its id, and the trace that it is a part of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

HEADERS = (b"x-request-id", b"traceparent", b"tracestate")
MAX_ID = 128
_MAX_STATE = 512  # what W3C Trace Context asks everyone to pass on


class TraceContext(NamedTuple):
    """A request's `x-request-id` and W3C Trace Context headers."""

    id: str = ""
    traceparent: str = ""
    tracestate: str = ""
    inner: bool = False  # another model of this server made the request


def trace_context_of(headers: Mapping[bytes, bytes]) -> TraceContext | None:
    if b"traceparent" not in headers and b"x-request-id" not in headers:
        return None
    id, parent, state = (
        headers.get(name, b"")[:_MAX_STATE].decode("latin-1").strip() for name in HEADERS
    )
    return TraceContext(id[:MAX_ID], parent, state)
