"""Read the usual request head in one step, with no callback for each header (benchmark `w1`).

This only splits a head into its parts, and llhttp decides whether it is valid. A compiled build has
`plain_head.pyx` in its place.
"""

import httptools

# The method, the target, the headers by lower-case names, their names as sent, where the body
# starts, and its Content-Length.
Head = tuple[bytes, bytes, dict[bytes, bytes], list[bytes], int, int]

# These change how a request or its connection is read.
_SPECIAL = frozenset([b"expect", b"proxy-connection", b"transfer-encoding", b"upgrade"])


def read(data: bytes, max_size: int) -> Head | None:
    """Return the head of an HTTP/1.1 POST or GET that keeps its connection, or else None.

    Each header must come once, as `Name: value`.
    """
    end = data.find(b"\r\n\r\n", 0, max_size)
    if end < 0 or not data.startswith((b"POST /", b"GET /")):
        return None
    line, *lines = data[:end].split(b"\r\n")
    start = line.split(b" ")
    if len(start) != 3 or start[2] != b"HTTP/1.1":
        return None
    headers, names = {}, []
    for line in lines:
        name, _, value = line.partition(b": ")
        if value[:1] <= b" " or b":" in name:
            return None
        headers[name.lower()] = value
        names.append(name)
    if len(headers) < len(names) or not _SPECIAL.isdisjoint(headers):
        return None
    if headers.get(b"connection", b"keep-alive").lower() != b"keep-alive":
        return None
    try:
        httptools.HttpRequestParser(None).feed_data(data[: end + 4])
    except httptools.HttpParserError:
        return None
    return start[0], start[1], headers, names, end + 4, int(headers.get(b"content-length", 0))
