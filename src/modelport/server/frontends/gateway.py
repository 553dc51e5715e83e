"""The front-end processes of `modelport gateway`.

Each is a complete gateway. The main process counts the keys' limits, sums the metrics and writes
the log.
"""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

from modelport.codecs.openai import OpenAIError
from modelport.gateway import metrics
from modelport.gateway.access_log import AccessLog
from modelport.gateway.app import GatewayApp
from modelport.gateway.gateway import in_redis
from modelport.gateway.limits import Buckets
from modelport.gateway.settings import GatewayConfig, GatewayKey
from modelport.server import certificates
from modelport.server.frontends.pool import FrontendPool
from modelport.server.frontends.process import Frontend
from modelport.server.settings import NetworkSettings
from modelport.system.children import Channel


class GatewayCoordinator:
    """The main process's side of a gateway that has front-end processes."""

    def __init__(
        self,
        config: GatewayConfig,
        network: NetworkSettings,
        access_log: AccessLog,
        max_open: int,
        max_body: int,
    ) -> None:
        self._access_log = access_log
        self._keys = {key.name: key for key in config.keys}
        self._buckets = Buckets()
        self._redis = in_redis(config, self._buckets)
        self._pages: dict[Channel, str] = {}
        self._retired = ""  # the metrics of processes that died, so that no counter decreases
        share = -(-max_open // network.http_workers)
        setup = _Setup(config, network, share, max_body, access_log.as_json)
        self.frontends = FrontendPool(network.http_workers, network.limits(), setup, self._attach)

    async def close(self) -> None:
        if self._redis is not None:
            await self._redis.close()

    def _attach(self, channel: Channel) -> None:
        channel.on("lines", self._access_log.write)
        channel.on("take", self._take)
        channel.on("charge", self._charge)
        channel.on("metrics", self._metrics)
        channel.on_close(partial(self._retire, channel))

    async def _take(self, name: str, tokens: int) -> tuple[object, ...] | None:
        try:
            if self._redis is not None:
                await self._redis.take(self._keys[name], tokens)
            else:
                self._buckets.take(self._keys[name], tokens, time.monotonic())
        except OpenAIError as error:
            return error.status, error.message, error.headers, error.fields
        return None

    def _charge(self, name: str, tokens: int) -> None:
        self._buckets.charge(self._keys[name], 0, tokens, time.monotonic())
        if self._redis is not None:
            self._redis.charge(self._keys[name], tokens)

    async def _metrics(self) -> str:
        async def fetch(channel: Channel) -> None:
            if (page := await channel.call("page")) and not channel.closed.done():
                self._pages[channel] = page

        await asyncio.gather(*map(fetch, self.frontends.channels))
        return metrics.merge([*self._pages.values(), self._retired])

    def _retire(self, channel: Channel) -> None:
        self._retired = metrics.merge([self._retired, self._pages.pop(channel, "")], gauges=False)


@dataclass(frozen=True)
class _Setup:
    """The settings from which a front-end process builds its gateway."""

    config: GatewayConfig
    network: NetworkSettings
    max_open: int
    max_body: int
    json_log: bool

    def __call__(self, channel: Channel) -> Frontend:
        access_log = AccessLog([partial(channel.send, "lines")], self.json_log)
        app = GatewayApp(
            self.config, access_log, self.max_open, self.max_body, _RemoteCoordinator(channel)
        )

        async def page() -> str:
            return app.gateway.local_metrics()

        async def close() -> None:
            await app.close()
            access_log.flush()

        channel.on("page", page)
        tls = certificates.context(self.network, certificates.HTTP)
        return Frontend({"http": (app.connect, tls)}, app.start, close)


class _RemoteCoordinator:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def take(self, key: GatewayKey, tokens: int) -> None:
        if error := await self._channel.call("take", key.name, tokens):
            raise OpenAIError(*error[:3], **error[3])

    def charge(self, key: GatewayKey, tokens: int) -> None:
        self._channel.send("charge", key.name, tokens)

    async def metrics(self) -> str:
        return await self._channel.call("metrics") or ""

    async def close(self) -> None:
        """Do nothing, since the process closes the channel."""
