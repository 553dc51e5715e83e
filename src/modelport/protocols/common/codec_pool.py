"""Read and write large bodies in other processes, so that small requests do not wait for them.

Parsing holds the interpreter's lock, so a thread would not do. Calls and results are pickled, on a
channel that nobody else has. A client's bytes travel as a value, and are never loaded as a pickle.
"""

import asyncio
import contextlib
import io
import pickle
import traceback
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from modelport.codecs import compression
from modelport.core.errors import Code, NotYetError, ServingError
from modelport.core.tensor import Buffer
from modelport.engine.limits import queue_full
from modelport.ipc.shared_memory import LARGE
from modelport.system import children
from modelport.system.children import Channel
from modelport.system.tasks import BackgroundTasks, in_thread

T = TypeVar("T")
_Call = tuple[Callable[..., Any], tuple[object, ...]]

_MAX_RUNNING, _MAX_FOR_A_MODEL = 3, 2  # so that one model's flood leaves a process for the others
_IDLE_SECONDS = 20.0
_ENDED = "the process that reads and writes large bodies has ended, perhaps for lack of memory"


@dataclass(eq=False)
class _Task:
    call: _Call
    future: asyncio.Future[Any]


class _Backlog:
    """A queue of tasks for each model, served in turn. None may have over `share` running."""

    def __init__(self, share: int) -> None:
        self._share = share
        self._queues = OrderedDict[str, dict[_Task, int]]()  # each task with its size
        self._running = Counter[str]()
        self._bytes = Counter[str]()

    def size(self, model: str) -> int:
        """Return the bytes that wait for this model."""
        return self._bytes[model]

    def add(self, model: str, task: _Task, size: int) -> None:
        self._queues.setdefault(model, {})[task] = size
        self._bytes[model] += size

    def discard(self, model: str, task: _Task) -> None:
        if task in self._queues.get(model, ()):
            self._bytes[model] -= self._queues[model].pop(task)
            if not self._queues[model]:
                del self._queues[model], self._bytes[model]

    def take(self) -> tuple[str, _Task] | None:
        """Take the first task of the model that has waited longest for its turn. See `finish`."""
        model = next((name for name in self._queues if self._running[name] < self._share), None)
        if model is None:
            return None
        task = next(iter(self._queues[model]))
        self._queues.move_to_end(model)
        self.discard(model, task)
        self._running[model] += 1
        return model, task

    def finish(self, model: str) -> None:
        self._running -= Counter([model])


class CodecPool:
    """A few processes that call functions for the event loop. Each ends after a time with none."""

    def __init__(self, max_bytes: int) -> None:
        """`max_bytes` bounds the bodies that wait, for each model."""
        self._max_bytes = max_bytes
        self._backlog = _Backlog(_MAX_FOR_A_MODEL)
        self._runners = BackgroundTasks()
        self._processes: set[_Process] = set()  # one for each runner
        self._warming = 0  # calls of `warm_up` that have not ended
        self._idle: list[asyncio.Future[tuple[str, _Task]]] = []  # one for each idle runner
        self._ready: tuple[_Call, asyncio.Future[Any]] | None = None

    @property
    def has_result(self) -> bool:
        """Whether the handler that runs now was called again, to take its result."""
        return self._ready is not None

    def warm_up(self, model: str, function: Callable[..., object]) -> bool:
        """Return whether a model's share of the processes is running. If not, they are started.

        They import `function` meanwhile, so that no request has to wait for that.
        """
        is_warm = sum(process.is_running for process in self._processes) >= _MAX_FOR_A_MODEL
        if not is_warm and not self._warming:
            self._warming = _MAX_FOR_A_MODEL
            for _ in range(_MAX_FOR_A_MODEL):
                self.run(model, callable, (function,), self._on_warm)
        return is_warm

    def result(self, model: str, function: Callable[..., T], *arguments: object) -> T:
        """Raise NotYetError, and return the function's result when the handler runs again.

        So the handler holds no model meanwhile, and a rollout cannot take one from under it.
        """
        ready, self._ready = self._ready, None
        if ready is not None and ready[0] == (function, arguments):
            value: T = ready[1].result()
            return value
        waiting = self._backlog.size(model)
        if waiting and waiting + _size(arguments) > self._max_bytes:
            raise queue_full(f"{self._max_bytes} bytes to be parsed; see --max-queue-bytes")

        def subscribe(again: Callable[[], None]) -> Callable[[], None]:
            def done(future: asyncio.Future[Any]) -> None:
                self._ready = (function, arguments), future
                future.exception()  # seen, even if the handler fails before it asks
                try:
                    again()
                finally:
                    self._ready = None

            return self.run(model, function, arguments, done)

        raise NotYetError("The request's body is still being read", subscribe)

    def run(
        self,
        model: str,
        function: Callable[..., T],
        arguments: tuple[object, ...],
        done: Callable[[asyncio.Future[T]], None],
    ) -> Callable[[], None]:
        """Queue a call. Returns a function that cancels it."""
        task = _Task((function, arguments), asyncio.get_running_loop().create_future())
        callbacks = [done]
        task.future.add_done_callback(lambda future: callbacks and callbacks.pop()(future))
        self._backlog.add(model, task, _size(arguments))
        if (self._idle or len(self._processes) < _MAX_RUNNING) and (taken := self._backlog.take()):
            if self._idle:
                self._idle.pop().set_result(taken)
            else:
                self._processes.add(process := _Process())
                self._runners.start(self._run_tasks(process, [taken]))

        def cancel() -> None:
            callbacks.clear()
            task.future.cancel()
            self._backlog.discard(model, task)

        return cancel

    async def close(self) -> None:
        await self._runners.cancel()

    def _on_warm(self, future: asyncio.Future[bool]) -> None:
        self._warming -= 1
        future.exception()  # if a process cannot start, the bodies are parsed here

    async def _run_tasks(self, process: "_Process", taken: list[tuple[str, _Task]]) -> None:
        """Run tasks in one process. `taken` is a list so that no task outlives its run."""
        async with contextlib.aclosing(process):
            while taken:
                await self._run_task(process, *taken.pop())
                taken += filter(None, [self._backlog.take() or await self._wait_for_task()])
            self._processes.remove(process)

    async def _run_task(self, process: "_Process", model: str, task: _Task) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):  # it was cancelled meanwhile
            try:
                if task.call[0] is compression.decompress:  # zlib releases the interpreter's lock
                    task.future.set_result(await in_thread(task.call[0], *task.call[1]))
                else:
                    task.future.set_result(await process.call(task.call))
            except Exception as error:
                task.future.set_exception(error)
        self._backlog.finish(model)

    async def _wait_for_task(self) -> tuple[str, _Task] | None:
        handed: asyncio.Future[tuple[str, _Task]] = asyncio.get_running_loop().create_future()
        self._idle.append(handed)
        await asyncio.wait([handed], timeout=_IDLE_SECONDS)
        if handed.done():
            return handed.result()
        self._idle.remove(handed)
        return None


