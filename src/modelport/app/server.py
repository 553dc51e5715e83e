"""A server's life: open its ports, load its models, serve until a signal, and drain."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import suppress

from modelport.app.banner import banner
from modelport.app.settings import Settings
from modelport.core.allocator import keep_freed_memory
from modelport.core.errors import SetupError, listing
from modelport.engine.engine import Engine
from modelport.formats.artifact import Source
from modelport.formats.discovery import discover
from modelport.protocols import prometheus
from modelport.protocols.v2 import routes as v2
from modelport.transport.listener import Listener
from modelport.transport.routes import Routes

log = logging.getLogger(__name__)

_FINALIZE_AT_LEAST = 1.0  # seconds, even when draining used up the exit timeout


class Server:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._engine = Engine(_sources(settings), settings.options, settings.limits)
        self._listeners: list[Listener] = []
        self._stopping = asyncio.Event()
        self._impatient = asyncio.Event()  # a second signal

    async def run(self, on_ready: Callable[[], None]) -> int:
        """Returns the exit status. Raises SetupError if a port cannot be opened."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._signalled)
        _allow_many_files()
        keep_freed_memory()
        patience = self._settings.exit_timeout
        try:
            url, metrics_url = await self._listen()
            loading = asyncio.create_task(self._engine.load(self._settings.exit_on_error))
            if not await _unless(self._stopping, loading):
                return 0
            if not loading.result() and self._settings.exit_on_error:
                return 1
            on_ready()
            print(
                banner([spec for spec, _ in self._engine.statistics()], url, metrics_url),
                flush=True,
            )
            gc.freeze()  # what start-up made is never garbage, so collections need not walk it
            # Above what the requests in flight hold, which is not garbage either.
            gc.set_threshold(5000)

            await self._stopping.wait()
            began = loop.time()
            drained = await self._drain()
            patience = max(_FINALIZE_AT_LEAST, patience - (loop.time() - began))
            return 0 if drained else 1
        finally:
            await self._engine.stop(max(patience, _FINALIZE_AT_LEAST))
            for listener in self._listeners:
                listener.close()

    def _signalled(self) -> None:
        (self._impatient if self._stopping.is_set() else self._stopping).set()

    def _is_ready(self) -> bool:
        if self._engine.loading or self._stopping.is_set():
            return False
        return not self._settings.strict_readiness or self._engine.all_ready()

    async def _listen(self) -> tuple[str, str | None]:
        settings, routes = self._settings, Routes()
        v2.add_routes(routes, self._engine, self._is_ready, settings.max_body)
        metrics = routes if settings.metrics == settings.http and settings.http.port else Routes()
        prometheus.add_routes(metrics, self._engine)
        url = await self._open(routes, settings.http.host, settings.http.port, "--http-port")
        if settings.metrics is None or metrics is routes:
            return url, url if settings.metrics else None
        return url, await self._open(
            metrics, settings.metrics.host, settings.metrics.port, "--metrics-port"
        )

    async def _open(self, routes: Routes, host: str, port: int, flag: str) -> str:
        listener = Listener(routes, self._settings.max_body)
        url = await listener.open(host, port, flag)
        self._listeners.append(listener)
        return url

    async def _drain(self) -> bool:
        """Whether every accepted request was answered. Metrics are served meanwhile."""
        limit = self._settings.exit_timeout
        log.info("Stopping: requests in flight have %g s to finish", limit)
        self._engine.hurry()
        with suppress(TimeoutError):
            async with asyncio.timeout(max(limit, 0.1)):
                if await _unless(self._impatient, asyncio.create_task(self._listeners[0].drain())):
                    return True
        log.warning("Stopping with requests unanswered; --exit-timeout-secs sets how long they get")
        return False


async def _unless(event: asyncio.Event, task: asyncio.Task[object]) -> bool:
    """Wait for the task, or cancel it once the event is set. Returns whether it finished."""
    waiter = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([task, waiter], return_when=asyncio.FIRST_COMPLETED)
        return task.done()
    finally:
        waiter.cancel()
        task.cancel()
        await asyncio.wait([task, waiter])


def _sources(settings: Settings) -> list[Source]:
    sources = discover(settings.paths, settings.repositories, settings.options)
    if settings.only is not None:
        if unknown := settings.only - {source.name for source in sources}:
            raise SetupError(
                f"--load-model names {listing(sorted(unknown))}, which no repository holds"
            )
        sources = [source for source in sources if source.name in settings.only]
    if not sources:
        log.warning("There are no models to serve")
    return sources


def _allow_many_files() -> None:
    """Each connection is a descriptor, and the usual soft limit is only 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
