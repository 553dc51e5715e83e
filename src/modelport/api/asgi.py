"""The ASGI app of a Server: its HTTP routes, for uvicorn or inside another app."""

from typing import Protocol

from modelport.api.errors import Error
from modelport.api.loop_thread import LoopThread
from modelport.server.settings import HttpSettings
from modelport.transport.body_budget import DEFAULT_SIZE, BodyBudget
from modelport.transport.exchange import Exchange
from modelport.transport.http import asgi
from modelport.transport.http.asgi import Message, Receive, Send
from modelport.transport.http.router import Router, fail


class _Server(Protocol):
    def is_live(self) -> bool: ...

    async def start_async(self) -> object: ...

    async def stop_async(self) -> None: ...


class AsgiApp:
    """A Server's HTTP routes as an ASGI app. Its lifespan starts and stops a Server that is new."""

    def __init__(self, server: _Server, loop_thread: LoopThread, settings: HttpSettings) -> None:
        self._server = server
        self._loop_thread = loop_thread
        self._settings = settings
        self._routes: Router | None = None
        self._bodies: BodyBudget | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            limit = self._settings.http_max_input_size
            if self._bodies is None and self._loop_thread.running:
                server = self._loop_thread.server
                self._bodies = BodyBudget(server.body_memory(self._settings.max_body_memory))
            bodies = self._bodies or BodyBudget(DEFAULT_SIZE)  # the request is then rejected anyway
            await asgi.serve(self._handle, self._loop_thread, limit, bodies, scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        else:
            await send({"type": "websocket.close"})

    def _handle(self, exchange: Exchange) -> None:
        """Route a request. An app's clients are unknown, so they count as beyond loopback."""
        try:
            if self._routes is None:
                builder = self._loop_thread.server.routes()
                self._routes = builder.http(self._settings, loopback=False, with_metrics=True)
            self._routes(exchange)
        except Exception as error:
            fail(exchange, error)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        owns_server = not self._server.is_live()
        try:
            await self._server.start_async()
        except Error as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        await send({"type": "lifespan.startup.complete"})
        await receive()
        if owns_server:
            await self._server.stop_async()
        await send({"type": "lifespan.shutdown.complete"})
