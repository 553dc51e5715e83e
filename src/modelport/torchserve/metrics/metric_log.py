"""`metrics_mode=log`: samples as lines of ts_metrics.log and model_metrics.log."""

import logging
import re
import time
from logging.handlers import RotatingFileHandler
from pathlib import Path

from modelport.telemetry.model_metrics import Labels
from modelport.torchserve.metrics.samples import Declared

log = logging.getLogger(__name__)

Entry = tuple[float, str, Declared, Labels, float, str | None]

_MAX_WAITING = 500_000  # samples; more are dropped while the disk is stalled
_FILE_SIZE, _OLD_FILES = 100 << 20, 5
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class MetricLog:
    """The samples that wait to be logged, and the two rotating files that they go to."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: list[Entry] = []
        self._files: dict[str, RotatingFileHandler] = {}
        self._broken = False

    def add(
        self, name: str, declared: Declared, labels: Labels, number: float, requests: str | None
    ) -> None:
        """Queue a sample. This is a `Sink`."""
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append((time.time(), name, declared, labels, number, requests))

    def take(self) -> list[Entry]:
        taken, self._waiting = self._waiting, []
        return [] if self._broken else taken

    def write(self, entries: list[Entry]) -> None:
        """Append the entries to their files. Blocks."""
        lines: dict[str, list[str]] = {}
        starts: dict[tuple[str, Labels], tuple[str, str]] = {}
        second, clock = 0, ""
        for moment, name, declared, labels, number, requests in entries:
            if int(moment) != second:
                second = int(moment)
                clock = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(second))
            if (name, labels) not in starts:
                starts[name, labels] = _fixed_parts(name, declared[1], labels)
            before, after = starts[name, labels]
            ids = "" if requests is None else f",requestID:{requests}"
            file = "ts_metrics.log" if requests is None else "model_metrics.log"
            lines.setdefault(file, []).append(
                f"{clock},{int(moment % 1 * 1000):03} - {before}{float(number)}{after}{ids}"
                f",timestamp:{second}"
            )
        try:
            for file, file_lines in lines.items():
                self._file(file).emit(logging.makeLogRecord({"msg": "\n".join(file_lines)}))
        except OSError as error:
            self._broken = True
            log.warning("Metrics are not logged: %s; METRICS_LOCATION moves them", error)

    def _file(self, name: str) -> RotatingFileHandler:
        if name not in self._files:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._files[name] = RotatingFileHandler(
                self._folder / name, "a", _FILE_SIZE, _OLD_FILES, "utf-8", errors="replace"
            )
        return self._files[name]


def _fixed_parts(name: str, unit: str, labels: Labels) -> tuple[str, str]:
    """Return the text before a sample's number, and after it. The last label is the host's."""
    dimensions = ",".join(f"{key}:{value}" for key, value in labels[:-1])
    after = f"|#{dimensions}|#hostname:{labels[-1][1]}"
    return _CONTROL.sub(" ", f"{name}.{unit}:"), _CONTROL.sub(" ", after)
