"""Model control, settings and shared memory, over HTTP."""

import base64
from typing import Any

from modelport.codecs.v2.parameters import typed
from modelport.core.errors import ServingError, clip
from modelport.protocols.common.bodies import BodyReader
from modelport.protocols.v2.service import Json, V2Service
from modelport.transport.auth.policy import Area, Effect
from modelport.transport.exchange import Exchange, respond_json
from modelport.transport.http.router import Router


class ManagementRoutes:
    """The handlers of v2's repository, logging, trace and shared memory routes."""

    def __init__(self, service: V2Service, body_reader: BodyReader) -> None:
        self._service = service
        self._body_reader = body_reader

    def add_routes(self, routes: Router) -> None:
        control, models = Area.MODEL_REPOSITORY, "/v2/repository/models/{name}"
        routes.add("POST", "/v2/repository/index", self._index, control)
        routes.add("POST", f"{models}/load", self._load, control, Effect.RUNS_CODE)
        routes.add("POST", f"{models}/unload", self._unload, control, Effect.RUNS_CODE)
        for method, effect in (("GET", Effect.NONE), ("POST", Effect.RUNS_CODE)):
            routes.add(method, "/v2/logging", self._logging, Area.LOGGING, effect)
            for path in ("/v2/trace/setting", "/v2/models/{name}/trace/setting"):
                routes.add(method, path, self._trace, Area.TRACE, effect)
        for memory, status, register, unregister in (
            ("system", self._status, self._register, self._unregister),
            ("cuda", self._cuda_status, self._cuda_register, self._cuda_unregister),
        ):
            every, shared = f"/v2/{memory}sharedmemory", Area.SHARED_MEMORY
            one = every + "/region/{name}"
            routes.add("POST", f"{one}/register", register, shared, Effect.CHANGES_STATE)
            for path in (every, one):
                routes.add("GET", f"{path}/status", status, shared)
                routes.add("POST", f"{path}/unregister", unregister, shared, Effect.CHANGES_STATE)

    async def _index(self, exchange: Exchange) -> None:
        ready_only = typed(self._fields(exchange), "ready", bool, "the request")
        respond_json(exchange, await self._service.index(bool(ready_only)))

    async def _load(self, exchange: Exchange, name: str) -> None:
        parameters = {
            key: _file(key, value) if key.startswith("file:") else value
            for key, value in self._parameters(exchange).items()
        }
        await self._service.load(name, parameters)
        exchange.respond(200)

    def _unload(self, exchange: Exchange, name: str) -> None:
        self._service.unload(name, self._parameters(exchange))
        exchange.respond(200)

    def _logging(self, exchange: Exchange) -> None:
        respond_json(exchange, self._service.log_settings(self._fields(exchange)))

    def _trace(self, exchange: Exchange, name: str = "") -> None:
        respond_json(exchange, self._service.trace_settings(name, self._fields(exchange)))

    def _status(self, exchange: Exchange, name: str = "") -> None:
        respond_json(exchange, self._service.regions.status(name))

    def _register(self, exchange: Exchange, name: str) -> None:
        fields = self._fields(exchange)
        key, size = fields.get("key"), typed(fields, "byte_size", int, "the request")
        if not isinstance(key, str) or size is None:
            raise ServingError("a region needs a `key` and a `byte_size`")
        offset = typed(fields, "offset", int, "the request") or 0
        self._service.regions.register(name, key, offset, size)
        exchange.respond(200)

    def _unregister(self, exchange: Exchange, name: str = "") -> None:
        self._service.regions.unregister(name)
        exchange.respond(200)

    def _cuda_status(self, exchange: Exchange, name: str = "") -> None:
        respond_json(exchange, self._service.cuda_regions(name))

    def _cuda_register(self, exchange: Exchange, name: str) -> None:
        self._service.register_cuda_region()

    def _cuda_unregister(self, exchange: Exchange, name: str = "") -> None:
        exchange.respond(200)

    def _fields(self, exchange: Exchange) -> Json:
        """Return a POST's JSON object. A GET's body is ignored, since its guard is weaker."""
        fields = self._body_reader.json(exchange) if exchange.head.method == b"POST" else None
        return _object(fields, "the body")

    def _parameters(self, exchange: Exchange) -> Json:
        return _object(self._fields(exchange).get("parameters"), "`parameters`")


def _object(value: Any, what: str) -> Json:
    if value is not None and not isinstance(value, dict):
        raise ServingError(f"{what} is not a JSON object")
    return value or {}


def _file(key: str, value: Any) -> bytes:
    try:
        return base64.b64decode("".join(value.split()), validate=True)  # it may come in lines
    except (AttributeError, ValueError):
        raise ServingError(f"parameter `{clip(key)}` is not base64 text") from None
