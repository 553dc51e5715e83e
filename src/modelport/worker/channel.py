"""The worker's end of its channel."""

from __future__ import annotations

import os
import socket
import threading
from typing import Callable

from modelport.core.runtime import InputUse
from modelport.core.tensor import Buffer
from modelport.ipc import shared_memory
from modelport.ipc.frames import Frame, Framer, Tag
from modelport.worker.failures import ForkedError

_ALIGNMENT = 16  # what `malloc` gives, and so what native code may count on
_MAX_BORROWED = 128 << 20  # so that a model that keeps its inputs leaves room for other models'


class Channel:
    """The socket and shared memory to the server. Any thread may send, and any may wait.

    There is no reader thread, whose hand-over would delay every batch. A thread that waits for
    something reads the socket itself, on behalf of all, unless another one is already reading.
    When the server's end closes, the process exits.
    """

    def __init__(self, socket_fd: int, memory_fd: int, receive: Callable[[Frame], None]) -> None:
        os.set_inheritable(socket_fd, False)
        self._socket = socket.socket(fileno=socket_fd)
        self._socket.setblocking(True)
        index = int.from_bytes(self._socket.recv(8, socket.MSG_WAITALL), "little")
        if not index:
            os._exit(1)
        memory = shared_memory.join(memory_fd, index)
        assert memory.own is not None
        self._segment = memory.own
        self._framer = Framer(memory)
        self.input_use = InputUse.COPIES  # its runtime's, once that is open
        self._receive = receive
        self._sending = threading.Lock()
        self._framing = threading.Lock()
        # Held while `receive` runs and while a waiter's condition is tested.
        self.state = threading.RLock()
        self._changed = threading.Condition(self.state)
        self._deferred = b""
        self._reading = False
        self._waiters = 0
        self.forked = False  # whether this process is a fork of the worker

    def before_fork(self) -> None:
        """Take the inputs out of shared memory, so that a fork has its own, as of all others."""
        if not self.forked and self._framer.borrowed_size():
            with self._framing:
                self._framer.copy_borrowed()

    def disown(self) -> None:
        """Close the socket in a fork, so that the server still sees the worker itself exit."""
        if not self.forked:
            self.forked = True
            self._socket.close()

    @property
    def is_busy(self) -> bool:
        """Whether a frame is being written or read, perhaps by the very thread that asks."""
        return self._sending.locked() or self._framing.locked()

    def mark_begun(self, key: int) -> None:
        """Record the highest key that has begun to run, for the server to read after a crash."""
        self._segment.write_mark(key)

    def return_buffers(self) -> None:
        """Tell the server of the inputs that were dropped since the last frame."""
        if self._framer.has_returns:
            self.send(Tag.RETURN, None)

    def send(
        self, tag: Tag, body: object, buffers: list[Buffer] | None = None, defer: bool = False
    ) -> None:
        """Send a frame. With `defer` it leaves with the next, which spares the server a wake-up."""
        if self.forked:
            raise ForkedError
        with self._sending:
            with self._framing:
                data = self._deferred + self._framer.encode(tag, body, buffers)
            self._deferred = data if defer else b""
            if defer:
                return
            try:
                self._socket.sendall(data)
            except ConnectionError:
                os._exit(1)

    def wait(self, condition: Callable[[], object]) -> None:
        """Return once `condition` holds. Do not call this while holding `state`."""
        if self.forked:
            raise ForkedError
        with self.state:
            while not condition():
                if self._reading:
                    self._waiters += 1
                    self._changed.wait()
                    self._waiters -= 1
                else:
                    self._read(0)

    def poll(self) -> None:
        """Take in what has arrived, without waiting."""
        if self.forked:
            return
        with self.state:
            while not self._reading and self._read(socket.MSG_DONTWAIT):
                pass

    def _read(self, flags: int) -> bool:
        self._reading = True
        self.state.release()
        try:
            data = self._socket.recv(65536, flags)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        finally:
            self.state.acquire()
            self._reading = False
            if self._waiters:
                self._changed.notify_all()
        if not data:
            os._exit(1)
        with self._framing:
            frames = self._framer.feed(data)
        for tag, body, buffers in frames:
            if buffers:
                has_room = self._framer.borrowed_size() <= _MAX_BORROWED
                use = self.input_use if has_room else InputUse.COPIES
                buffers[:] = [_for_the_runtime(buffer, use) for buffer in buffers]
            self._receive((tag, body, buffers))
        return True


def _for_the_runtime(buffer: Buffer, use: InputUse) -> Buffer:
    """Return the buffer itself if the runtime may use it in place, and otherwise a copy."""
    if (block := shared_memory.block_of(buffer)) is None:
        return buffer
    needed = InputUse.READS if memoryview(buffer).readonly else InputUse.WRITES
    return buffer if use >= needed and block.offset % _ALIGNMENT == 0 else bytearray(buffer)
