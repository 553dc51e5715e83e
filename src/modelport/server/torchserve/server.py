"""A server that stands in for TorchServe: its parts, its start and its end."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from modelport.core.errors import SetupError
from modelport.core.handler_setup import HandlerRules
from modelport.engine.workers import prestart
from modelport.server.model_server import ModelServer
from modelport.server.settings import NetworkSettings, Settings
from modelport.server.torchserve.ports import KServePorts, TorchServePorts
from modelport.system.tasks import BackgroundTasks, in_thread
from modelport.telemetry.logs import LogSettings
from modelport.torchserve import snapshot_files
from modelport.torchserve.config import TorchServeConfig
from modelport.torchserve.management.service import ManagementService
from modelport.torchserve.metrics import metrics_config
from modelport.torchserve.metrics.collector import TorchServeMetrics
from modelport.torchserve.metrics.metric_log import MetricLog
from modelport.torchserve.metrics.metrics_config import MetricsConfig
from modelport.torchserve.properties import Property
from modelport.torchserve.registry import TorchServeRegistry
from modelport.torchserve.snapshots import SnapshotStore
from modelport.torchserve.workflows import Workflows

_PRESTART_TIMEOUT = 1.0  # seconds; by then each of the initial models has asked for a fork server


class TorchServeServer:
    """The server behind `modelport torchserve`. Raises SetupError if the config is wrong."""

    def __init__(
        self,
        config: TorchServeConfig,
        values: Mapping[str, Property] | None,
        logs: LogSettings,
        settings: Settings,
        network: NetworkSettings,
        kserve: KServePorts | None = None,
    ) -> None:
        """`values` are the properties that go into snapshots; None turns snapshots off."""
        for key in ("model_store", "workflow_store"):
            if (folder := getattr(config, key)) and not Path(folder).is_dir():
                raise SetupError(f"the {key.replace('_', ' ')} {folder} is not a folder")
        declared = MetricsConfig()
        if config.metrics_config:
            declared = metrics_config.read(Path(config.metrics_config))
        self._config = config
        no_replay = settings.no_replay or (config.no_replay and not settings.replay)
        settings = replace(settings, model_control_mode="explicit", no_replay=no_replay)
        self._server = ModelServer([], settings, logs)
        self._registry = registry = TorchServeRegistry(
            self._server.engine, config, _rules(config, declared)
        )
        self._snapshots = SnapshotStore(registry, values)
        self._workflows = Workflows(registry)
        self._log = None
        if config.metrics_mode == "log":
            self._log = MetricLog(snapshot_files.log_folder("METRICS_LOCATION"))
        self._metrics = TorchServeMetrics(
            registry, self._server.samples, declared, self._log.add if self._log else None
        )
        management = ManagementService(registry, self._snapshots, self._workflows)
        self._ports = TorchServePorts(self._server, management, self._metrics, network, kserve)
        self._tasks = BackgroundTasks()
        self._started = False

    async def start(self) -> str:
        """Open the ports, and return the banner. As in TorchServe, workers may still load."""
        self._ports.bind()
        await self._server.load()
        await self._snapshots.restore()
        await self._ports.open()
        await self._snapshots.save("startup")
        self._started = True
        asyncio.get_running_loop().call_later(_PRESTART_TIMEOUT, prestart.discard_unused)
        if not self._config.disable_system_metrics:
            self._tasks.start(self._metrics.watch_host(self._config.metric_time_interval))
        if self._log is not None:
            self._tasks.start(self._keep_logging(self._log))
        return self._ports.banner()

    async def drain(self) -> bool:
        return await self._server.drain()

    async def stop(self) -> None:
        await self._server.stop()
        await self._tasks.cancel()
        if self._started:
            await self._snapshots.save("shutdown")
        if self._log is not None:
            self._metrics.collect()
            self._log.write(self._log.take())
        self._ports.close()
        self._workflows.close()
        self._registry.close()

    async def _keep_logging(self, log: MetricLog) -> None:
        while True:
            await asyncio.sleep(1)
            self._metrics.collect()
            if entries := log.take():
                await in_thread(log.write, entries)


def _rules(config: TorchServeConfig, declared: MetricsConfig) -> HandlerRules:
    return HandlerRules(
        envelope=config.service_envelope,
        decode=config.decode_input_request,
        limit_image_pixels=config.limit_max_image_pixels,
        max_response_size=config.max_response_size,
        hidden_variables=config.blacklist_env_vars,
        sequence_id=config.ts_header_key_sequence_id,
        sequence_start=config.ts_header_key_sequence_start,
        sequence_end=config.ts_header_key_sequence_end,
        metrics=declared.handlers,
    )
