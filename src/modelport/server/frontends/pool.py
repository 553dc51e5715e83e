"""The main process's fronts: start them, deal connections to them, and replace one that dies."""

import asyncio
import contextlib
import logging
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from modelport.ipc import shared_memory
from modelport.server.frontends.channel import Channel
from modelport.server.frontends.process import Opener
from modelport.transport.body_budget import DEFAULT_SIZE
from modelport.transport.limits import ConnectionLimits

log = logging.getLogger(__name__)

# It ignores the signals that stop a server, since the main process drains first.
_BOOT = (
    "import signal, sys; "
    "[signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGTERM)]; "
    "sys.path[:] = sys.argv[4:]; "
    "from modelport.server.frontends.process import main; main(*map(int, sys.argv[1:4]))"
)
_LAST_WAIT = 2.0
_LONGEST_PAUSE = 10.0


@dataclass(eq=False)
class _Front:
    channel: Channel
    handoff_socket: socket.socket  # through which it is given connections
    taking: bool


class FrontendPool:
    def __init__(
        self,
        count: int,
        limits: ConnectionLimits,
        opener: Opener,
        attend: Callable[[Channel], None],
    ) -> None:
        """`opener` is pickled, and runs in each front. `attend` adds our handlers for one."""
        share = replace(
            limits,
            max_connections=-(-limits.max_connections // count),
            max_body_memory=-(-(limits.max_body_memory or DEFAULT_SIZE) // count),
        )
        self._setup = pickle.dumps((opener, share))
        self._attend = attend
        self._fronts: list[_Front] = []
        self._turns: dict[str, int] = {}
        self._ending = False
        self._indexes = [asyncio.create_task(self._keep()) for _ in range(count)]

    @property
    def channels(self) -> list[Channel]:
        return [front.channel for front in self._fronts]

    def take(self, port_name: str, connection: socket.socket) -> bool:
        """In turn, since the kernel's own choice is often uneven for a few busy connections."""
        for _ in self._fronts:
            turn = self._turns[port_name] = self._turns.get(port_name, -1) + 1
            front = self._fronts[turn % len(self._fronts)]
            if front.taking:
                with contextlib.suppress(OSError):
                    socket.send_fds(
                        front.handoff_socket, [port_name.encode()], [connection.fileno()]
                    )
                    return True
        return False

    async def drain(self) -> None:
        self._ending = True
        await asyncio.gather(*(channel.ask("drain") for channel in self.channels))

    async def stop(self) -> None:
        self._ending = True
        for channel in self.channels:
            channel.send("stop")
        if closing := [channel.closed for channel in self.channels]:
            await asyncio.wait(closing, timeout=_LAST_WAIT)
        for index in self._indexes:
            index.cancel()
        await asyncio.wait(self._indexes)

    async def _keep(self) -> None:
        pause, first = 0.0, True
        while not self._ending:
            began = time.monotonic()
            try:
                await self._run(first)
                why = "ended"
            except OSError as error:
                why = f"could not start ({error.strerror})"
            lived = time.monotonic() - began > _LONGEST_PAUSE
            pause, first = 0.05 if lived else min(2 * pause + 0.05, _LONGEST_PAUSE), False
            if not self._ending:
                log.error("A process of --http-workers %s, and is replaced", why)
                await asyncio.sleep(pause)

    async def _run(self, first: bool) -> None:
        """Connections may wait for the `first` to start, so that they are dealt evenly."""
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:
                links, handoff_sockets = (
                    socket.socketpair(),
                    socket.socketpair(type=socket.SOCK_DGRAM),
                )
                for own, other in (links, handoff_sockets):
                    ours.enter_context(own)
                    theirs.enter_context(other)
                memory = theirs.enter_context(open(shared_memory.anonymous_file(), "rb"))  # noqa: ASYNC230
                channel = Channel(memory.fileno(), main=True)
                process = _spawn([links[1].fileno(), handoff_sockets[1].fileno(), memory.fileno()])
            for step in (process.wait, process.kill, channel.close):
                ours.callback(step)
            handoff_sockets[0].setblocking(False)
            front = _Front(channel, handoff_sockets[0], taking=first)
            channel.on("ready", lambda: setattr(front, "taking", True))
            channel.on("log", lambda level, text: log.log(level, "%s", text))
            self._attend(channel)
            channel.send("open", self._setup)
            self._fronts.append(front)
            ours.callback(self._fronts.remove, front)
            await channel.open(links[0])
            await asyncio.shield(channel.closed)


def _spawn(files: list[int]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-c", _BOOT, *map(str, files), *sys.path]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files, process_group=0)
