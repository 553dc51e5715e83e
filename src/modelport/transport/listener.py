"""A port: accept connections, close those that idle or stall, and drain."""

import asyncio
import errno
import ipaddress
import logging
import os
import resource
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from modelport.core.errors import SetupError
from modelport.transport.limits import Limits
from modelport.transport.turns import Turns

if TYPE_CHECKING:
    from ssl import SSLContext

log = logging.getLogger(__name__)

_MOST_SURPLUS, _SURPLUS_SECONDS = 128, 2.0
_CROWDED_IDLE = 5.0  # seconds for which a connection may idle while others are refused
_COMPLAIN_EVERY = 60.0
_LAST_CALL = 0.05  # seconds for requests that were on their way when draining began


class Accepted(Protocol):
    """A connection. It has the listener `welcome` it, and takes itself out of `connections`."""

    silent_ticks: int

    @property
    def busy(self) -> bool:
        """Whether closing now would lose a request or a part of a response."""

    def check_pace(self, now: float) -> None:
        """End what has stalled."""

    def wind_down(self) -> None: ...

    def close(self) -> None: ...


class Listener:
    """Making one binds the port, or raises SetupError."""

    def __init__(
        self, host: str, port: int, flag: str, limits: Limits, shared: bool = False
    ) -> None:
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
        self.limits = limits
        self.secure = False
        # A quarter of the descriptors is kept for workers, files and the other ports.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(limits.max_connections, files * 3 // 4 if files > 0 else 1 << 30)
        self._tick = min(limits.keep_alive / 24, limits.stall_timeout / 4)
        self._complained: dict[str, float] = {}
        self._server: asyncio.Server | None = None

    async def open(
        self, connect: Callable[["Listener"], asyncio.Protocol], tls: "SSLContext | None" = None
    ) -> None:
        self.secure = tls is not None
        loop = asyncio.get_running_loop()
        is_path = self._socket.family == socket.AF_UNIX
        create = loop.create_unix_server if is_path else loop.create_server
        self._server = await create(
            lambda: connect(self),
            sock=self._socket,
            backlog=4096,
            ssl=tls,
            ssl_handshake_timeout=self.limits.stall_timeout if tls else None,
        )
        self._sweep()

    def welcome(self, connection: Accepted) -> str:
        """Empty, or why it is one too many. Even that may ask for the server's health, briefly."""
        self.connections.add(connection)
        if len(self.connections) <= self._most:
            return ""
        setting = "--max-connections" if self._most == self.limits.max_connections else "ulimit -n"
        why = f"the port has its {self._most} connections ({setting}); try again later"
        self.complain(f"A caller is refused, as {why}")
        patience = _SURPLUS_SECONDS * (len(self.connections) <= self._most + _MOST_SURPLUS)
        asyncio.get_running_loop().call_later(patience, connection.close)
        return why

    def complain(self, text: str) -> None:
        """For a refusal that its caller may never read."""
        now = asyncio.get_running_loop().time()
        if now >= self._complained.get(text, 0):
            self._complained[text] = now + _COMPLAIN_EVERY
            log.warning("%s", text)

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
        loop, idle = asyncio.get_running_loop(), self.limits.keep_alive
        if len(self.connections) >= self._most:
            idle = min(idle, _CROWDED_IDLE)
        self._sweeper = loop.call_later(self._tick, self._sweep)
        now = loop.time()
        for connection in list(self.connections):
            connection.check_pace(now)
            connection.silent_ticks = 0 if connection.busy else connection.silent_ticks + 1
            if (connection.silent_ticks - 1) * self._tick >= idle:
                connection.close()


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
