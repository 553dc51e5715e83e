"""A line in the log for each request. No line has a client's or an upstream's own text."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

from modelport.gateway.exchange import GatewayExchange
from modelport.gateway.metrics import GatewayMetrics
from modelport.gateway.upstreams.failures import FailureKind, UpstreamFailure
from modelport.telemetry import json_lines

_BATCH_SECONDS = 0.05  # one write for many lines (benchmark `w6`)


class AccessLog:
    """The writer of the requests' lines, in batches. It also counts each request in `metrics`."""

    def __init__(self, writers: Sequence[Callable[[str], None]], as_json: bool) -> None:
        self.as_json = as_json
        self.metrics = GatewayMetrics()
        self._writers = writers
        self._lines: list[str] = []

    def record(self, exchange: GatewayExchange) -> None:
        seconds = time.monotonic() - exchange.began
        key = exchange.key.name if exchange.key else "-"
        self.metrics.count(exchange, key, seconds)
        if self.as_json:
            fields = {
                "key": key,
                "path": exchange.path,
                "status": exchange.status,
                "ms": round(seconds * 1000, 3),
                "prompt_tokens": exchange.prompt_tokens,
                "completion_tokens": exchange.completion_tokens,
                "estimated": exchange.estimated,
                "tries": exchange.tries,
                "error": exchange.error,
            }
            self._add(_json("info", "request", exchange, fields))
            return
        labels = _labels(key, exchange.path, exchange.model, exchange.endpoint)
        tenths = int(seconds * 10_000 + 0.5)  # of a millisecond; formatting a float is slow
        rough = "~" if exchange.estimated else ""
        why = exchange.error and f" why={_quoted(exchange.error)}"
        self._add(
            f"I id={exchange.id.decode()} {labels} status={exchange.status} "
            f"ms={tenths // 10}.{tenths % 10} prompt_tokens={rough}{exchange.prompt_tokens} "
            f"completion_tokens={rough}{exchange.completion_tokens} tries={exchange.tries}{why}\n"
        )

    def failed(self, exchange: GatewayExchange, failure: UpstreamFailure) -> None:
        if failure.kind is not FailureKind.CLIENT_ERROR:
            self.metrics.failures[exchange.model, exchange.endpoint, failure.kind.value] += 1
            self._add(
                _json("warning", "an upstream failed", exchange, {"error": failure.what})
                if self.as_json
                else f"W id={exchange.id.decode()} model={_quoted(exchange.model)} "
                f"endpoint={_quoted(exchange.endpoint)} failed={_quoted(failure.what)}\n"
            )

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        if lines:
            self.write("".join(lines))

    def write(self, text: str) -> None:
        for write in self._writers:
            write(text)

    def _add(self, line: str) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        self._lines.append(line if self.as_json else _timestamp(int(time.time())) + line)


def _json(level: str, message: str, exchange: GatewayExchange, more: dict[str, object]) -> str:
    fields = {
        "request_id": exchange.id.decode(),
        "trace_id": exchange.span and exchange.span.trace_id,
        "model": exchange.model,
        "endpoint": exchange.endpoint,
    }
    known = {name: value for name, value in (fields | more).items() if value != "-"}
    return json_lines.line(time.time(), level, message, known) + "\n"


@lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime(second))


@lru_cache(maxsize=1024)
def _labels(key: str, path: str, model: str, endpoint: str) -> str:
    return f"key={_quoted(key)} path={path} model={_quoted(model)} endpoint={_quoted(endpoint)}"


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w./:@+-]+", text) else json.dumps(text)
