"""A line in the log for each request. No line has a caller's or an upstream's own text."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.gateway.exchange import GatewayExchange
from modelport.gateway.metrics import GatewayMetrics
from modelport.gateway.upstreams.failures import FailureKind, UpstreamFailure
from modelport.telemetry import json_lines
from modelport.telemetry.background_writer import BackgroundWriter

_GATHER_SECONDS = 0.05  # one write for many lines (benchmark `w6`)
_FILE_SIZE, _OLD_FILES = 16 << 20, 32


class AccessLog:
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
                "error": exchange.why,
            }
            self._add(_json("info", "request", exchange, fields))
            return
        about, rough = (
            _about(key, exchange.path, exchange.model, exchange.endpoint),
            "~" * exchange.estimated,
        )
        self._add(
            f"I id={exchange.id.decode()} {about} status={exchange.status} ms={seconds * 1000:.1f} "
            f"prompt_tokens={rough}{exchange.prompt_tokens} "
            f"completion_tokens={rough}{exchange.completion_tokens} tries={exchange.tries}"
            f"{exchange.why and f' why={_word(exchange.why)}'}\n"
        )

    def failed(self, exchange: GatewayExchange, failure: UpstreamFailure) -> None:
        if failure.kind is not FailureKind.MISTAKE:
            self.metrics.failures[exchange.model, exchange.endpoint, failure.kind.value] += 1
            self._add(
                _json("warning", "an upstream failed", exchange, {"error": failure.what})
                if self.as_json
                else f"W id={exchange.id.decode()} model={_word(exchange.model)} "
                f"endpoint={_word(exchange.endpoint)} failed={_word(failure.what)}\n"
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
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self.flush)
        self._lines.append(line if self.as_json else _clock(int(time.time())) + line)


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
def _clock(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime(second))


@lru_cache(maxsize=1024)
def _about(key: str, path: str, model: str, endpoint: str) -> str:
    return f"key={_word(key)} path={path} model={_word(model)} endpoint={_word(endpoint)}"


def _word(text: str) -> str:
    return text if re.fullmatch(r"[\w./:@+-]+", text) else json.dumps(text)


def sink(path: Path) -> BackgroundWriter:
    """Open a rotating log file, which several gateways may share. Raises SetupError."""
    from concurrent_log_handler import ConcurrentRotatingFileHandler

    class Handler(ConcurrentRotatingFileHandler):
        def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
            raise  # noqa: PLE0704 (the writer warns once, where logging would print each traceback)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise SetupError(f"ENV_LOG_DIR: {path} cannot be written: {error.strerror}") from None
    handler = Handler(path, "a", _FILE_SIZE, _OLD_FILES, "utf-8", keep_file_open=False)
    handler.terminator = ""
    return BackgroundWriter(
        str(path), lambda data: handler.emit(logging.makeLogRecord({"msg": data.decode()}))
    )
