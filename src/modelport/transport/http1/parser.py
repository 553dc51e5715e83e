"""Turn a connection's bytes into complete HTTP/1.1 requests. Parsing is llhttp's job."""

from collections.abc import Callable
from typing import NamedTuple

import httptools

from modelport.transport.connections import COMPLETED
from modelport.transport.exchange import RequestHead, add_field

_KEPT_HEADS, _KEPT_HEAD_SIZE = 32, 1024


class BodyLimit(NamedTuple):
    """The largest body in bytes, and the setting that an error names."""

    size: int
    setting: str = "--http-max-input-size"


class BadRequestError(Exception):
    """A rejected request, after which nothing more can be read from its connection."""

    def __init__(self, status: int, message: str, body: bytes = b"", headers: bytes = b"") -> None:
        """A dialect's own response comes as `body` and `headers`."""
        self.status = status
        self.message = message
        self.body = body
        self.headers = headers


class RequestParser:
    """A parser of one connection's requests. It caches the heads that repeat (benchmark `w1`)."""

    def __init__(
        self,
        limit: BodyLimit,
        max_head: int,
        accept: Callable[[RequestHead, bytes], None],
        expect_body: Callable[[RequestHead], bool],
    ) -> None:
        """`expect_body` gets each head whose body comes later, and says whether to keep that."""
        self._max_body, self._setting = limit
        self._max_head = max_head
        self.progress = 0  # grows as a request comes
        self._accept = accept
        self._expect_body = expect_body
        self._parser = httptools.HttpRequestParser(self)
        self._known: dict[bytes, tuple[RequestHead, int]] = {}  # with its Content-Length
        self._candidate: bytes | None = None  # the bytes of the next head to be completed
        self._awaited: RequestHead | None = None  # a cached one; `_body_size` is what it lacks
        self.reading = False  # a request has begun, and is not complete yet
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._names: list[bytes] = []
        self._chunks: list[bytes | memoryview] = []
        self._head_size = 0
        self._body_size = 0
        self._unreported = 0
        self._head: RequestHead | None = None  # once complete; later fields are trailers
        self._announced = False  # to `expect_body`
        self._keeps = True
        self.buffered = 0  # bytes of the body that has begun

    def feed(self, data: bytes) -> None:
        """Call `accept` for each request that is now complete. Raises BadRequestError."""
        if self._awaited is not None:
            self._gather(self._awaited, data, 0)
            return
        if not self.reading:
            end = data.find(b"\r\n\r\n", 0, _KEPT_HEAD_SIZE)
            text = data[: max(end, 0)]
            if (known := self._known.get(text)) is not None:
                head, size = known
                if len(data) - end - 4 == size:
                    self._accept(head, data[end + 4 :])
                    return
                if len(data) - end - 4 < size and b"expect" not in head.headers:
                    self.reading, self._awaited, self._body_size = True, head, size
                    self._keeps = self._expect_body(head)
                    self._gather(head, data, end + 4)
                    return
            self._candidate = text if text[:1].isalpha() else None
        self._unreported += len(data)
        self.progress += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, BadRequestError):
                raise error.__context__ from None
            raise BadRequestError(400, f"the request is not valid HTTP/1.1: {error}") from None
        if self._unreported > self._max_head:  # the parser holds a header back until it ends
            raise self._head_too_large()
        if self._head is not None and not self._announced:
            self._announce(self._head)

    def close(self) -> None:
        """Let go of a half-read body now; the parser's cycle would hold it until a collection."""
        self._reset()

    def on_message_begin(self) -> None:
        self.reading = True

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_size += len(name) + len(value) + 4
        if self._head is not None:  # a trailer, which a proxy in front has not checked
            if self._head_size > self._max_head:
                raise self._head_too_large()
            return
        key = name.lower()
        if key in self._headers:
            add_field(self._headers, key, value)
        else:
            self._headers[key] = value
            self._names.append(name)

    def on_headers_complete(self) -> None:
        self._unreported = 0
        headers, parser = self._headers, self._parser
        if len(self._target) + self._head_size > self._max_head:
            raise self._head_too_large()
        if int(headers.get(b"content-length", 0)) > self._max_body:
            raise self._body_too_large(headers[b"content-length"].decode().strip())
        if parser.should_upgrade():
            return
        keep_alive, http10 = parser.should_keep_alive(), parser.get_http_version() != "1.1"
        head = RequestHead(parser.get_method(), self._target, headers, keep_alive, http10)
        head.names, self._head = self._names, head
        if b"expect" in headers:
            self._announce(head)

    def on_body(self, chunk: bytes) -> None:
        self._unreported = 0
        self._body_size += len(chunk)
        if self._body_size > self._max_body:
            raise self._body_too_large(f"over {self._max_body}")
        if self._keeps:
            self._chunks.append(chunk)
            self.buffered += len(chunk)

    def on_message_complete(self) -> None:
        head = self._head
        if head is None:  # it offers an upgrade
            return
        body = b"".join(self._chunks)
        if self._candidate and head.keep_alive and b"transfer-encoding" not in head.headers:
            if len(self._known) >= _KEPT_HEADS:
                self._known.clear()
            self._known[self._candidate] = head, self._body_size
        self._reset()
        self.progress += COMPLETED
        self._accept(head, body)

    def _announce(self, head: RequestHead) -> None:
        self._announced, self._keeps = True, self._expect_body(head)
        if not self._keeps:
            self._chunks, self.buffered = [], 0

    def _gather(self, head: RequestHead, data: bytes, start: int) -> None:
        """Collect the body of a cached head past the parser, which would copy it (`w3-binary`)."""
        end = min(len(data), start + self._body_size)
        if self._keeps:
            self._chunks.append(memoryview(data)[start:end] if start or end < len(data) else data)
            self.buffered += end - start
        self._body_size -= end - start
        self.progress += len(data)
        if not self._body_size:
            body = b"".join(self._chunks)
            self._reset()
            self.progress += COMPLETED
            self._accept(head, body)
            if end < len(data):
                self.feed(data[end:])

    def _reset(self) -> None:
        self.reading, self._candidate, self._awaited = False, None, None
        self._target, self._headers, self._names, self._chunks = b"", {}, [], []
        self._head_size = self._body_size = self._unreported = self.buffered = 0
        self._head, self._announced, self._keeps = None, False, True

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer h2c, and the parser then stops short of the body.

        So the request is read again, without the offer.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            raise BadRequestError(405, "Method Not Allowed: this server is not a proxy")
        names = {name.lower(): name for name in self._names if name.lower() != b"upgrade"}
        lines = [b"%b: %b\r\n" % (name, self._headers[key]) for key, name in names.items()]
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, b"".join(lines))
        self._reset()
        self._parser = httptools.HttpRequestParser(self)
        self.feed(head + rest)

    def _body_too_large(self, size: str) -> BadRequestError:
        limit = f"{self._max_body} ({self._setting})"
        return BadRequestError(413, f"the body has {size} bytes; the limit is {limit}")

    def _head_too_large(self) -> BadRequestError:
        limit = f"{self._max_head} bytes (--max-header-size)"
        return BadRequestError(431, f"the request's line and headers are longer than {limit}")
