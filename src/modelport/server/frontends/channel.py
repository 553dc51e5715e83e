"""Named messages between the main process and a front, in both directions."""

import asyncio
import itertools
import socket
from collections.abc import Callable
from typing import Any, cast

from modelport.core.tensor import Buffer
from modelport.ipc import shared_memory
from modelport.ipc.frames import Framer, Tag


class Channel(asyncio.Protocol):
    """All that one pass of the event loop sends leaves as one frame. Values are `marshal`'s."""

    def __init__(self, memory: int, main: bool) -> None:
        halves = shared_memory.halves(memory)
        self._framer = Framer(*(halves if main else reversed(halves)))
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._handlers: dict[str, Callable[..., object]] = {}
        self._waiting: list[tuple[object, ...]] = []
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self.keys = itertools.count()
        self.outgoing: list[Buffer] = []  # the large tensors of the messages that wait
        self.incoming: list[Buffer] = []  # and of those that are being handled
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.on("question", self._question)
        self.on("answer", self._answer)

    async def open(self, link: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=link)

    def on(self, name: str, handler: Callable[..., object]) -> None:
        """The handler of a question is `async`."""
        self._handlers[name] = handler

    def on_close(self, callback: Callable[[], None]) -> None:
        self.closed.add_done_callback(lambda _: callback())

    def send(self, *message: object) -> None:
        """A name, and the arguments of the other end's handler."""
        if not self._waiting:
            self._loop.call_soon(self.flush)
        self._waiting.append(message)

    async def ask(self, *message: object) -> Any:
        """None if the other end is gone."""
        key = next(self.keys)
        answer = self._questions[key] = self._loop.create_future()
        self.send("question", key, message)
        try:
            await asyncio.wait([answer, self.closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._questions[key]
        return answer.result() if answer.done() else None

    def flush(self) -> None:
        if self._transport is not None and self._waiting:
            messages, buffers, self._waiting, self.outgoing = self._waiting, self.outgoing, [], []
            if not self._transport.is_closing():
                self._transport.write(self._framer.encode(Tag.BATCH, messages, buffers))

    def close(self) -> None:
        self.flush()
        if self._transport is not None:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._framer.close()
        self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        handlers = self._handlers
        for _, messages, buffers in self._framer.feed(data):
            self.incoming = buffers
            for message in messages:
                handlers[message[0]](*message[1:])
        self.incoming = []

    def _question(self, key: int, message: tuple[Any, ...]) -> None:
        async def answer() -> None:
            handler: Callable[..., Any] = self._handlers[message[0]]
            self.send("answer", key, await handler(*message[1:]))

        task = asyncio.create_task(answer())
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    def _answer(self, key: int, value: object) -> None:
        if key in self._questions:
            self._questions[key].set_result(value)
