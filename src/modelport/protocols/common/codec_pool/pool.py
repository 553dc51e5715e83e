"""The server's end: a few threads, each of which keeps a helper process while there is work."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from modelport.core.errors import Code, NotYetError, ServingError
from modelport.engine.scheduling.batcher import queue_full
from modelport.protocols.common.codec_pool import wire
from modelport.protocols.common.codec_pool.backlog import Backlog

T = TypeVar("T")
_Call = tuple[Callable[..., Any], tuple[object, ...]]

_MOST_HELPERS, _MOST_FOR_A_MODEL = 3, 2  # so that one model's flood leaves a helper for the others
_IDLE_SECONDS = 20.0
_BOOT = "import sys, runpy; sys.path[:] = sys.argv[2:]; runpy.run_module({!r}, run_name='__main__')"


@dataclass(eq=False)
class _Task:
    call: _Call
    future: Future[Any]


class CodecPool:
    """Used on the event loop. Functions and arguments must be such that they can be pickled."""

    def __init__(self, most_bytes: int) -> None:
        """`most_bytes` bounds the bodies that wait, for each model."""
        self._most_bytes = most_bytes
        self._backlog = Backlog[_Task](_MOST_FOR_A_MODEL)
        self._changed = threading.Condition()
        self._threads = 0
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._ready: tuple[_Call, asyncio.Future[Any]] | None = None

    @property
    def has_result(self) -> bool:
        """Whether the handler that runs now was called again, to take its result."""
        return self._ready is not None

    def result(self, model: str, function: Callable[..., T], *arguments: object) -> T:
        """Raises NotYetError at first. When its handler is called again, the result is here.

        So the handler holds no model meanwhile, and a rollout cannot take one from under it.
        """
        ready, self._ready = self._ready, None
        if ready is not None and ready[0] == (function, arguments):
            value: T = ready[1].result()
            return value
        waiting = self._backlog.size(model)
        if waiting and waiting + _size(arguments) > self._most_bytes:
            raise queue_full(f"{self._most_bytes} bytes to be parsed; see --max-queue-bytes")

        def retry(again: Callable[[], None]) -> Callable[[], None]:
            def done(future: asyncio.Future[Any]) -> None:
                self._ready = (function, arguments), future
                future.exception()  # seen, even if the handler fails before it asks
                try:
                    again()
                finally:
                    self._ready = None

            return self.run(model, function, arguments, done)

        raise NotYetError("The request's body is still being read", retry)

    def run(
        self,
        model: str,
        function: Callable[..., T],
        arguments: tuple[object, ...],
        done: Callable[[asyncio.Future[T]], None],
    ) -> Callable[[], None]:
        """Returns a function that withdraws it."""
        task = _Task((function, arguments), Future())
        future, wanted = asyncio.wrap_future(task.future), [done]
        future.add_done_callback(lambda own: wanted.pop()(own) if wanted else None)
        with self._changed:
            self._backlog.add(model, task, _size(arguments))
            self._changed.notify()
            if self._threads < min(self._backlog.helpers_wanted, _MOST_HELPERS):
                threading.Thread(target=self._work, name="modelport-aside", daemon=True).start()
                self._threads += 1

        def withdraw() -> None:
            wanted.clear()
            future.cancel()
            with self._changed:
                self._backlog.discard(model, task)

        return withdraw

    def close(self) -> None:
        for process in list(self._processes):
            process.kill()
            process.wait()

    def _work(self) -> None:
        with contextlib.ExitStack() as helper:
            link: socket.socket | None = None
            while (taken := self._next()) is not None:
                model, call, future = taken[0], taken[1].call, taken[1].future
                try:
                    if future.set_running_or_notify_cancel():
                        outcome = None
                        if link is not None:
                            with contextlib.suppress(OSError, EOFError):  # it died while idle
                                outcome = wire.ask(link, call)
                        if outcome is None:
                            helper.close()
                            link = self._start(helper)
                            outcome = wire.ask(link, call)
                        _settle(future, *outcome)
                        del outcome
                except Exception as error:
                    helper.close()
                    link = None
                    future.set_exception(_lost(error))
                del taken, call, future
                with self._changed:
                    self._backlog.finish(model)

    def _next(self) -> tuple[str, _Task] | None:
        with self._changed:
            taken = self._changed.wait_for(self._backlog.take, _IDLE_SECONDS)
            self._threads -= taken is None
            return taken

    def _start(self, stack: contextlib.ExitStack) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as own:
            own.enter_context(ours)
            number, boot = theirs.fileno(), _BOOT.format(__package__)
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", boot, str(number), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[number],
                process_group=0,
            )
            stack.push(own.pop_all())
        self._processes.add(process)
        for step in (partial(self._processes.discard, process), process.wait, process.kill):
            stack.callback(step)
        return ours


def _size(arguments: tuple[object, ...]) -> int:
    return sum(len(each) for each in arguments if isinstance(each, bytes | bytearray))


def _settle(future: Future[Any], kind: str, content: Any) -> None:
    if kind == "value":
        future.set_result(content)
    else:
        future.set_exception(ServingError(*content) if kind == "refusal" else RuntimeError(content))


def _lost(error: Exception) -> Exception:
    if not isinstance(error, OSError | EOFError):
        return error
    message = "the process that reads and writes large bodies has ended, perhaps for lack of memory"
    return ServingError(message, Code.UNAVAILABLE, retry_after=1)
