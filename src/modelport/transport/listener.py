"""A port: bind it, and accept its connections."""

import asyncio
import errno
import ipaddress
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from modelport.core.errors import SetupError
from modelport.system.tasks import until
from modelport.transport.body_budget import BodyBudget
from modelport.transport.connections import ConnectionManager
from modelport.transport.limits import ConnectionLimits

if TYPE_CHECKING:
    from ssl import SSLContext

Connect = Callable[[ConnectionManager], asyncio.Protocol]

_BACKLOG = 4096


class Listener(ConnectionManager):
    """One bound port and its connections. Raises SetupError if it cannot bind."""

    def __init__(
        self,
        host: str,
        port: int,
        flag: str,
        limits: ConnectionLimits,
        bodies: BodyBudget,
        shared: bool = False,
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
        super().__init__(limits, bodies)
        self._server: asyncio.Server | None = None
        self._handing_off: asyncio.Task[None] | None = None

    async def open(self, connect: Connect, tls: "SSLContext | None" = None) -> None:
        loop = asyncio.get_running_loop()
        is_path = self._socket.family == socket.AF_UNIX
        create = loop.create_unix_server if is_path else loop.create_server
        self._server = await create(
            lambda: connect(self),
            sock=self._socket,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self.limits.stall_timeout if tls else None,
        )
        self.check_timeouts()

    def hand_off(self, take: Callable[[socket.socket], bool]) -> None:
        """In the place of `open`: offer each connection to `take`, until that returns true."""
        self._socket.setblocking(False)
        self._socket.listen(_BACKLOG)
        self._handing_off = asyncio.create_task(self._hand_off(take))
        self._handing_off.add_done_callback(lambda _: self._socket.close())

    async def drain(self) -> None:
        self._shut()
        await super().drain()

    def close(self) -> None:
        self._shut()
        super().close()

    def _shut(self) -> None:
        if self._handing_off is not None:
            self._handing_off.cancel()
        else:
            (self._server or self._socket).close()

    async def _hand_off(self, take: Callable[[socket.socket], bool]) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:  # as when descriptors have run out
                await asyncio.sleep(0.1)
                continue
            with accepted:
                await until(partial(take, accepted))


def _bind_path(path: str, flag: str) -> socket.socket:
    """A socket's file outlives its server, so one that nobody listens on is taken over."""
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
