"""Tell of single requests: in the log, in traces, and in the list of recent errors."""

import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from modelport.core.errors import ServingError, clip
from modelport.core.messages import Request
from modelport.core.spec import ModelSpec
from modelport.core.trace_context import MOST_ID, TraceContext

if TYPE_CHECKING:
    from modelport.telemetry.spans import Span, Spans

log = logging.getLogger(__name__)

_KEPT, _MOST_TEXT = 50, 500


class BatchTrace(NamedTuple):
    instance: str
    requests: int
    rows: int
    began: int
    ended: int
    durations: tuple[int, int, int]  # in the worker: of the inputs, the model and the outputs


@dataclass(slots=True)
class RequestTrace:
    """Of one request."""

    span: "Span | None"
    batch: BatchTrace | None = None  # the last that it ran in
    batches: int = 0


@dataclass(slots=True)
class RecentError:
    time: float
    model: str
    message: str
    request_id: str
    count: int = 1


class RequestLog:
    """Unless it is `on`, it hears only of errors."""

    def __init__(self, spans: "Spans | None" = None, log_requests: bool = False) -> None:
        self.spans = spans
        self._log_requests = log_requests
        self.on = log_requests or spans is not None
        self.recent_errors: deque[RecentError] = deque(maxlen=_KEPT)
        self._ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count(1))

    def begin(self, spec: ModelSpec, request: Request, now: int) -> RequestTrace:
        """From now on the request's `origin` is that for the requests that it leads to."""
        origin, id, span = request.trace_context, id_of(request) or next(self._ids), None
        headers = {}
        if self.spans is not None:
            about: dict[str, str | int] = {
                "modelport.model": spec.name,
                "modelport.version": spec.version,
                "modelport.request_id": id,
            }
            inner = origin is not None and origin.inner
            span = self.spans.begin(f"infer {spec.name}", origin, now, about, inner)
            headers = span.headers()
        request.trace_context = TraceContext(id, inner=True, **headers)
        return RequestTrace(span)

    def end(
        self,
        watch: RequestTrace,
        spec: ModelSpec,
        request: Request,
        times: tuple[int, int, int],
        error: ServingError | None,
    ) -> None:
        """`times` are when it arrived, first ran, and ended."""
        arrived, started, now = times
        outcome, span = "OK" if error is None else error.code.name, watch.span
        if span is not None and span.recording:
            _add_parts(span, watch, arrived, started, now)
            span.end(now, "" if error is None else outcome)
        if self._log_requests:
            fields = {
                "request_id": id_of(request),
                "trace_id": span and span.trace_id,
                "model": spec.name,
                "version": spec.version,
                "outcome": outcome,
                "ms": round((now - arrived) / 1e6, 3),
                "queue_ms": round((started - arrived) / 1e6, 3),
                "batch_rows": watch.batch and watch.batch.rows,
                "error": error and clip(error.message, _MOST_TEXT),
            }
            log.info("request", extra={"fields": fields, "terse": True})

    def identify(self, request: Request) -> str:
        """The request's id, which is made up now if it has none."""
        if not id_of(request):
            request.trace_context = (request.trace_context or TraceContext())._replace(
                id=next(self._ids)
            )
        return id_of(request)

    def record_error(self, model: str, message: str, request: Request | None = None) -> None:
        """Something went wrong. A run of the same takes one place in the list."""
        message, id = clip(message, _MOST_TEXT), id_of(request) if request else ""
        last = self.recent_errors[-1] if self.recent_errors else None
        if last is not None and (last.model, last.message) == (model, message):
            last.time, last.request_id, last.count = time.time(), id, last.count + 1
        else:
            self.recent_errors.append(RecentError(time.time(), model, message, id))


def id_of(request: Request) -> str:
    return (request.trace_context and request.trace_context.id) or request.id[:MOST_ID]


def log_fields(model: str, requests: Iterable[Request]) -> dict[str, object]:
    """The `extra` of a line that a worker logs while it holds these."""
    ids = [id for request in itertools.islice(requests, 64) if (id := id_of(request))]
    return {"fields": {"model": model, "request_ids": ids}}


def _add_parts(span: "Span", watch: RequestTrace, arrived: int, started: int, now: int) -> None:
    """A worker tells how long its model took, and not when, so that is put at the batch's start."""
    if started > arrived:
        span.part("queue", arrived, {}).end(started)
    if (batch := watch.batch) is None:
        return
    about: dict[str, str | int] = {
        "modelport.instance": batch.instance,
        "modelport.batch.requests": batch.requests,
        "modelport.batch.rows": batch.rows,
        "modelport.batches": watch.batches,
    }
    began, ended = max(started, batch.began), min(now, batch.ended)
    part = span.part("batch", began, about)
    start = min(ended, began + batch.durations[0])
    part.part("model", start, {}).end(min(ended, start + batch.durations[1]))
    part.end(ended)
