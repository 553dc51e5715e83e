"""Serve an Application to an ASGI server, whose event loop is not the engine's."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol
from urllib.parse import quote

from modelport.core.errors import Code, ServingError
from modelport.transport.body_budget import BodyBudget
from modelport.transport.exchange import UNBUFFERED, Application, Exchange
from modelport.transport.http.head_check import HeadCheck
from modelport.transport.request_head import BodyUse, RequestHead, deadline_of, fields_of

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_ABORT: Message = {}
_COUNTING = threading.Lock()  # both loops use an app's `BodyBudget`


class Bridge(Protocol):
    """The way to call a function on the engine's loop. Raises ServingError if that has ended."""

    def submit(self, function: Callable[[], object]) -> None:
        """Schedule new work."""

    def post(self, function: Callable[[], object]) -> None:
        """Schedule a step of work that was accepted before."""


class _Exchange(Exchange):
    """An exchange that is written on the engine's loop, and read on the ASGI server's."""

    def __init__(self, head: RequestHead, bodies: BodyBudget) -> None:
        self.bodies = bodies
        self._held: int | None = 0  # what it counts for there; None once it has ended
        self.head = head
        self.body = b""
        self.deadline = 0
        self.on_disconnect: Callable[[], None] | None = None
        self.events: asyncio.Queue[tuple[Message, Callable[[], None] | None]] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._ended = False

    def hold(self, size: int) -> None:
        with _COUNTING:
            if self._held is not None and size > self._held:
                self.bodies.add(size - self._held, size)
                self._held = size

    def release(self) -> None:
        with _COUNTING:
            self.bodies.remove(self._held or 0)
            self._held = None

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        self._start(status, b"%bContent-Length: %d\r\n" % (headers, len(body)))
        self._finish(b"" if self.head.method == b"HEAD" else body)

    def begin(self, status: int, headers: bytes) -> None:
        self._start(status, headers + UNBUFFERED)

    def _start(self, status: int, headers: bytes) -> None:
        lines = (line.partition(b": ") for line in headers.splitlines())
        fields = [(name.lower(), value) for name, _, value in lines]
        self._put({"type": "http.response.start", "status": status, "headers": fields})

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        self._put({"type": "http.response.body", "body": chunk, "more_body": True}, taken)

    def end(self) -> None:
        self._finish(b"")

    def abort(self, error: ServingError) -> None:
        self._put(_ABORT)
        self._ended, self.on_disconnect = True, None

    def disconnect(self) -> None:
        on_disconnect, self.on_disconnect, self._ended = self.on_disconnect, None, True
        if on_disconnect is not None:
            on_disconnect()

    def _finish(self, rest: bytes) -> None:
        self._put({"type": "http.response.body", "body": rest})
        self._ended, self.on_disconnect = True, None

    def _put(self, message: Message, taken: Callable[[], None] | None = None) -> None:
        if not self._ended:
            with contextlib.suppress(RuntimeError):  # that loop has closed
                self._loop.call_soon_threadsafe(self.events.put_nowait, (message, taken))


async def serve(
    application: Application,
    bridge: Bridge,
    max_body: int,
    bodies: BodyBudget,
    scope: Message,
    receive: Receive,
    send: Send,
) -> None:
    """Serve one HTTP request."""
    exchange = _Exchange(_head(scope), bodies)
    try:
        if await _take(exchange, application, bridge, max_body, receive):
            await _respond(exchange, bridge, receive, send)
    finally:
        exchange.release()


async def _take(
    exchange: _Exchange, application: Application, bridge: Bridge, max_body: int, receive: Receive
) -> bool:
    """Read the request and hand it on, or reject it. Returns whether the client is still there."""
    try:
        use = BodyUse.KEEP
        if _has_body(exchange.head):
            check = await _check(application, bridge, exchange.head)
            if check.rejection is not None:
                exchange.respond(*check.rejection)
                return True
            use = check.body_use
        if use is BodyUse.UNVERIFIED:
            exchange.bodies = exchange.bodies.unverified
        if not await _read(exchange, receive, max_body, keep=use is not BodyUse.DISCARD):
            return False
        exchange.deadline = deadline_of(exchange.head)
        bridge.submit(partial(application, exchange))
    except ServingError as error:
        exchange.send_error(error)
    return True


def _has_body(head: RequestHead) -> bool:
    is_framed = b"content-length" in head.headers or b"transfer-encoding" in head.headers
    return is_framed or head.method not in (b"GET", b"HEAD")


async def _check(application: Application, bridge: Bridge, head: RequestHead) -> HeadCheck:
    result = Future[HeadCheck]()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            result.set_result(HeadCheck(application, head))

    bridge.submit(run)
    return await asyncio.wrap_future(result)


async def _respond(exchange: _Exchange, bridge: Bridge, receive: Receive, send: Send) -> None:
    writing = asyncio.create_task(_write(exchange, bridge, send))
    tasks = [writing, asyncio.create_task(_until_disconnect(receive))]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        with contextlib.suppress(ServingError):
            bridge.post(exchange.disconnect)


def _head(scope: Message) -> RequestHead:
    """Return the request's head, with its path from where the app is mounted."""
    path: bytes = (scope.get("raw_path") or quote(scope["path"]).encode()).partition(b"?")[0]
    query = scope.get("query_string", b"")
    signed = path + (query and b"?" + query)
    root = quote(scope.get("root_path", "")).encode().rstrip(b"/")
    if path.startswith(root + b"/"):
        path = path[len(root) :]
    headers = fields_of(scope["headers"])
    head = RequestHead(scope["method"].encode(), path, headers, keep_alive=True, http10=False)
    head.signed = signed
    return head


async def _read(exchange: _Exchange, receive: Receive, limit: int, keep: bool) -> bool:
    """Set the exchange's body. Returns False if the client left."""
    chunks, size = [], 0
    while (message := await receive())["type"] == "http.request":
        size += len(message.get("body", b""))
        if size > limit:
            text = f"the body has over {limit} bytes; the limit is {limit} (--http-max-input-size)"
            raise ServingError(text, Code.TOO_LARGE)
        if keep:
            exchange.hold(size)
            chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            exchange.body = b"".join(chunks)
            return True
    return False


async def _write(exchange: _Exchange, bridge: Bridge, send: Send) -> None:
    while True:
        message, taken = await exchange.events.get()
        if message is _ABORT:  # the ASGI server closes a connection whose response is unfinished
            return
        await send(message)
        if taken is not None:
            with contextlib.suppress(ServingError):
                bridge.post(taken)
        elif message["type"] == "http.response.body":
            return


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
