"""Whether traces go to an OpenTelemetry collector. This imports its SDK only if they do."""

import logging
import os
from dataclasses import astuple, dataclass, field
from typing import TYPE_CHECKING

from modelport.core import extras
from modelport.core.errors import SetupError

if TYPE_CHECKING:
    from modelport.telemetry.spans import Spans

log = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


@dataclass(frozen=True)
class Export:
    """The exporter's settings from Triton's flags. The rest is left to the SDK's own variables."""

    url: str | None = None
    resource: dict[str, str] = field(default_factory=dict)
    rate: int | None = None  # one request in so many, of those that bring no trace


def open_spans(flags: Export | None, service: str) -> "Spans | None":
    """The exporter, if tracing is on.

    A cluster may set the variables for all its pods, so those alone never stop the server.
    """
    off = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    off |= os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none"
    if flags is None and (off or not any(map(os.environ.get, _ENDPOINTS))):
        return None
    try:
        from modelport.telemetry.spans import Spans

        return Spans(service, *astuple(flags or Export()))
    except ModuleNotFoundError:
        problem = f"tracing needs OpenTelemetry's SDK: {extras.command('otel')}"
    except (SetupError, ValueError) as error:
        problem = str(error)
    if flags is not None:
        raise SetupError(problem)
    log.warning("No traces are sent: %s", problem)
    return None
