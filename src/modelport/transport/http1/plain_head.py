"""Read the usual request head in one step, with no callback for each header (benchmark `w1`).

This only splits a head into its parts. llhttp still decides whether the request is valid.
"""

import re
from typing import Final

from modelport.transport.request_head import RequestHead

_TOKEN: Final = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]{1,64}")
# These change how a request or its connection is read.
_SPECIAL: Final = (b"expect", b"proxy-connection", b"transfer-encoding", b"upgrade")
_MAX_KEYS: Final = 1024
_SPACE: Final = 0x20

_keys: Final[dict[bytes, bytes]] = {}  # the names that were seen, each with its lower case


def read(text: bytes) -> RequestHead | None:
    """Return the head of an HTTP/1.1 POST or GET that keeps its connection, or else None.

    Each header must come once, as `Name: value`. `text` ends with the last one's value.
    """
    lines = text.split(b"\r\n")
    start = lines[0].split(b" ")
    if len(start) != 3 or start[2] != b"HTTP/1.1" or not start[1].startswith(b"/"):
        return None
    if start[0] != b"POST" and start[0] != b"GET":
        return None
    headers: dict[bytes, bytes] = {}
    names = []
    for index in range(1, len(lines)):
        name, _, value = lines[index].partition(b": ")
        key = _keys.get(name) or _key_of(name)
        if not key or not value or value[0] <= _SPACE:
            return None
        headers[key] = value
        names.append(name)
    connection = headers.get(b"connection")
    if len(headers) < len(names) or (connection and connection.lower() != b"keep-alive"):
        return None
    head = RequestHead(start[0], start[1], headers, True, False)
    head.names = names
    return head


def _key_of(name: bytes) -> bytes:
    """Return a name in lower case, or nothing if its header needs the general parser."""
    key = name.lower()
    if key in _SPECIAL or not _TOKEN.fullmatch(name):
        return b""
    if len(_keys) >= _MAX_KEYS:
        _keys.clear()
    _keys[name] = key
    return key
