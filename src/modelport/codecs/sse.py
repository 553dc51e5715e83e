"""Cut server-sent events or JSON lines into whole events, wherever their pieces end."""

import codecs
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Generic, TypeVar

T = TypeVar("T")

_MAX_EVENT = 64 << 20  # in one event
_OTHER_FIELDS = (b"event:", b"id:", b"retry:")


class Mark(Enum):
    """An event that carries no JSON. Its value is its bytes on the wire."""

    DONE = b"data: [DONE]\n\n"
    COMMENT = b": keep-alive\n\n"


class EventReader(Generic[T]):
    """An incremental reader of JSON events. `parse` returns None for text that is incomplete.

    An event is given as soon as it is complete, since some servers end it with no blank line.
    """

    def __init__(self, parse: Callable[[bytes], T | None]) -> None:
        self._parse = parse
        self._rest = bytearray()  # of a line that has not ended
        self._lines: list[bytes] = []  # of an event that is not complete
        self._size = 0
        self._after_cr = False

    def feed(self, data: bytes) -> Iterator[tuple[bytes, T] | Mark]:
        """Yield each event with its text, on one line. Raises ValueError for a broken one."""
        if not data:
            return
        skip, self._after_cr = self._after_cr and data[:1] == b"\n", data[-1:] == b"\r"
        for line in data[skip:].splitlines(keepends=True):
            if line[-1:] not in b"\r\n":
                self._rest += line
                continue
            joined = bytes(self._rest) + line if self._rest else line
            self._rest.clear()
            if event := self._take(joined.rstrip()):
                yield event
        if self._size + len(self._rest) > _MAX_EVENT:
            raise ValueError(f"an event of over {_MAX_EVENT} bytes")
        if self._rest.endswith((b"}", b"]")) and not self._lines:
            text = _data_of(bytes(self._rest)) or b""
            if event := self._event(text.strip()):
                self._rest.clear()
                yield event

    def end(self) -> Iterator[tuple[bytes, T] | Mark]:
        """Yield an event that lacked only its line's end."""
        yield from self.feed(b"\n\n\n")

    def _take(self, line: bytes) -> tuple[bytes, T] | Mark | None:
        text = _data_of(line)
        if text is None:
            return Mark.COMMENT if line[:1] == b":" else None
        if text:
            self._lines.append(text)
            self._size += len(text)
        # An indented brace closes nothing but a part, and trying at each would take long.
        if not self._lines or (line and len(self._lines) > 1 and text[:1].isspace()):
            return None
        if event := self._event(b" ".join(self._lines).strip()):
            self._lines.clear()
            self._size = 0
        elif not line or self._lines[0].lstrip()[:1] != b"{" or self._has_two_starts():
            raise ValueError("an event that is not a JSON object")
        return event

    def _has_two_starts(self) -> bool:
        """In JSON lines no blank line follows a broken one, but only the next event."""
        lines = self._lines
        return len(lines) > 1 and lines[-1][:1] == b"{" and lines[-2][-1:] not in b"[,:"

    def _event(self, text: bytes) -> tuple[bytes, T] | Mark | None:
        if text == b"[DONE]":
            return Mark.DONE
        value = self._parse(text) if text[-1:] == b"}" else None
        return None if value is None else (text, value)


def _data_of(line: bytes) -> bytes | None:
    """None for a comment, and for a field that is not data."""
    line = line.removeprefix(codecs.BOM_UTF8)  # which the protocol allows before its first line
    if line.startswith(b"data:"):
        return line[5:].removeprefix(b" ")
    return None if line.startswith((b":", *_OTHER_FIELDS)) else line
