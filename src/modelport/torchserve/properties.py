"""Java's .properties format."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from modelport.core.errors import SetupError
from modelport.formats.documents import read_text

_BLANK = " \t\f"
_PAIR = re.compile(r"((?:\\.|[^\\=: \t\f])*)[ \t\f]*[=:]?[ \t\f]*(.*)", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_SURROGATES = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_LETTERS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}
_WRITTEN = {c: f"\\{c}" for c in "\\=:#! "} | {v: f"\\{k}" for k, v in _LETTERS.items()}


class Property(NamedTuple):
    text: str
    origin: str  # `path:line`, or the name of a flag or a variable


def read(path: Path) -> dict[str, Property]:
    found = {}
    for number, line in _logical_lines(read_text(path)):
        origin, pair = f"{path}:{number}", _PAIR.fullmatch(line)
        assert pair
        found[_unescape(pair[1], origin)] = Property(_unescape(pair[2], origin), origin)
    return found


def write(values: Mapping[str, str]) -> str:
    """In ASCII, which reads the same in every encoding that Java may assume."""
    return "".join(f"{_escape(key, ' ')}={_escape(value, '^ ')}\n" for key, value in values.items())


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """An odd number of backslashes at a line's end joins the next to it."""
    begun, first = None, 0
    for number, whole in enumerate([*text.split("\n"), ""], 1):
        line = whole.lstrip(_BLANK)
        if begun is None:
            if line[:1] in ("", "#", "!"):
                continue
            begun, first = "", number
        if (len(line) - len(line.rstrip("\\"))) % 2:
            begun += line[:-1]
        else:
            yield first, begun + line
            begun = None


def _unescape(text: str, origin: str) -> str:
    def character(match: re.Match[str]) -> str:
        if match[1] == "u":
            raise SetupError(
                f"{origin}: `\\u` needs four hexadecimal digits; a backslash is `\\\\`"
            )
        return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _LETTERS.get(match[1], match[1])

    return _SURROGATES.sub(
        lambda pair: pair[0].encode("utf-16", "surrogatepass").decode("utf-16"),
        _ESCAPE.sub(character, text),
    )


def _escape(text: str, spaces: str) -> str:
    def escape(match: re.Match[str]) -> str:
        units = match[0].encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        return _WRITTEN.get(match[0]) or "".join(f"\\u{unit}" for unit in units)

    return re.sub(rf"[\\=:#!]|[^ -~]|{spaces}", escape, text)
