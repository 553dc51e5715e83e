"""Gather numbers from a job's output by patterns, as SageMaker's metric definitions do."""

import json
import math
import re
import time
from contextlib import suppress
from pathlib import Path

_LONGEST_LINE = 1 << 16


class MetricScraper:
    """Each number is a line of JSON in a file, at once."""

    def __init__(self, patterns: dict[str, re.Pattern[str]], path: Path) -> None:
        self._patterns = patterns
        self._path = path
        self._rest: dict[str, bytes] = {}  # of each host's last line
        self._seen: dict[str, tuple[int, float, float, float]] = {}  # count, last, least, most
        if patterns:
            path.write_bytes(b"")

    def read(self, host: str, data: bytes) -> None:
        if not self._patterns:
            return
        *lines, rest = (self._rest.get(host, b"") + data).replace(b"\r", b"\n").split(b"\n")
        self._rest[host] = rest[-_LONGEST_LINE:]
        texts = [line[:_LONGEST_LINE].decode(errors="replace") for line in lines]
        rows = [
            row
            for text in texts
            for name, pattern in self._patterns.items()
            for found in pattern.finditer(text)
            if (row := self._note(host, name, found[1]))
        ]
        if rows:
            with suppress(OSError), self._path.open("a") as file:  # the summary still has them
                file.writelines(rows)

    def summary(self) -> list[str]:
        lines = []
        for name in self._patterns:
            count, last, least, most = self._seen.get(name, (0, 0, 0, 0))
            told = f"last {last:g}, least {least:g}, most {most:g}, of {count}"
            lines.append(f"{name}: {told if count else 'its pattern matched no number'}")
        return lines

    def _note(self, host: str, name: str, text: str | None) -> str:
        try:
            value = float((text or "").rstrip(".,;"))
        except ValueError:
            return ""
        count, _, least, most = self._seen.get(name, (0, value, math.inf, -math.inf))
        self._seen[name] = count + 1, value, min(least, value), max(most, value)
        shown = value if math.isfinite(value) else str(value)
        row = {
            "version": 1,
            "time": round(time.time(), 3),
            "host": host,
            "name": name,
            "value": shown,
        }
        return json.dumps(row) + "\n"
