"""The fronts of `modelport gateway`.

Each is a whole gateway. The main process counts the keys' limits, sums the metrics and writes
the log.
"""

import asyncio
import socket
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
from modelport.server.frontends.channel import Channel
from modelport.server.frontends.pool import FrontendPool
from modelport.server.frontends.process import Opened
from modelport.server.settings import NetworkSettings


class GatewayCoordinator:
    """In the main process."""

    def __init__(
        self,
        config: GatewayConfig,
        network: NetworkSettings,
        access_log: AccessLog,
        most_open: int,
        max_body: int,
    ) -> None:
        self._access_log = access_log
        self._keys = {key.name: key for key in config.keys}
        self._buckets = Buckets()
        self._redis = in_redis(config, self._buckets)
        self._pages: dict[Channel, str] = {}
        self._former = ""  # what fronts that died had counted, so that no counter falls
        share = -(-most_open // network.http_workers)
        setup = _Setup(config, network, share, max_body, access_log.as_json)
        self.frontends = FrontendPool(network.http_workers, network.limits(), setup, self._attend)

    def take(self, connection: socket.socket) -> bool:
        return self.frontends.take("http", connection)

    async def stop(self) -> None:
        await self.frontends.stop()
        if self._redis is not None:
            await self._redis.close()

    def _attend(self, channel: Channel) -> None:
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
            return error.status, error.message, error.lines, error.fields
        return None

    def _charge(self, name: str, tokens: int) -> None:
        self._buckets.charge(self._keys[name], 0, tokens, time.monotonic())
        if self._redis is not None:
            self._redis.charge(self._keys[name], tokens)

    async def _metrics(self) -> str:
        async def fetch(channel: Channel) -> None:
            if (page := await channel.ask("page")) and not channel.closed.done():
                self._pages[channel] = page

        await asyncio.gather(*map(fetch, self.frontends.channels))
        return metrics.merge([*self._pages.values(), self._former])

    def _retire(self, channel: Channel) -> None:
        self._former = metrics.merge([self._former, self._pages.pop(channel, "")], gauges=False)


@dataclass(frozen=True)
class _Setup:
    """It is called in the front."""

    config: GatewayConfig
    network: NetworkSettings
    most_open: int
    max_body: int
    json_log: bool

    def __call__(self, channel: Channel) -> Opened:
        access_log = AccessLog([partial(channel.send, "lines")], self.json_log)
        app = GatewayApp(self.config, access_log, self.most_open, self.max_body, _Siblings(channel))

        async def page() -> str:
            return app.gateway.own_metrics()

        async def close() -> None:
            await app.close()
            access_log.flush()

        channel.on("page", page)
        tls = certificates.context(self.network, certificates.HTTP)
        return Opened({"http": (app.connect, tls)}, app.start, close)


class _Siblings:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def take(self, key: GatewayKey, tokens: int) -> None:
        if refusal := await self._channel.ask("take", key.name, tokens):
            raise OpenAIError(*refusal[:3], **refusal[3])

    def charge(self, key: GatewayKey, tokens: int) -> None:
        self._channel.send("charge", key.name, tokens)

    async def metrics(self) -> str:
        return await self._channel.ask("metrics") or ""

    async def close(self) -> None:
        """The channel is the front's."""
