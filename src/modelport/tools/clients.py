"""A server at a URL, over HTTP or gRPC. There are as many connections as requests need."""

import asyncio
import ssl
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from modelport.core.errors import SetupError, clip
from modelport.tools.grpc_client import GrpcConnection, GrpcResult, Metadata
from modelport.transport.client import connect as sockets
from modelport.transport.client.pool import ConnectionPools, reason
from modelport.transport.client.request import ClientRequest

Headers = Mapping[str, str]

_PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 443}
_RESERVED = ("host", "content-length", "transfer-encoding", "connection", "te")


class UnreachableError(ConnectionError):
    """A failure to open a connection, so that the request was never sent."""


class HttpResponse(NamedTuple):
    """A complete HTTP response, with its header names in lower case."""

    status: int
    headers: dict[bytes, bytes]
    body: bytes


def parse_url(text: str) -> SplitResult:
    """Parse a server's URL, which is HTTP if it has no scheme. Raises SetupError."""
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.username is not None:
            raise SetupError("the URL has a user's name; send that with --header")
        if url.scheme in _PORTS and url.hostname and url.port != 0 and text.isascii():
            return url._replace(path=url.path.rstrip("/"))
    except ValueError:
        pass
    raise SetupError(
        f"`{clip(text)}` is no URL; expected http[s]://HOST:PORT or grpc[s]://HOST:PORT"
    )


def connect(url: SplitResult, headers: Headers, timeout: float) -> "HttpClient | GrpcClient":
    """Make a client. `headers` go with every request. `timeout` is for a read, or a gRPC call."""
    return (GrpcClient if url.scheme.startswith("grpc") else HttpClient)(url, headers, timeout)


class HttpClient:
    """A client of one HTTP/1.1 server. `message` builds a request, and `send` sends it."""

    def __init__(self, url: SplitResult, headers: Headers, timeout: float) -> None:
        self.url, self._headers, self._timeout = url, headers, timeout
        self._pools = ConnectionPools()
        self._pool = self._pools.to(sockets.origin_of(url))
        self._pools.start()

    def message(self, method: str, path: str, headers: Headers, body: bytes = b"") -> bytes:
        fields = {k: v for k, v in {**headers, **self._headers}.items() if k not in _RESERVED}
        fields |= {"host": self._headers.get("host", self.url.netloc)}
        fields |= {"content-length": str(len(body))}
        target = quote(self.url.path + path, safe="".join(map(chr, range(33, 127))))
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode(errors="replace") + body

    async def send(
        self, message: bytes, on_data: Callable[[bytes], None] | None = None
    ) -> HttpResponse:
        """Send a request. `on_data` gets each piece of the body. Raises ConnectionError."""
        request = _BufferedRequest(message, self._timeout, on_data)
        self._pool.send(request)
        try:
            return await request.response
        except asyncio.CancelledError:
            request.cancel()
            raise

    def close(self) -> None:
        self._pools.close()


class _BufferedRequest(ClientRequest):
    def __init__(
        self, message: bytes, timeout: float, on_data: Callable[[bytes], None] | None
    ) -> None:
        self.message, self.timeout = message, timeout
        self.connection = self.connecting = None
        self._on_data = on_data
        self._pieces: list[bytes] = []
        self.response: asyncio.Future[HttpResponse] = asyncio.get_running_loop().create_future()

    def receive_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._head = status, headers

    def receive(self, data: bytes) -> None:
        self._pieces.append(data)
        if self._on_data is not None:
            self._on_data(data)

    def finish(self) -> None:
        if not self.response.done():
            self.response.set_result(HttpResponse(*self._head, b"".join(self._pieces)))

    def fail(self, what: str, timed_out: bool) -> None:
        if not self.response.done():
            self.response.set_exception(ConnectionError(what))

    def fail_to_connect(self, what: str, timed_out: bool) -> None:
        if not self.response.done():
            self.response.set_exception(UnreachableError(what))


class GrpcClient:
    """A client of one gRPC server, with a connection for each call in flight."""

    def __init__(self, url: SplitResult, headers: Headers, timeout: float) -> None:
        self.url, self._headers, self._timeout = url, headers, timeout
        tls = ssl.create_default_context() if url.scheme == "grpcs" else None
        if tls is not None:
            tls.set_alpn_protocols(["h2"])
        self._origin = sockets.Origin(url.hostname or "", url.port or _PORTS[url.scheme], tls, None)
        self._idle: list[GrpcConnection] = []

    def head(self, method: str, headers: Headers) -> Metadata:
        fields = {
            ":method": "POST",
            ":scheme": "https" if self._origin.tls else "http",
            ":path": method,
            ":authority": self._headers.get("host", self.url.netloc),
            **{k: v for k, v in {**headers, **self._headers}.items() if k not in _RESERVED},
            "content-type": "application/grpc",
            "te": "trailers",
        }
        return tuple((k.encode(), v.encode(errors="replace")) for k, v in fields.items())

    async def send(self, head: Metadata, message: bytes) -> GrpcResult:
        """Make a call. Raises ConnectionError."""
        connection = None
        try:
            async with asyncio.timeout(self._timeout):
                connection = await self._connection()
                result = await connection.call(head, message)
        except TimeoutError:
            raise ConnectionError(f"did not respond in {self._timeout:g} s") from None
        else:
            self._idle.append(connection)
            connection = None
            return result
        finally:
            if connection is not None:
                connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connection(self) -> GrpcConnection:
        while self._idle:
            if (connection := self._idle.pop()).usable:
                return connection
            connection.close()
        try:
            return await sockets.connect(self._origin, GrpcConnection, self._timeout)
        except (OSError, UnicodeError) as error:
            raise UnreachableError(f"could not be reached: {reason(error)}") from None
