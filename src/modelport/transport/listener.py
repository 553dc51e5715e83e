"""A port: accept connections, close the idle ones, and drain."""

import asyncio
import errno
import ipaddress
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from modelport.core.errors import SetupError
from modelport.transport.turns import Turns

if TYPE_CHECKING:
    from ssl import SSLContext

_IDLE_TICKS = 24
_IDLE_SECONDS = 120.0  # longer than a load balancer keeps an idle connection
_LAST_CALL = 0.05  # seconds for requests that were on their way when draining began


class Accepted(Protocol):
    """A connection. It puts itself into the listener's `connections`, and takes itself out."""

    silent_ticks: int

    @property
    def busy(self) -> bool:
        """Whether closing now would lose a request or a part of a response."""

    @property
    def answering(self) -> bool:
        """Whether the caller is silent because it waits for us."""

    def wind_down(self) -> None: ...

    def close(self) -> None: ...


class Listener:
    """Making one binds the port, or raises SetupError."""

    def __init__(self, host: str, port: int, flag: str, shared: bool = False) -> None:
        """`flag` is what the user can change the port with. Others may bind a `shared` port too.

        A `host` that begins with `/` is the path of a Unix socket.
        """
        if host.startswith("/"):
            self._socket = _bind_path(host, flag)
            self.address, self.loopback = f"unix:{host}", True
        else:
            self._socket = _bind(host, port, flag, shared)
            bound, port = self._socket.getsockname()[:2]
            self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            self.loopback = ipaddress.ip_address(bound).is_loopback
        self.connections: set[Accepted] = set()
        self.draining = False  # if so, each connection's next response is its last
        self.turns = Turns()
        self._server: asyncio.Server | None = None

    async def open(
        self,
        connect: Callable[["Listener"], asyncio.Protocol],
        tls: "SSLContext | None" = None,
        idle_seconds: float = _IDLE_SECONDS,
    ) -> None:
        self._tick = idle_seconds / _IDLE_TICKS
        loop = asyncio.get_running_loop()
        is_path = self._socket.family == socket.AF_UNIX
        create = loop.create_unix_server if is_path else loop.create_server
        self._server = await create(lambda: connect(self), sock=self._socket, backlog=4096, ssl=tls)
        self._sweep()

    async def drain(self) -> None:
        """Take no new connection, and return when every request that has begun is answered."""
        self.draining = True
        if self._server is not None:
            self._server.close()
        for connection in list(self.connections):
            connection.wind_down()
        await asyncio.sleep(_LAST_CALL)
        while any(connection.busy for connection in self.connections):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def close(self) -> None:
        if self._server is None:
            self._socket.close()
            return
        self._server.close()
        self._sweeper.cancel()
        self.turns.take()
        for connection in list(self.connections):
            connection.close()

    def _sweep(self) -> None:
        for connection in list(self.connections):
            connection.silent_ticks = 0 if connection.answering else connection.silent_ticks + 1
            if connection.silent_ticks > _IDLE_TICKS:
                connection.close()
        self._sweeper = asyncio.get_running_loop().call_later(self._tick, self._sweep)


def _bind_path(path: str, flag: str) -> socket.socket:
    """A socket's file outlives its server, so one that nobody answers on is taken over."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            if Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)
            return socket.create_server(path, family=socket.AF_UNIX)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise SetupError(f"cannot listen on {path}: {reason}; see {flag}") from None


def _bind(host: str, port: int, flag: str, shared: bool) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(
            address, family=family, reuse_port=shared, dualstack_ipv6=host == "::"
        )
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} on {host} is already in use; choose another with {flag}"
            ) from None
        reason = os.strerror(number) if number > 0 else "there is no such address"
        raise SetupError(f"cannot listen on {host}, port {port}: {reason}") from None
