"""A server's parts, put together from its settings: load, listen, drain and stop."""

import asyncio
import logging
from collections.abc import Sequence

from modelport.app import compound_flags
from modelport.app.ports import Ports
from modelport.app.settings import Settings
from modelport.core.errors import ServingError, SetupError, listing
from modelport.engine.cache import Cache
from modelport.engine.engine import Engine
from modelport.engine.model import Limits, Shared
from modelport.engine.tracing import Tracer
from modelport.formats.artifact import LoadOptions
from modelport.formats.discovery import Catalog
from modelport.protocols.v2.log_settings import LogSettings
from modelport.protocols.v2.regions import Regions
from modelport.protocols.v2.service import Service

log = logging.getLogger(__name__)

_FINALIZE_AT_LEAST = 1.0  # seconds, even when draining used up the exit timeout


class Node:
    """Making one looks for the models, which blocks, and may raise SetupError."""

    def __init__(self, paths: Sequence[str], settings: Settings, logs: LogSettings) -> None:
        mode = settings.model_control_mode
        if settings.load_model and mode != "explicit":
            raise SetupError("--load-model needs --model-control-mode explicit")
        self._settings = settings
        options, shared = _load_options(settings), _shared(settings)
        catalog = Catalog(paths, settings.model_repository)
        self._sources = catalog.scan()
        self._first = list(self._sources)
        if mode == "explicit":
            if unknown := sorted(set(settings.load_model) - {"*", *self._sources}):
                raise SetupError(
                    f"--load-model names {listing(unknown)}, which no repository holds"
                )
            if "*" not in settings.load_model:
                self._first = list(dict.fromkeys(settings.load_model))
        elif not self._first:
            log.warning("There are no models to serve")
        self.engine = Engine(catalog, mode, options, shared)
        self.engine.expect(self._first)
        regions = Regions(settings.allow_client_shm)
        self.service = Service(self.engine, settings.strict_readiness, regions, logs)
        self.ports = Ports(self.service)
        self._patience = settings.exit_timeout_secs

    async def load(self) -> dict[str, str]:
        """Returns the failures that the server must stop for, by model."""
        fatal = self._settings.exit_on_error
        failures = await self.engine.start(self._sources, self._first, fatal)
        self.engine.keep_polling(self._settings.repository_poll_secs)
        return failures if fatal else {}

    async def drain(self) -> bool:
        """Returns whether every accepted request was answered within the exit timeout."""
        loop, limit = asyncio.get_running_loop(), self._settings.exit_timeout_secs
        began = loop.time()
        self.engine.hurry()
        try:
            async with asyncio.timeout(max(limit, 0.2)):
                await self.ports.drain()
                while self.engine.answering:  # noqa: ASYNC110 - callers that came by no port
                    await asyncio.sleep(0.01)
        except TimeoutError:
            return False
        finally:
            self._patience = limit - (loop.time() - began)
        return True

    async def stop(self) -> None:
        await self.engine.stop(max(self._patience, _FINALIZE_AT_LEAST))
        await asyncio.sleep(0)  # for the refusals that are on their way
        self.ports.close()
        self.service.regions.unregister("")


def _load_options(settings: Settings) -> LoadOptions:
    return LoadOptions(
        instances=settings.instances,
        threads=settings.threads,
        max_batch_size=settings.max_batch_size,
        device=settings.device,
        auto_complete=not settings.disable_auto_complete_config,
        config_name=settings.model_config_name,
        backend_config=compound_flags.backend_config(settings.backend_config),
    )


def _shared(settings: Settings) -> Shared:
    limits = Limits(
        max_queue_size=settings.max_queue_size,
        max_queue_bytes=settings.max_queue_bytes,
        load_timeout=settings.load_timeout,
        load_threads=settings.model_load_thread_count,
        finalize_timeout=max(settings.exit_timeout_secs, _FINALIZE_AT_LEAST),
        replay=not settings.no_replay,
    )
    cache_size = compound_flags.cache_size(settings.cache_config)
    try:
        tracer = Tracer(*compound_flags.trace_config(settings.trace_config))
    except ServingError as error:
        raise SetupError(f"--trace-config: {error}") from None
    return Shared(limits, Cache(cache_size) if cache_size else None, tracer)
