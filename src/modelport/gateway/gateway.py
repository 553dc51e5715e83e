"""The gateway's routes, and what a request passes on its way in: key, model, room and limits."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from modelport.codecs import compression, openai, prometheus
from modelport.codecs.openai import Api, OpenAIError
from modelport.gateway.access_log import AccessLog
from modelport.gateway.exchange import GatewayExchange
from modelport.gateway.failover import BYTES_PER_TOKEN, Failover, FailoverPolicy
from modelport.gateway.keys import Keys
from modelport.gateway.limits import Buckets
from modelport.gateway.settings import GatewayConfig, GatewayKey
from modelport.gateway.table import RoutedModel, RoutingTable
from modelport.gateway.upstreams.balancing import Balancer
from modelport.telemetry.export import open_spans
from modelport.transport.auth.policy import AccessPolicy, Area
from modelport.transport.exchange import JSON, BodyUse, Exchange, respond_json
from modelport.transport.http import openapi
from modelport.transport.http.router import Router
from modelport.transport.http1.parser import BodyLimit


class SharedLimits(Protocol):
    """Limits that are counted outside this process."""

    async def take(self, key: GatewayKey, tokens: int) -> None: ...

    def charge(self, key: GatewayKey, tokens: int) -> None: ...

    async def close(self) -> None: ...


def in_redis(config: GatewayConfig, own: Buckets) -> SharedLimits | None:
    """Raises SetupError."""
    if not (config.redis_url and any(key.is_limited for key in config.keys)):
        return None
    from modelport.gateway.redis_limits import RedisBuckets

    return RedisBuckets(config.redis_url, own)


class Coordinator(SharedLimits, Protocol):
    """The processes that are one gateway."""

    async def metrics(self) -> str: ...


class Gateway:
    """An Application. Making one may raise SetupError."""

    def __init__(
        self,
        config: GatewayConfig,
        table: RoutingTable,
        access_log: AccessLog,
        most_open: int,
        limit: BodyLimit,
        coordinator: Coordinator | None = None,
    ) -> None:
        self._table = table
        self._access_log = access_log
        self._most_open = most_open
        self._limit = limit
        self._keys = Keys(config.keys)
        self._rules = FailoverPolicy(
            Balancer(config.least_busy, config.cooldown), config.timeout, access_log.failed
        )
        self._buckets = Buckets()
        self._coordinator = coordinator
        self._shared = coordinator or in_redis(config, self._buckets)
        self._spans = open_spans(None, "modelport-gateway")
        self._open: set[GatewayExchange] = set()
        self._created = int(time.time())
        self._routes = Router(AccessPolicy())
        for start in ("/v1", ""):  # LiteLLM answers without it too
            for api in openai.APIS:
                self._add("POST", start + api.path, partial(self._ask, api), Area.INFERENCE)
            self._add("GET", f"{start}/models", self._list, Area.METADATA)
            self._add("GET", f"{start}/models/{{rest}}", self._describe, Area.METADATA)
        self._add("GET", "/metrics", self._metrics, Area.STATISTICS)
        self._add("GET", "/check_health", lambda to: to.respond(200, b'"OK"', JSON), Area.HEALTH)
        describe = openapi.handler(self._routes, keyed=bool(config.keys))
        self._add("GET", "/openapi.json", describe, Area.METADATA)

    def __call__(self, exchange: Exchange) -> None:
        self._routes(GatewayExchange(exchange, self._closed))

    def own_metrics(self) -> str:
        return self._access_log.metrics.text(self._table, len(self._open))

    async def close(self) -> None:
        for exchange in list(self._open):
            exchange.break_off(OpenAIError(503, "The gateway is stopping"))
        if self._shared is not None:
            await self._shared.close()
        if self._spans is not None:
            await asyncio.to_thread(self._spans.close)

    def _add(self, method: str, path: str, handler: Callable[..., Any], area: Area) -> None:
        shown = path.replace("{rest}", "NAME")

        def guarded(exchange: GatewayExchange, *variables: str) -> Any:
            exchange.path = shown
            if area is not Area.HEALTH:
                exchange.key = self._keys.check(exchange.head.headers)
            return handler(exchange, *variables)

        def before_body(exchange: GatewayExchange, *_: str) -> None:
            exchange.path = shown
            if area is not Area.HEALTH:
                self._keys.check(exchange.head.headers)
                exchange.head.body_use = BodyUse.KEEP

        self._routes.add(method, f"{path}/?", guarded, area, before_body=before_body)

    def _ask(self, api: Api, exchange: GatewayExchange) -> Coroutine[Any, Any, None] | None:
        body, exchange.body, key = exchange.body, b"", exchange.key
        assert key
        if encoding := exchange.head.headers.get(b"content-encoding"):
            body = compression.decompress(body, encoding, *self._limit)
        body, envelope = openai.read(body, api)
        model = self._model(exchange, envelope.model)
        if self._spans is not None:
            about = {
                "gen_ai.request.model": model.name,
                "modelport.request_id": exchange.id.decode(),
            }
            name, origin = f"gateway {model.name}", exchange.head.trace_context
            exchange.span = self._spans.begin(name, origin, time.monotonic_ns(), about)
        if len(self._open) >= self._most_open:
            message = f"The gateway holds {self._most_open} requests; see --max-requests"
            raise OpenAIError(503, message, b"Retry-After: 1\r\n", code="overloaded")
        if exchange.deadline:
            exchange.keep_deadline()
        self._open.add(exchange)
        groups = model.groups
        if key.models is not None:
            groups = [each.upstreams for each in model.chain if key.allows(each.name)]
        call = Failover(exchange, api, body, envelope, groups, self._rules)
        if key.is_limited:  # a guess is paid now, so that a burst cannot all get in for free
            tokens = min(len(body) // BYTES_PER_TOKEN, key.tokens_per_minute)
            if self._shared is not None:
                return self._start_shared(self._shared, call, key, tokens)
            self._buckets.take(key, tokens, time.monotonic())
            exchange.charged = tokens
        call.start()
        return None

    async def _start_shared(
        self, shared: SharedLimits, call: Failover, key: GatewayKey, tokens: int
    ) -> None:
        await shared.take(key, tokens)
        call.exchange.charged = tokens
        if call.exchange.status:  # it has ended meanwhile
            self._settle(call.exchange)
        else:
            call.start()

    def _model(self, exchange: GatewayExchange, name: str) -> RoutedModel:
        model = self._table.models.get(name.casefold())
        if model is None:
            raise openai.unknown_model(name)
        exchange.model = model.name
        if exchange.key and not exchange.key.allows(name):
            message = f"The key `{exchange.key.name}` may not use the model `{model.name}`"
            raise OpenAIError(403, message, param="model", code="model_not_allowed")
        return model

    def _list(self, exchange: GatewayExchange) -> None:
        assert exchange.key
        names = filter(exchange.key.allows, (model.name for model in self._table.models.values()))
        data = [openai.model_entry(name, self._created) for name in names]
        respond_json(exchange, {"object": "list", "data": data})

    def _describe(self, exchange: GatewayExchange, name: str) -> None:
        respond_json(exchange, openai.model_entry(self._model(exchange, name).name, self._created))

    async def _metrics(self, exchange: GatewayExchange) -> None:
        page = await self._coordinator.metrics() if self._coordinator else self.own_metrics()
        exchange.respond(200, page.encode(), prometheus.CONTENT_TYPE)

    def _closed(self, exchange: GatewayExchange) -> None:
        self._open.discard(exchange)
        if exchange.charged is not None:
            self._settle(exchange)
        if exchange.status != 200 or exchange.path not in ("/check_health", "/metrics"):
            self._access_log.record(exchange)

    def _settle(self, exchange: GatewayExchange) -> None:
        owed = exchange.prompt_tokens + exchange.completion_tokens - (exchange.charged or 0)
        if owed and exchange.key and exchange.key.tokens_per_minute:
            self._buckets.charge(exchange.key, 0, owed, time.monotonic())
            if self._shared is not None:
                self._shared.charge(exchange.key, owed)