class _Process:
    """One child of the pool. It starts at its first call, and again after it has died."""

    def __init__(self) -> None:
        self._stack = contextlib.AsyncExitStack()
        self._channel: Channel | None = None
        self.is_running = False  # it has started, and ended a call

    async def call(self, call: _Call) -> Any:
        outcome = await _exchange(self._channel, call) if self._channel else None
        if outcome is None:  # it may have died while it was idle
            await self.aclose()
            with contextlib.suppress(OSError):
                self._channel = await self._stack.enter_async_context(children.child(__name__))
                await self._channel.open()
                outcome = await _exchange(self._channel, call)
        if outcome is None:
            raise ServingError(_ENDED, Code.UNAVAILABLE, retry_after=1)
        self.is_running = True
        value, error, crash = outcome
        if error or crash:
            raise ServingError(*error) if error else RuntimeError(crash)
        return value

    async def aclose(self) -> None:
        self._channel, self.is_running = None, False
        await self._stack.aclose()


async def _exchange(channel: Channel, call: _Call) -> Any:
    """Send a call, and return its outcome. None if the process has ended."""
    outcomes: list[object] = []
    arrived = asyncio.get_running_loop().create_future()

    def receive(data: bytes) -> None:
        outcomes.append(_load(channel, data))
        arrived.set_result(None)

    channel.on("done", receive)
    channel.send("run", _dump(channel, call))
    await asyncio.wait([arrived, channel.closed], return_when=asyncio.FIRST_COMPLETED)
    return outcomes.pop() if outcomes else None


async def child_main(channel: Channel) -> None:
    """Call each function that the server sends, until it closes the channel."""

    def run(data: bytes) -> None:
        outcome: tuple[object, object, str]
        try:
            function, arguments = _load(channel, data)
            outcome = function(*arguments), None, ""
        except ServingError as error:
            outcome = None, (error.message, error.code, error.status), ""
        except Exception:
            outcome = None, None, traceback.format_exc()
        channel.send("done", _dump(channel, outcome))

    channel.on("run", run)
    await channel.open()
    await channel.closed


class _Pickler(pickle.Pickler):
    """A pickler that sends large buffers beside the pickle, through shared memory."""

    buffers: list[Buffer]

    def persistent_id(self, obj: object) -> object:
        kind = type(obj)
        if kind is memoryview or (kind in (bytes, bytearray) and len(cast(bytes, obj)) > LARGE):
            self.buffers.append(cast(Buffer, obj))
            return len(self.buffers) - 1, kind is bytes
        return None


class _Unpickler(pickle.Unpickler):
    buffers: list[Buffer]

    def persistent_load(self, pid: Any) -> Buffer:
        return bytes(self.buffers[pid[0]]) if pid[1] else self.buffers[pid[0]]


def _dump(channel: Channel, value: object) -> bytes:
    pickler = _Pickler(stream := io.BytesIO())
    pickler.buffers = channel.outgoing
    pickler.dump(value)
    return stream.getvalue()


def _load(channel: Channel, data: bytes) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.buffers = channel.incoming
    return unpickler.load()


def _size(arguments: tuple[object, ...]) -> int:
    return sum(len(each) for each in arguments if isinstance(each, bytes | bytearray | memoryview))
