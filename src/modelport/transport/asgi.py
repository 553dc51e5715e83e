"""Serve an Application to an ASGI server, whose event loop is not the engine's."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, MutableMapping
from functools import partial
from typing import Any, Protocol
from urllib.parse import quote

from modelport.core.errors import Code, ServingError
from modelport.transport.exchange import Application, Exchange, Head, deadline_of

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_CUT: Message = {}


class Bridge(Protocol):
    """Has a function called on the engine's loop, or raises ServingError if that cannot be."""

    def offer(self, function: Callable[[], object]) -> None:
        """For new work."""

    def post(self, function: Callable[[], object]) -> None:
        """For work that was accepted before."""


class _Exchange(Exchange):
    """It is used on the engine's loop, and read on the ASGI server's."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self.body = b""
        self.deadline = 0
        self.on_leave: Callable[[], None] | None = None
        self.events: asyncio.Queue[tuple[Message, Callable[[], None] | None]] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._over = False

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        self.begin(status, b"%bContent-Length: %d\r\n" % (headers, len(body)))
        self._finish(b"" if self.head.method == b"HEAD" else body)

    def begin(self, status: int, headers: bytes) -> None:
        lines = (line.partition(b": ") for line in headers.splitlines())
        fields = [(name.lower(), value) for name, _, value in lines]
        self._put({"type": "http.response.start", "status": status, "headers": fields})

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        self._put({"type": "http.response.body", "body": chunk, "more_body": True}, taken)

    def end(self) -> None:
        self._finish(b"")

    def cut(self, error: ServingError) -> None:
        self._put(_CUT)
        self._over, self.on_leave = True, None

    def leave(self) -> None:
        on_leave, self.on_leave, self._over = self.on_leave, None, True
        if on_leave is not None:
            on_leave()

    def _finish(self, rest: bytes) -> None:
        self._put({"type": "http.response.body", "body": rest})
        self._over, self.on_leave = True, None

    def _put(self, message: Message, taken: Callable[[], None] | None = None) -> None:
        if not self._over:
            with contextlib.suppress(RuntimeError):  # that loop has closed
                self._loop.call_soon_threadsafe(self.events.put_nowait, (message, taken))


async def serve(
    application: Application,
    bridge: Bridge,
    max_body: int,
    scope: Message,
    receive: Receive,
    send: Send,
) -> None:
    """One HTTP request."""
    exchange = _Exchange(_head(scope))
    try:
        body = await _read(receive, max_body)
        if body is None:
            return
        exchange.body, exchange.deadline = body, deadline_of(exchange.head)
        del body
        bridge.offer(partial(application, exchange))
    except ServingError as error:
        exchange.refuse(error)
    tasks = [
        asyncio.create_task(_write(exchange, bridge, send)),
        asyncio.create_task(_until_gone(receive)),
    ]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        with contextlib.suppress(ServingError):
            bridge.post(exchange.leave)


def _head(scope: Message) -> Head:
    """The path is taken from where the app is mounted."""
    path: bytes = (scope.get("raw_path") or quote(scope["path"]).encode()).partition(b"?")[0]
    query = scope.get("query_string", b"")
    whole = path + (query and b"?" + query)
    root = quote(scope.get("root_path", "")).encode().rstrip(b"/")
    if path.startswith(root + b"/"):
        path = path[len(root) :]
    headers = {name.lower(): value for name, value in scope["headers"]}
    head = Head(scope["method"].encode(), path, headers, keep_alive=True, old=False)
    head.signed = whole
    return head


async def _read(receive: Receive, limit: int) -> bytes | None:
    """None if the caller left."""
    chunks, size = [], 0
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > limit:
            text = f"the body has over {limit} bytes; the limit is {limit} (--http-max-input-size)"
            raise ServingError(text, Code.TOO_LARGE)
        if not message.get("more_body"):
            return b"".join(chunks)
    return None


async def _write(exchange: _Exchange, bridge: Bridge, send: Send) -> None:
    while True:
        message, taken = await exchange.events.get()
        if message is _CUT:  # the ASGI server closes a connection whose response is unfinished
            return
        await send(message)
        if taken is not None:
            with contextlib.suppress(ServingError):
                bridge.post(taken)
        elif message["type"] == "http.response.body":
            return


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
