"""An HTTP port: accept connections, close the idle ones, and drain."""

import asyncio
import errno
import os
import socket

from modelport.core.errors import SetupError
from modelport.transport.connection import Connection
from modelport.transport.exchange import Application
from modelport.transport.turns import Turns

_TICK = 5.0
_IDLE_TICKS = 24  # two minutes: longer than a load balancer keeps an idle connection
_LAST_CALL = 0.05  # seconds for requests that were on their way when draining began


class Listener:
    def __init__(self, application: Application, max_body: int) -> None:
        self.application = application
        self.max_body = max_body
        self.connections: set[Connection] = set()
        self.draining = False  # if so, each connection's next response is its last
        self.turns = Turns()

    async def open(self, host: str, port: int, flag: str) -> str:
        """Returns the URL to reach it at. `flag` is what the user can change the port with."""
        loop = asyncio.get_running_loop()
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listening = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            if number == errno.EADDRINUSE:
                raise SetupError(
                    f"port {port} on {host} is already in use; choose another with {flag}"
                ) from None
            reason = os.strerror(number) if number > 0 else "there is no such address"
            raise SetupError(f"cannot listen on {host}, port {port}: {reason}") from None
        port = listening.getsockname()[1]
        self._server = await loop.create_server(
            lambda: Connection(self), sock=listening, backlog=4096
        )
        self._sweep()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def drain(self) -> None:
        """Take no new connection, and return when every request that has begun is answered."""
        self.draining = True
        self._server.close()
        await asyncio.sleep(_LAST_CALL)
        while any(connection.busy for connection in self.connections):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def close(self) -> None:
        self._server.close()
        self._sweeper.cancel()
        self.turns.take()
        for connection in list(self.connections):
            connection.transport.close()

    def _sweep(self) -> None:
        for connection in list(self.connections):
            answering = connection.current or connection.transport.get_write_buffer_size()
            connection.silent_ticks = 0 if answering else connection.silent_ticks + 1
            if connection.silent_ticks > _IDLE_TICKS:
                connection.transport.close()
        self._sweeper = asyncio.get_running_loop().call_later(_TICK, self._sweep)
