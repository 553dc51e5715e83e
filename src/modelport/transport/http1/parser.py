"""Turn a connection's bytes into complete HTTP/1.1 requests. llhttp decides what is valid."""

import sys
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import httptools

from modelport.core.tensor import Buffer
from modelport.ipc.shared_memory import LARGE, message_buffer
from modelport.transport.connections import COMPLETED
from modelport.transport.http1 import plain_head
from modelport.transport.request_head import RequestHead, add_field

_read_plain_head: Final[Any] = plain_head.read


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
    """A parser of one connection's requests.

    `plain_head` reads the usual head, and llhttp any other, by calling the `on_` methods. A large
    body with a Content-Length goes into shared memory, past both.
    """

    def __init__(
        self,
        limit: BodyLimit,
        max_head: int,
        accept: Callable[[RequestHead, Buffer], None],
        expect_body: Callable[[RequestHead], bool],
    ) -> None:
        """`expect_body` gets each head whose body comes later, and says whether to keep that."""
        self._max_body, self._setting = limit
        self._max_head = min(max_head, sys.maxsize)
        self.progress = 0  # grows as a request comes
        self._accept = accept
        self._expect_body = expect_body
        self._parser: Any = None  # made for the first request that needs it
        self._awaited: RequestHead | None = None  # its body lacks `_body_size` bytes, by count
        self._block: memoryview | None = None  # for all of its body
        self._is_last = False  # a request has said that none follows
        self.reading = False  # a request has begun, and is not complete yet
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._names: list[bytes] = []
        self._chunks: list[bytes] = []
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
            self._gather(data, 0)
        elif self.reading or self._is_last or not self._read_plain(data):
            self._read_any(data)

    def space(self) -> memoryview | None:
        """Return where the rest of a large body goes. Call `filled` after reading into it."""
        return None if self._block is None else self._block[self.buffered :]

    def filled(self, size: int) -> None:
        self.buffered += size
        self._advance(size)

    def _read_plain(self, data: bytes) -> bool:
        """Read a request that begins with a plain head, and say whether `data` was that."""
        found = _read_plain_head(data, self._max_head)
        if found is None:
            return False
        start: int = found[4]
        size: int = found[5]
        if not len(data) - start <= size <= self._max_body:
            return False
        head = RequestHead(found[0], found[1], found[2], True, False)
        head.names = found[3]
        if len(data) - start == size:
            self._accept(head, data[start:])
        else:
            self._announce(head)
            self._await_body(head, size)
            self._gather(data, start)
        return True

    def _await_body(self, head: RequestHead, size: int) -> None:
        self.reading, self._awaited, self._body_size = True, head, size
        if self._keeps and size >= LARGE:
            self._block = message_buffer(size)

    def _take_over_body(self, head: RequestHead) -> None:
        """Read the rest of a large body without llhttp, which would copy it."""
        size = int(head.headers.get(b"content-length", 0))
        if size >= LARGE and head.keep_alive and self._keeps:
            begun = b"".join(self._chunks)
            self._parser, self._head, self._chunks, self.buffered = None, None, [], 0
            self._await_body(head, size)
            self._gather(begun, 0)

    def _gather(self, data: bytes, start: int) -> None:
        """Add to the body that is awaited."""
        end = min(len(data), start + self._body_size)
        part = memoryview(data)[start:end]
        if self._block is not None:
            self._block[self.buffered : self.buffered + len(part)] = part
        elif self._keeps:
            self._chunks.append(data[start:end])
        self.buffered += len(part) if self._keeps else 0
        self._advance(len(part))
        if end < len(data):
            self.feed(data[end:])

    def _advance(self, size: int) -> None:
        self._body_size -= size
        self.progress += size
        if not self._body_size:
            head, body = self._awaited, self._block or b"".join(self._chunks)
            assert head is not None
            self._reset()
            self.progress += COMPLETED
            self._accept(head, body)

    def _read_any(self, data: bytes) -> None:
        if self._parser is None:
            self._parser = httptools.HttpRequestParser(self)
        self._unreported += len(data)
        self.progress += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
            return
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, BadRequestError):
                raise error.__context__ from None
            raise BadRequestError(400, f"the request is not valid HTTP/1.1: {error}") from None
        if self._unreported > self._max_head:  # the parser holds a header back until it ends
            raise self._head_too_large()
        if (head := self._head) is not None:
            if not self._announced:
                self._announce(head)
            self._take_over_body(head)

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
        head.names, self._head, self._is_last = self._names, head, not keep_alive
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
        self._reset()
        self.progress += COMPLETED
        self._accept(head, body)

    def _announce(self, head: RequestHead) -> None:
        self._announced, self._keeps = True, self._expect_body(head)
        if not self._keeps:
            self._chunks, self.buffered = [], 0

    def _reset(self) -> None:
        self.reading, self._awaited, self._block = False, None, None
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
        self._parser = None
        self.feed(head + rest)

    def _body_too_large(self, size: str) -> BadRequestError:
        limit = f"{self._max_body} ({self._setting})"
        return BadRequestError(413, f"the body has {size} bytes; the limit is {limit}")

    def _head_too_large(self) -> BadRequestError:
        limit = f"{self._max_head} bytes (--max-header-size)"
        return BadRequestError(431, f"the request's line and headers are longer than {limit}")
