"""The server's end of a worker's channel."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import cast

from modelport.core.tensor import Buffer
from modelport.engine.workers.forkserver import WorkerProcess
from modelport.ipc import prefetch_token, shared_memory
from modelport.ipc.frames import Frame, Framer, Tag


class WorkerChannel(asyncio.Protocol):
    """A socket and shared memory, over which frames go to one worker and back."""

    process: WorkerProcess

    def __init__(
        self, framer: Framer, receive: Callable[[Frame], None], lost: Callable[[], None]
    ) -> None:
        self._framer = framer
        self._receive = receive
        self._lost = lost
        self._closed = self._aborted = False
        self.last_begun = sys.maxsize  # once it is lost: the highest key that may have begun to run
        self.prefetch_token = prefetch_token.PrefetchToken(prefetch_token.counters())

    @classmethod
    async def open(
        cls,
        fork: Callable[[list[int]], Awaitable[WorkerProcess]],
        receive: Callable[[Frame], None],
        lost: Callable[[], None],
    ) -> "WorkerChannel":
        """Start a worker. `lost` is called once, when no more frames will come."""
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with theirs, open(shared_memory.anonymous_file(), "rb") as memory:  # noqa: ASYNC230
            framer = Framer(*shared_memory.halves(memory.fileno()))
            channel = cls(framer, receive, lost)
            try:
                channel.process = await fork(
                    [theirs.fileno(), memory.fileno(), *channel.prefetch_token.files]
                )
            except BaseException:
                channel.prefetch_token.close()
                raise
        await loop.create_unix_connection(lambda: channel, sock=ours)
        # A process that the model forked may hold the socket open after the worker has died.
        channel.process.exited.add_done_callback(lambda _: loop.call_later(0.1, channel.close))
        return channel

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for frame in self._framer.feed(data):
            self._receive(frame)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        if not self._aborted or self.process.exited.done():  # or else it may yet begin a batch
            self.last_begun = self._framer.last_begun()
        self._framer.close()
        self.process.kill()
        self._lost()
        self.prefetch_token.close()

    def send(self, tag: Tag, body: object, buffers: list[Buffer] | None = None) -> None:
        if not self._closed and not self._transport.is_closing():
            self._transport.write(self._framer.encode(tag, body, buffers))

    def close(self) -> None:
        if not self._closed:
            self._aborted = True
            self._transport.abort()
