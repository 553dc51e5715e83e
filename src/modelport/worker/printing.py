"""Standard output and error for a model, on which printing cannot raise."""

from __future__ import annotations

import io
import sys
from typing import Any


class _Output(io.FileIO):
    """A descriptor that drops what cannot be written, as on a full disk or a closed terminal."""

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and (written := super().write(rest)):
                rest = rest[written:]
        except OSError:
            pass
        return size


class _Stream(io.TextIOWrapper):
    """A text stream that stays open, so that closing it in one request fails no later one."""

    def close(self) -> None:
        pass


def make_safe() -> None:
    """Replace both streams. Characters that their encoding lacks are written as escapes."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None:
            raw = _Output(stream.fileno(), "w", closefd=False)
            safe = _Stream(raw, stream.encoding, "backslashreplace", write_through=True)
            setattr(sys, name, safe)
