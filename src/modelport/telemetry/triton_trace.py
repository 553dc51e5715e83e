"""Triton's trace settings, and the file of sampled requests' timestamps that they control."""

import json
import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from modelport.core.errors import Code, ServingError, clip, listing
from modelport.core.spec import ModelSpec

log = logging.getLogger(__name__)

_LEVELS = ("OFF", "TIMESTAMPS", "TENSORS")
_MINIMUM = {"trace_rate": 0, "trace_count": -1, "log_frequency": 0}


@dataclass(frozen=True)
class Trace:
    """The trace settings of the server, or of one model."""

    trace_level: tuple[str, ...] = ("OFF",)
    trace_rate: int = 1000  # one request in so many
    trace_count: int = -1  # how many more to take; -1 for no end
    log_frequency: int = 0  # traces in each numbered file; 0 for one file with no number


class Tracer:
    """The writer of Triton's trace files.

    A model's settings override the server's, which override those of the command line.
    """

    def __init__(self, file: str, initial: Mapping[str, object]) -> None:
        self._file = file
        self._initial = replace(Trace(), **_parse(initial))
        self._changes: dict[str | None, dict[str, Any]] = {}
        self._seen: Counter[str] = Counter()
        self._written = 0
        self._begun: str | None = None  # the file that is being filled
        self._files = self._in_file = 0
        self.on = False
        self.update(None, {})

    def settings(self, model: str | None) -> dict[str, str | list[str]]:
        trace = self._of(model)
        return {
            "trace_level": list(trace.trace_level),
            **{name: str(getattr(trace, name)) for name in _MINIMUM},
            "trace_file": self._file,
            "trace_mode": "triton",
        }

    def update(self, model: str | None, values: Mapping[str, object]) -> None:
        """Apply all values (None clears a setting), or raise ServingError and apply none."""
        merged = self._changes.get(model, {}) | _parse(values)
        changes = self._changes | {model: {k: v for k, v in merged.items() if v is not None}}
        on = [name for name in changes if self._of(name, changes).trace_level != ("OFF",)]
        if on and not self._file:
            raise ServingError("tracing needs a file; pass --trace-config triton,file=FILE")
        if "TENSORS" in self._of(model, changes).trace_level:
            log.warning("Traces hold timestamps only; the level TENSORS adds nothing")
        self._changes, self.on = changes, bool(on)

    def record(self, spec: ModelSpec, id: str, arrived: int, started: int, ended: int) -> None:
        trace = self._of(spec.name)
        if trace.trace_level == ("OFF",) or not trace.trace_rate or not trace.trace_count:
            return
        self._seen[spec.name] += 1
        if self._seen[spec.name] % trace.trace_rate:
            return
        if trace.trace_count > 0:
            owner = spec.name if "trace_count" in self._changes.get(spec.name, ()) else None
            self._changes[owner]["trace_count"] = trace.trace_count - 1
        self._written += 1
        number = self._written
        moments = {
            "REQUEST_START": arrived,
            "QUEUE_START": arrived,
            "COMPUTE_START": started,
            "COMPUTE_END": ended,
            "REQUEST_END": ended,
        }
        head = {"id": number, "model_name": spec.name, "model_version": spec.version}
        records = [
            head | ({"request_id": id} if id else {}),
            {"id": number, "timestamps": [{"name": k, "ns": ns} for k, ns in moments.items()]},
        ]
        self._append(json.dumps(records)[1:].encode(), trace.log_frequency)

    def _of(self, model: str | None, changes: dict[str | None, Any] | None = None) -> Trace:
        changes = self._changes if changes is None else changes
        return replace(self._initial, **(changes.get(None, {}) | changes.get(model, {})))

    def _append(self, rest_of_array: bytes, per_file: int) -> None:
        """Add a trace, so that the file is a complete JSON array again."""
        if 0 < per_file <= self._in_file:
            self._files, self._in_file = self._files + 1, 0
        self._in_file += bool(per_file)
        path = f"{self._file}.{self._files}" if per_file else self._file
        begun, self._begun = self._begun == path and os.path.isfile(path), path
        try:
            with open(path, "r+b" if begun else "wb") as file:
                if begun:
                    file.seek(-1, os.SEEK_END)
                file.write((b",\n" if begun else b"[") + rest_of_array)
        except OSError as error:
            log.error("A trace cannot be written to %s: %s", path, error.strerror)


def _parse(values: Mapping[str, object]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for name, value in values.items():
        items = [str(item) for item in (value if isinstance(value, list) else [value])]
        if name == "trace_file":
            raise ServingError("`trace_file` cannot be changed by a call", Code.UNSUPPORTED)
        if name not in (known := [field.name for field in fields(Trace)]):
            raise ServingError(f"there is no setting `{clip(name)}`; expected {listing(known)}")
        if value is None or not items:
            parsed[name] = None
        elif name == "trace_level":
            if not {*items} <= {*_LEVELS} or ("OFF" in items and len(items) > 1):
                raise ServingError(
                    f"`trace_level` is {clip(items)}; expected OFF alone, TIMESTAMPS or TENSORS"
                )
            parsed[name] = tuple(level for level in _LEVELS if level in items)
        else:
            text = ",".join(items)
            if (
                not text.removeprefix("-").isdecimal()
                or len(text) > 10
                or int(text) < _MINIMUM[name]
            ):
                raise ServingError(
                    f"`{name}` is {clip(text)}; expected a whole number of {_MINIMUM[name]} or more"
                )
            parsed[name] = int(text)
    return parsed
