"""The paths of the v2 protocol over HTTP."""

from collections.abc import Callable

from modelport.engine.engine import Engine
from modelport.protocols.v2.generate import Generate
from modelport.protocols.v2.infer import Infer
from modelport.protocols.v2.metadata import Metadata
from modelport.transport.routes import Routes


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
            routes.add(method, model + action, handler)
