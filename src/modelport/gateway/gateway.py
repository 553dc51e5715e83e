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


def in_redis(plan: GatewayConfig, own: Buckets) -> SharedLimits | None:
    """Raises SetupError."""
    if not (plan.redis_url and any(key.is_limited for key in plan.keys)):
        return None
    from modelport.gateway.redis_limits import RedisBuckets

    return RedisBuckets(plan.redis_url, own)


class Coordinator(SharedLimits, Protocol):
    """The processes that are one gateway."""

    async def metrics(self) -> str: ...


class Gateway:
    """An Application. Making one may raise SetupError."""

    def __init__(
        self,
        plan: GatewayConfig,
        table: RoutingTable,
        journal: AccessLog,
        most_open: int,
        limit: BodyLimit,
        siblings: Coordinator | None = None,
    ) -> None:
        self._table = table
        self._journal = journal
        self._most_open = most_open
        self._limit = limit
        self._keys = Keys(plan.keys)
        self._rules = FailoverPolicy(
            Balancer(plan.least_busy, plan.cooldown), plan.timeout, journal.failed
        )
        self._buckets = Buckets()
        self._siblings = siblings
        self._shared = siblings or in_redis(plan, self._buckets)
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
        describe = openapi.handler(self._routes, keyed=bool(plan.keys))
        self._add("GET", "/openapi.json", describe, Area.METADATA)

    def __call__(self, exchange: Exchange) -> None:
        self._routes(GatewayExchange(exchange, self._closed))

    def own_metrics(self) -> str:
        return self._journal.metrics.text(self._table, len(self._open))

    async def close(self) -> None:
        for visit in list(self._open):
            visit.break_off(OpenAIError(503, "The gateway is stopping"))
        if self._shared is not None:
            await self._shared.close()
        if self._spans is not None:
            await asyncio.to_thread(self._spans.close)

    def _add(self, method: str, path: str, handler: Callable[..., Any], area: Area) -> None:
        shown = path.replace("{rest}", "NAME")

        def guarded(visit: GatewayExchange, *variables: str) -> Any:
            visit.path = shown
            if area is not Area.HEALTH:
                visit.key = self._keys.check(visit.head.headers)
            return handler(visit, *variables)

        def before_body(visit: GatewayExchange, *_: str) -> None:
            visit.path = shown
            if area is not Area.HEALTH:
                self._keys.check(visit.head.headers)
                visit.head.body_use = BodyUse.KEEP

        self._routes.add(method, f"{path}/?", guarded, area, before_body=before_body)

    def _ask(self, api: Api, visit: GatewayExchange) -> Coroutine[Any, Any, None] | None:
        body, visit.body, key = visit.body, b"", visit.key
        assert key
        if encoding := visit.head.headers.get(b"content-encoding"):
            body = compression.decompress(body, encoding, *self._limit)
        body, envelope = openai.read(body, api)
        model = self._model(visit, envelope.model)
        if self._spans is not None:
            about = {"gen_ai.request.model": model.name, "modelport.request_id": visit.id.decode()}
            name, origin = f"gateway {model.name}", visit.head.origin
            visit.span = self._spans.begin(name, origin, time.monotonic_ns(), about)
        if len(self._open) >= self._most_open:
            message = f"The gateway holds {self._most_open} requests; see --max-requests"
            raise OpenAIError(503, message, b"Retry-After: 1\r\n", code="overloaded")
        if visit.deadline:
            visit.keep_deadline()
        self._open.add(visit)
        groups = model.groups
        if key.models is not None:
            groups = [each.upstreams for each in model.chain if key.allows(each.name)]
        call = Failover(visit, api, body, envelope, groups, self._rules)
        if key.is_limited:  # a guess is paid now, so that a burst cannot all get in for free
            tokens = min(len(body) // BYTES_PER_TOKEN, key.tokens_per_minute)
            if self._shared is not None:
                return self._start_shared(self._shared, call, key, tokens)
            self._buckets.take(key, tokens, time.monotonic())
            visit.charged = tokens
        call.start()
        return None

    async def _start_shared(
        self, shared: SharedLimits, call: Failover, key: GatewayKey, tokens: int
    ) -> None:
        await shared.take(key, tokens)
        call.visit.charged = tokens
        if call.visit.status:  # it has ended meanwhile
            self._settle(call.visit)
        else:
            call.start()

    def _model(self, visit: GatewayExchange, name: str) -> RoutedModel:
        model = self._table.models.get(name.casefold())
        if model is None:
            raise openai.unknown_model(name)
        visit.model = model.name
        if visit.key and not visit.key.allows(name):
            message = f"The key `{visit.key.name}` may not use the model `{model.name}`"
            raise OpenAIError(403, message, param="model", code="model_not_allowed")
        return model

    def _list(self, visit: GatewayExchange) -> None:
        assert visit.key
        names = filter(visit.key.allows, (model.name for model in self._table.models.values()))
        data = [openai.model_entry(name, self._created) for name in names]
        respond_json(visit, {"object": "list", "data": data})

    def _describe(self, visit: GatewayExchange, name: str) -> None:
        respond_json(visit, openai.model_entry(self._model(visit, name).name, self._created))

    async def _metrics(self, visit: GatewayExchange) -> None:
        page = await self._siblings.metrics() if self._siblings else self.own_metrics()
        visit.respond(200, page.encode(), prometheus.CONTENT_TYPE)

    def _closed(self, visit: GatewayExchange) -> None:
        self._open.discard(visit)
        if visit.charged is not None:
            self._settle(visit)
        if visit.status != 200 or visit.path not in ("/check_health", "/metrics"):
            self._journal.record(visit)

    def _settle(self, visit: GatewayExchange) -> None:
        owed = visit.prompt_tokens + visit.completion_tokens - (visit.charged or 0)
        if owed and visit.key and visit.key.tokens_per_minute:
            self._buckets.charge(visit.key, 0, owed, time.monotonic())
            if self._shared is not None:
                self._shared.charge(visit.key, owed)
