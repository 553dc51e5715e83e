"""The paths of the v2 protocol over HTTP."""

from collections.abc import Callable, Coroutine
from typing import Any

from modelport.engine.engine import Engine
from modelport.protocols.v2.generate import Generate
from modelport.protocols.v2.infer import Infer
from modelport.protocols.v2.metadata import Metadata
from modelport.transport.exchange import Exchange
from modelport.transport.routes import Handler, Routes

ModelHandler = Callable[[Exchange, str, int | None], None]


def add_routes(routes: Routes, engine: Engine, is_ready: Callable[[], bool], max_body: int) -> None:
    metadata, generate = Metadata(engine, is_ready), Generate(engine, max_body)
    routes.add("GET", "/v2", metadata.server)
    routes.add("GET", "/v2/health/live", metadata.live)
    routes.add("GET", "/v2/health/ready", metadata.ready)
    routes.add("GET", "/v2/models/stats", metadata.all_statistics)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.add("GET", f"{model}/ready", metadata.model_ready)
        for method, action, handler in (
            ("GET", "", metadata.model),
            ("GET", "/config", metadata.config),
            ("GET", "/stats", metadata.statistics),
            ("POST", "/infer", Infer(engine, max_body).handle),
            ("POST", "/generate", generate.once),
            ("POST", "/generate_stream", generate.stream),
        ):
            routes.add(method, model + action, _once_loaded(engine, handler))


def _once_loaded(engine: Engine, handler: ModelHandler) -> Handler:
    """Triton opens its port only after loading, and scripts rely on that. We hold the request."""

    async def later(exchange: Exchange, name: str, version: int | None) -> None:
        left: list[bool] = []
        exchange.on_leave = lambda: left.append(True)
        await engine.settled(name)
        if not left:
            handler(exchange, name, version)

    def handle(
        exchange: Exchange, name: str, version: int | None = None
    ) -> Coroutine[Any, Any, None] | None:
        if engine.loading:
            return later(exchange, name, version)
        handler(exchange, name, version)
        return None

    return handle
