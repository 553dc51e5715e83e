"""A server's parts, put together from its settings: load, listen, drain and stop."""

import asyncio
import logging
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import msgspec

from modelport.content.body_limits import BodyLimits
from modelport.core.errors import ServingError, SetupError, listing
from modelport.engine.engine import Engine
from modelport.engine.limits import ModelLimits, TimeLimit
from modelport.engine.repository.eviction import OnDemandSettings
from modelport.engine.scheduling.batcher import QueueLimits
from modelport.engine.scheduling.cache import ResponseCache
from modelport.engine.scheduling.model import EngineContext
from modelport.formats.artifact import LoadOptions
from modelport.formats.discovery import Catalog
from modelport.formats.storage import archives, cache
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.protocols.v2.service import V2Service
from modelport.protocols.v2.shared_memory import SharedMemoryRegions
from modelport.server import banner, sagemaker_env, triton_settings
from modelport.server.ports import Ports
from modelport.server.settings import NetworkSettings, Settings
from modelport.system import memory, terminal
from modelport.telemetry.export import open_spans
from modelport.telemetry.logs import LogSettings
from modelport.telemetry.requests import RequestLog
from modelport.telemetry.triton_trace import Tracer

log = logging.getLogger(__name__)

_FINALIZE_AT_LEAST = 1.0  # seconds, even when draining used up the exit timeout


class ModelServer:
    """Making one looks for the models, which blocks, and may raise SetupError."""

    def __init__(
        self,
        paths: Sequence[str],
        settings: Settings,
        logs: LogSettings,
        container: Endpoint | None = None,
    ) -> None:
        """As a SageMaker `container`, it also serves what the platform puts under /opt/ml."""
        self._settings = settings = _reloading(settings) if settings.reload else settings
        if settings.load_model and not _loads_by_name(settings):
            raise SetupError("--load-model needs --model-control-mode explicit")
        on_demand, shared = _demand_rules(settings), _shared(settings)
        endpoint = container or sagemaker_env.endpoint()
        single = container is not None and not endpoint.multi_model
        options = load_options(settings, endpoint, alone=single and not on_demand)
        artifact = endpoint.root / "model" if single else None
        name = "" if container else settings.model_name
        if name and (len(paths) != 1 or settings.model_repository or settings.on_demand):
            raise SetupError("--model-name needs exactly one PATH, and no --on-demand")
        catalog = Catalog(
            paths, settings.model_repository, options, settings.on_demand, artifact, name
        )
        self._sources = catalog.scan()
        default = _default_model(endpoint, catalog.hosted, self._sources, settings.on_demand)
        self._first = _first_models(
            settings, self._sources, [default] if single and default else []
        )
        self.engine = Engine(catalog, settings.model_control_mode, options, shared, on_demand)
        self.engine.expect(self._sources, self._first)
        if settings.allow_client_shm and sys.platform != "linux":
            raise SetupError("--allow-client-shm needs Linux's /dev/shm")
        regions = SharedMemoryRegions(settings.allow_client_shm)
        rules = BodyLimits(
            settings.max_json_depth,
            settings.max_form_parts,
            settings.max_tensor_elements,
            settings.max_queue_bytes,
        )
        self.service = V2Service(self.engine, settings.strict_readiness, regions, logs, rules)
        self.ports = Ports(self.service, replace(endpoint, default_model=default))
        self._timeout = settings.exit_timeout_secs

    async def start(self, network: NetworkSettings, on_loaded: Callable[[], None]) -> str | None:
        """Listen, and then load. Returns the banner, or None if the server cannot go on."""
        addresses = await self.ports.open(network)
        async with terminal.ticking(lambda: banner.progress(self.engine, self._first)):
            if await self.load():
                return None
        on_loaded()
        ports = banner.Addresses(
            addresses, self.ports.loopback_only, self.ports.secure, network.allow_console
        )
        return banner.text(self.engine, ports)

    async def load(self) -> dict[str, str]:
        """Returns the failures that the server must stop for, by model."""
        fatal = self._settings.exit_on_error
        threading.Thread(target=cache.sweep, name="modelport-files", daemon=True).start()
        failures = await self.engine.start(self._sources, self._first, fatal)
        self.engine.start_polling(self._settings.repository_poll_secs, failures)
        return failures if fatal else {}

    async def drain(self) -> bool:
        """Returns whether every accepted request was answered within the exit timeout."""
        loop, limit = asyncio.get_running_loop(), self._settings.exit_timeout_secs
        began = loop.time()
        self.engine.begin_drain()
        try:
            async with asyncio.timeout(max(limit, 0.2)):
                await self.ports.drain()
                while self.engine.has_open_requests:  # noqa: ASYNC110 - callers that came by no port
                    await asyncio.sleep(0.01)
        except TimeoutError:
            return False
        finally:
            self._timeout = limit - (loop.time() - began)
        return True

    async def stop(self) -> None:
        await self.engine.stop(max(self._timeout, _FINALIZE_AT_LEAST))
        await asyncio.sleep(0)  # for the refusals that are on their way
        await self.ports.close()
        self.service.regions.unregister("")
        self.service.codec_pool.close()


