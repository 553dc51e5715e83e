"""Spans with W3C context, by way of OpenTelemetry's SDK, which sends them from a thread."""

import os
import threading
import time
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import modelport
from modelport.core.errors import SetupError, clip
from modelport.core.trace_context import TraceContext

Attributes = Mapping[str, str | int | bool]

_W3C = TraceContextTextMapPropagator()
_CLOSE_TIMEOUT = 3.0  # seconds, for a collector that does not respond


class Span:
    """An OpenTelemetry span whose times are by `time.monotonic_ns`."""

    def __init__(self, tracer: trace.Tracer, span: trace.Span, shift: int) -> None:
        """`shift` leads from there to the wall clock, and is the same for a span's parts."""
        self._tracer, self._span, self._shift = tracer, span, shift

    @property
    def recording(self) -> bool:
        return self._span.is_recording()

    @property
    def trace_id(self) -> str:
        return trace.format_trace_id(self._span.get_span_context().trace_id)

    def headers(self) -> dict[str, str]:
        """The trace headers for a request that is made on its behalf."""
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def part(self, name: str, start: int, attributes: Attributes, remote: bool = False) -> "Span":
        context = trace.set_span_in_context(self._span)
        kind = SpanKind.CLIENT if remote else SpanKind.INTERNAL
        span = self._tracer.start_span(name, context, kind, attributes, (), start + self._shift)
        return Span(self._tracer, span, self._shift)

    def end(self, now: int, failure: str = "", attributes: Attributes | None = None) -> None:
        """`failure` is a word of ours, since a message may quote the request."""
        self._span.set_attributes(attributes or {})
        if failure:
            self._span.set_attribute("error.type", failure)
            self._span.set_status(StatusCode.ERROR)
        self._span.end(now + self._shift)


class Spans:
    """The span exporter. Its provider is not the global one, which an embedding program keeps."""

    def __init__(
        self, service: str, url: str | None, attributes: dict[str, str], rate: int | None
    ) -> None:
        resource = Resource.create(attributes)
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": service}))
        sampler = None
        if rate is not None:
            sampler = sampling.ParentBasedTraceIdRatio(rate and 1 / rate)
        exporter = _exporter(url)
        self._provider = TracerProvider(sampler, resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("modelport", modelport.__version__)

    def begin(
        self,
        name: str,
        parent: TraceContext | None,
        now: int,
        attributes: Attributes,
        inner: bool = False,
    ) -> Span:
        """Start a request's span. An invalid `traceparent` is ignored, as the standard says."""
        context = Context()
        if parent is not None and parent.traceparent:
            headers = {"traceparent": parent.traceparent, "tracestate": _state(parent.tracestate)}
            context = _W3C.extract(headers, context)
        shift = time.time_ns() - time.monotonic_ns()
        kind = SpanKind.INTERNAL if inner else SpanKind.SERVER
        span = self._tracer.start_span(name, context, kind, attributes, (), now + shift)
        return Span(self._tracer, span, shift)

    def close(self) -> None:
        """Send what is left. Blocks."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSE_TIMEOUT)


def _state(text: str) -> str:
    return text if text.isascii() and text.isprintable() else ""


def _exporter(url: str | None) -> Any:
    names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, names)), "http/protobuf").strip()
    if url or protocol == "http/protobuf":
        module = import_module("opentelemetry.exporter.otlp.proto.http.trace_exporter")
        return module.OTLPSpanExporter(url if not url or "://" in url else f"http://{url}")
    if protocol != "grpc":
        raise SetupError(f"OTLP's protocol is `{clip(protocol)}`; expected http/protobuf or grpc")
    try:
        module = import_module("opentelemetry.exporter.otlp.proto.grpc.trace_exporter")
    except ModuleNotFoundError:
        raise SetupError(
            "OTLP over gRPC needs: pip install opentelemetry-exporter-otlp-proto-grpc"
        ) from None
    return module.OTLPSpanExporter()
