"""The server's end of a worker's channel."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

from modelport.core.tensor import Buffer
from modelport.engine.workers.forkserver import WorkerProcess
from modelport.ipc import prefetch_token, shared_memory
from modelport.ipc.frames import Frame, Framer, Tag
from modelport.system.children import ExitStatus, IdleReturns
from modelport.system.socket_writer import SocketWriter

_ORPHAN_SECONDS = 5.0


class WorkerChannel(asyncio.Protocol):
    """A socket and shared memory, over which frames go to one worker and back."""

    process: WorkerProcess

    def __init__(self, receive: Callable[[Frame], None], lost: Callable[[], None]) -> None:
        self._memory = shared_memory.of_this_process()
        self._segment = self._memory.new_segment()
        self._framer = Framer(self._memory)
        self._returns = IdleReturns(self._framer, partial(self.send, Tag.RETURN, None))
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
        with theirs:
            channel = cls(receive, lost)
            assert channel._segment is not None
            ours.sendall(channel._segment.index.to_bytes(8, "little"))
            try:
                channel.process = await fork(
                    [theirs.fileno(), channel._memory.file, *channel.prefetch_token.files]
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
        self._writer = SocketWriter(self._transport)

    def data_received(self, data: bytes) -> None:
        for frame in self._framer.feed(data):
            if frame[2]:
                self._returns.start()
            self._receive(frame)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        if not self._aborted or self.process.exited.done():  # or else it may yet begin a batch
            assert self._segment is not None
            self.last_begun = self._segment.read_mark()
        self.process.kill()
        self.process.exited.add_done_callback(self._free_memory_soon)
        self._lost()
        self.prefetch_token.close()

    def _free_memory_soon(self, exited: asyncio.Future[ExitStatus]) -> None:
        """Take back what the worker could write to. An orphan has yet to notice that it is one."""
        delay = _ORPHAN_SECONDS if exited.result().is_orphaned else 0
        asyncio.get_running_loop().call_later(delay, self._free_memory)

    def _free_memory(self) -> None:
        self._framer.close()
        self._segment = None

    def send(self, tag: Tag, body: object, buffers: list[Buffer] | None = None) -> None:
        if not self._closed and not self._transport.is_closing():
            self._writer.write(self._framer.encode(tag, body, buffers))

    def close(self) -> None:
        if not self._closed:
            self._aborted = True
            self._transport.abort()
