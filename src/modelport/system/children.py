"""The server's own child processes: how each starts, talks and ends.

Front-end processes and the codec pool's processes start here. Workers are forked by a fork server
instead, and use the same frames.
"""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from errno import ENOMEM
from importlib import import_module
from typing import Any, NamedTuple, cast

import uvloop

from modelport.core.allocator import keep_freed_memory
from modelport.core.errors import Reason
from modelport.core.tensor import Buffer
from modelport.ipc import shared_memory
from modelport.ipc.frames import Framer, Tag
from modelport.system.tasks import BackgroundTasks

_RETURN_SECONDS = 1.0
# A child ignores the signals that stop a server, since its parent drains first.
_BOOT = (
    "import signal, sys; "
    "[signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGTERM)]; "
    f"sys.path[:] = sys.argv[3:]; import {__name__} as children; children.main(*sys.argv[1:3])"
)


class ExitStatus(NamedTuple):
    """How a worker ended. Its text completes a sentence that begins with "it"."""

    code: int | None  # negative for a signal; None if it never began, or its fork server died
    errno: int = 0  # why it never began

    @property
    def is_orphaned(self) -> bool:
        return self.code is None and not self.errno

    @property
    def reason(self) -> Reason:
        """Why it ended. SIGKILL counts as out of memory, since the kernel's OOM killer sends it."""
        lacked_memory = self.code == -signal.SIGKILL or self.errno == ENOMEM
        return Reason.OUT_OF_MEMORY if lacked_memory else Reason.WORKER_EXITED

    def __str__(self) -> str:
        if self.errno:
            return f"could not begin ({os.strerror(self.errno)})"
        if self.code is None:
            return "lost its parent process"
        if self.code < 0:
            return f"was ended by signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"exited with status {self.code}"


class IdleReturns:
    """A timer that returns a channel's borrowed buffers when no other frame does."""

    def __init__(self, framer: Framer, send: Callable[[], None]) -> None:
        self._framer, self._send = framer, send
        self._is_set = False

    def start(self) -> None:
        if not self._is_set:
            self._is_set = True
            asyncio.get_running_loop().call_later(_RETURN_SECONDS, self._check)

    def _check(self) -> None:
        self._is_set, has_more = False, self._framer.borrowed_size()
        if self._framer.has_returns:
            self._send()
        if has_more:
            self.start()


class Channel(asyncio.Protocol):
    """Named messages between a parent and a child, in both directions. Values are `marshal`'s.

    All that one pass of the event loop sends leaves as one frame.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.framer = Framer(shared_memory.of_this_process())
        self._returns = IdleReturns(self.framer, lambda: self.send("returns"))
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._handlers: dict[str, Callable[..., object]] = {}
        self._waiting: list[tuple[object, ...]] = []
        self._open_calls: dict[int, asyncio.Future[Any]] = {}
        self._tasks = BackgroundTasks()
        self.keys = itertools.count()
        self.outgoing: list[Buffer] = []  # the large tensors of the messages that wait
        self.incoming: list[Buffer] = []  # and of those that are being handled
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.on("invoke", lambda *call: self._tasks.start(self._serve(*call)))
        self.on("result", self._resolve)
        self.on("returns", lambda: None)

    async def open(self) -> None:
        """Begin to handle messages. Add the handlers first."""
        await self._loop.create_unix_connection(lambda: self, sock=self._socket)

    def on(self, name: str, handler: Callable[..., object]) -> None:
        """Set the handler of a message. One that the other end may `call` is `async`."""
        self._handlers[name] = handler

    def on_close(self, callback: Callable[[], None]) -> None:
        self.closed.add_done_callback(lambda _: callback())

    def send(self, *message: object) -> None:
        """Send a name, and the arguments of the other end's handler."""
        if not self._waiting:
            self._loop.call_soon(self.flush)
        self._waiting.append(message)

    async def call(self, *message: object) -> Any:
        """Send a message, and return its handler's result. None if the other end is gone."""
        key = next(self.keys)
        result = self._open_calls[key] = self._loop.create_future()
        self.send("invoke", key, *message)
        try:
            await asyncio.wait([result, self.closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._open_calls[key]
        return result.result() if result.done() else None

    def flush(self) -> None:
        if self._transport is not None and self._waiting:
            messages, buffers, self._waiting, self.outgoing = self._waiting, self.outgoing, [], []
            if not self._transport.is_closing():
                self._transport.write(self.framer.encode(Tag.BATCH, messages, buffers))

    def close(self) -> None:
        self.flush()
        (self._transport or self._socket).close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        handlers = self._handlers
        for _, messages, buffers in self.framer.feed(data):
            self.incoming = buffers
            if buffers:
                self._returns.start()
            for message in messages:
                handlers[message[0]](*message[1:])
        self.incoming = []

    async def _serve(self, key: int, name: str, *arguments: object) -> None:
        handler: Callable[..., Any] = self._handlers[name]
        self.send("result", key, await handler(*arguments))

    def _resolve(self, key: int, value: object) -> None:
        if key in self._open_calls:
            self._open_calls[key].set_result(value)


@contextlib.asynccontextmanager
async def child(module: str, *files: int) -> AsyncIterator[Channel]:
    """Run `module.child_main(channel, *files)` in a new process, which is killed at the end."""
    ours, theirs = socket.socketpair()
    with contextlib.ExitStack() as stack:
        with theirs:
            channel, memory = Channel(ours), shared_memory.of_this_process()
            stack.callback(channel.close)
            stack.callback(channel.framer.close)
            segment = memory.new_segment()  # which is the child's until this returns
            index = shared_memory.NO_SEGMENT if segment is None else segment.index
            passed = theirs.fileno(), memory.file, *files
            numbers = ",".join(map(str, (index, *passed)))
            command = [sys.executable, "-P", "-c", _BOOT, module, numbers]
            process = subprocess.Popen(  # noqa: ASYNC220 - it does not wait
                [*command, *sys.path], stdin=subprocess.DEVNULL, pass_fds=passed, process_group=0
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        yield channel


def main(module: str, numbers: str) -> None:
    """The entry point of a child."""

    async def run(segment: int, connection: int, memory: int, *others: int) -> None:
        keep_freed_memory()
        shared_memory.join(memory, segment)
        channel = Channel(socket.socket(fileno=connection))
        await import_module(module).child_main(channel, *others)

    uvloop.run(run(*map(int, numbers.split(","))))