def _reloading(settings: Settings) -> Settings:
    """It is quick polling, in which a mistake waits to be mended."""
    if settings.on_demand or settings.model_control_mode == "explicit":
        raise SetupError("--reload goes with neither --on-demand nor the `explicit` mode")
    return msgspec.structs.replace(
        settings, model_control_mode="poll", repository_poll_secs=0.25, exit_on_error=False
    )


def _demand_rules(settings: Settings) -> OnDemandSettings | None:
    if not settings.on_demand:
        if settings.memory_budget or settings.idle_unload:
            raise SetupError("--memory-budget and --idle-unload need --on-demand")
        return None
    if settings.model_control_mode == "poll":
        raise SetupError("--on-demand finds new models by itself; leave out the `poll` mode")
    if settings.memory_budget and not memory.is_measurable():
        raise SetupError("--memory-budget needs Linux's /proc, to measure memory")
    return OnDemandSettings(
        settings.memory_budget, settings.idle_unload, settings.model_load_thread_count
    )


def _default_model(
    endpoint: Endpoint, hosted: list[str], names: Collection[str], on_demand: bool
) -> str:
    """The model behind /invocations, if that can be told. `hosted` are those of /opt/ml/model."""
    named, variable = endpoint.default_model, "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"
    if endpoint.multi_model:
        return ""
    if named and hosted and named not in names:
        raise SetupError(f"{variable} is `{named}`; the models are {listing(hosted)}")
    if named or on_demand:
        return named
    if len(hosted) > 1:
        raise SetupError(f"there are {listing(hosted)}; set {variable} to the one that answers")
    return next(iter(hosted or names)) if len(hosted or names) == 1 else ""


def _loads_by_name(settings: Settings) -> bool:
    return settings.model_control_mode == "explicit" or settings.on_demand


def _first_models(settings: Settings, names: Collection[str], hosted: list[str]) -> list[str]:
    """Those that load at start."""
    if not _loads_by_name(settings):
        if not names:
            log.warning("There are no models to serve")
        return list(names)
    if unknown := sorted(set(settings.load_model) - {"*", *names}):
        raise SetupError(f"--load-model names {listing(unknown)}, which no repository holds")
    if "*" in settings.load_model:
        return list(names)
    return list(dict.fromkeys([*hosted, *settings.load_model]))


def load_options(settings: Settings, endpoint: Endpoint, alone: bool) -> LoadOptions:
    return LoadOptions(
        instances=settings.instances,
        threads=settings.threads,
        max_batch_size=settings.max_batch_size,
        device=settings.device,
        auto_complete=not settings.disable_auto_complete_config,
        config_name=settings.model_config_name,
        backend_config=triton_settings.backend_config(settings.backend_config),
        archive_limit=archives.ArchiveLimit(
            settings.max_archive_size, settings.max_archive_entries
        ),
        many_models=settings.on_demand or endpoint.multi_model,
        reload=settings.reload,
        auto_truncate=settings.auto_truncate,
        install_requirements=settings.install_requirements,
        skops_trusted_types=settings.skops_trust,
        stateless=settings.stateless,
        default_model=endpoint.default_model,
        script=sagemaker_env.script(alone, settings.trust_remote_code),
        archive_requirements=sagemaker_env.switch("TS_INSTALL_PY_DEP_PER_MODEL"),
    )


def _replay(settings: Settings) -> bool | None:
    if settings.replay and settings.no_replay:
        raise SetupError("--replay and --no-replay contradict each other; pass one")
    if settings.no_replay:
        return False
    return settings.replay or sagemaker_env.switch("MODELPORT_REPLAY") or None


def _shared(settings: Settings) -> EngineContext:
    seconds = settings.execution_timeout
    limits = ModelLimits(
        queue=QueueLimits(settings.max_queue_size, settings.max_queue_bytes),
        load_timeout=settings.load_timeout,
        load_threads=settings.model_load_thread_count,
        finalize_timeout=max(settings.exit_timeout_secs, _FINALIZE_AT_LEAST),
        replay=_replay(settings),
        execution=None if seconds is None else TimeLimit(seconds),
        request_timeout=settings.request_timeout or 0,
        tensor_elements=settings.max_tensor_elements,
        worker_memory=settings.max_worker_memory,
        worker_failures=settings.max_worker_failures,
    )
    cache_size = triton_settings.cache_size(settings.cache_config)
    try:
        tracer = Tracer(*triton_settings.trace_config(settings.trace_config))
    except ServingError as error:
        raise SetupError(f"--trace-config: {error}") from None
    spans = open_spans(triton_settings.trace_export(settings.trace_config), "modelport")
    observer = RequestLog(spans, settings.log_requests)
    return EngineContext(
        limits, ResponseCache(cache_size) if cache_size else None, tracer, observer
    )
