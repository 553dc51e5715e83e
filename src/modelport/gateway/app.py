"""The part of a gateway that serves requests: in its one process, or in each front-end process."""

import asyncio
import os
from functools import partial
from pathlib import Path

from modelport.codecs import openai
from modelport.gateway.access_log import AccessLog
from modelport.gateway.config.routes_file import RoutesFile
from modelport.gateway.gateway import Coordinator, Gateway
from modelport.gateway.settings import GatewayConfig
from modelport.gateway.table import RoutingTable
from modelport.transport.client.pool import ConnectionPools
from modelport.transport.http1.connection import Http1Connection
from modelport.transport.http1.parser import BodyLimit


class GatewayApp:
    """A gateway with its connection pools and tasks. Raises SetupError for a wrong routes file."""

    def __init__(
        self,
        config: GatewayConfig,
        access_log: AccessLog,
        max_requests: int,
        max_body: int,
        coordinator: Coordinator | None = None,
    ) -> None:
        routes_path = os.environ.get("ENV_AWS_ENDPOINTS_FILE")
        self._file = RoutesFile(Path(routes_path)) if routes_path else None
        self._pools = ConnectionPools()
        self.table = RoutingTable(config, self._pools)
        self.table.update(self._file.routes if self._file else ())
        limit = BodyLimit(max_body, "--max-body-size")
        self.gateway = Gateway(config, self.table, access_log, max_requests, limit, coordinator)
        self.connect = partial(Http1Connection, self.gateway, limit, explain=openai.error_body)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        identities = self.table.identities.values()
        await asyncio.gather(*(identity.refresh() for identity in identities))
        work = [identity.keep_fresh() for identity in identities]
        work += [self._file.follow(self.table.update)] if self._file else []
        self._tasks = list(map(asyncio.create_task, work))
        self._pools.start()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.gateway.close()
        self._pools.close()
