"""Run a ModelServer on a thread of its own, so that the program around it may block."""

import asyncio
import atexit
import contextlib
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any

import uvloop

from modelport.core.errors import Code, ServingError, SetupError, retrying
from modelport.engine.repository.loader import load_failures
from modelport.server import output
from modelport.server.model_server import ModelServer
from modelport.system.tasks import BackgroundTasks, in_thread

_NOT_STARTED = "the server has not started; use `with`, or start()"
_STOPPED = "the server has stopped, and cannot restart; make a new one"


class LoopThread:
    """A thread with an event loop that runs a ModelServer. Any thread may use it.

    It holds no reference to its Server, which can thus be dropped.
    """

    server: ModelServer  # for use on its thread only

    def __init__(self, make: Callable[[], ModelServer]) -> None:
        self._make = make
        self._lock = threading.RLock()  # a finalizer may run while it is held
        self._thread: threading.Thread | None = None
        self._loop: asyncio.AbstractEventLoop | None = None  # while it takes work
        self._stop_requested = False
        self._stop = asyncio.Event()
        self._tasks = BackgroundTasks()
        self._started = _uncancellable()
        self._stopped = _uncancellable()
        self.while_draining: set[Callable[[], None]] = set()  # called often, on its thread

    @property
    def running(self) -> bool:
        return self._started.done() and not self._stop_requested

    def start(self) -> Future[None]:
        with self._lock:
            if self._stop_requested:
                raise ServingError(_STOPPED, Code.UNAVAILABLE)
            if self._thread is None:
                output.relay_for_workers()
                self._thread = threading.Thread(target=self._run, name="modelport", daemon=True)
                self._thread.start()
                atexit.register(self._stop_at_exit)
        return self._started

    def stop(self) -> Future[None]:
        with self._lock:
            if self._thread is None and not self._stop_requested:
                self._stopped.set_result(None)
            self._stop_requested = True
            if self._loop is not None:
                self._loop.call_soon_threadsafe(self._stop.set)
        return self._stopped

    def post(self, function: Callable[[], object]) -> None:
        """Schedule a step of work that is already accepted, even while the server drains."""
        with self._lock:
            if self._loop is None or not self._started.done():
                raise self._not_running()
            self._loop.call_soon_threadsafe(function)

    def submit(self, function: Callable[[], object]) -> None:
        """Schedule new work. Raises ServingError unless the server is running."""
        with self._lock:
            if not self.running:
                raise self._not_running()
            self.post(function)

    def call(self, function: Callable[[ModelServer], Any]) -> Future[Any]:
        """Run a function on the loop, and await its result if need be. It cannot be cancelled."""
        result = _uncancellable()

        async def run(value: Any) -> None:
            try:
                result.set_result(await value if inspect.isawaitable(value) else value)
            except Exception as error:
                result.set_exception(error)

        def begin() -> None:
            try:
                value = function(self.server)
            except Exception as error:
                result.set_exception(error)
                return
            task = self._tasks.start(run(value))
            task.add_done_callback(lambda _: _fail(result, self._not_running()))

        self.submit(partial(retrying, begin, lambda _: None))
        return result

    def _not_running(self) -> ServingError:
        return ServingError(_STOPPED if self._stop_requested else _NOT_STARTED, Code.UNAVAILABLE)

    def _stop_at_exit(self) -> None:
        if self._thread is not None and self._thread.is_alive():  # which it is not after a fork
            self.stop().result()

    def _run(self) -> None:
        failure: BaseException | None = None
        try:
            uvloop.run(self._main())
        except BaseException as error:
            failure = error
        with self._lock:
            self._loop, self._stop_requested = None, True
        atexit.unregister(self._stop_at_exit)
        if failure is not None and self._started.done():
            self._stopped.set_exception(failure)
        else:
            self._stopped.set_result(None)
        _fail(self._started, failure or self._not_running())

    async def _main(self) -> None:
        with self._lock:
            self._loop = asyncio.get_running_loop()
            if self._stop_requested:
                self._stop.set()
        starting = asyncio.create_task(self._start())
        stopping = asyncio.create_task(self._stop.wait())
        try:
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
                self._started.set_result(None)
                await stopping
                await self._drain()
        finally:
            starting.cancel()
            if hasattr(self, "server"):
                await self.server.stop()
            with self._lock:
                self._loop = None
            await asyncio.sleep(0.001)  # what was posted until now still runs

    async def _start(self) -> None:
        self.server = await in_thread(self._make)
        if failures := await self.server.load():
            raise SetupError(load_failures(failures))

    async def _drain(self) -> None:
        draining = asyncio.create_task(self.server.drain())
        while not (await asyncio.wait([draining], timeout=0.1))[0]:
            for function in list(self.while_draining):
                function()


def _uncancellable() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def _fail(future: Future[Any], error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):  # it has its result
        future.set_exception(error)
