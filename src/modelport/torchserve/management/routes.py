"""The paths of the management API."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from modelport.content import media_types
from modelport.formats.torchserve.errors import NamedError
from modelport.protocols.common import payloads
from modelport.protocols.torchserve import middleware
from modelport.torchserve.management.service import ManagementService, Status
from modelport.transport.auth.policy import Area, Effect
from modelport.transport.exchange import Exchange
from modelport.transport.http.router import Router

_AREA = Area.MODEL_REPOSITORY


def add_routes(routes: Router, service: ManagementService) -> None:
    async def describe(exchange: Exchange, name: str, version: str | None = None) -> None:
        headers = None
        if middleware.query(exchange).get("customized", "").lower() == "true":
            headers = payloads.parameters(exchange.head, (b"authorization",), ())
        middleware.respond(exchange, await service.describe(name, version, headers))

    def scale(exchange: Exchange, name: str, version: str | None = None) -> Awaitable[Status]:
        fields = middleware.query(exchange)
        return service.scale(name, version or fields.get("model_version") or None, fields)

    def unregister(_: Exchange, name: str, version: str | None = None) -> Awaitable[Status]:
        return service.unregister(name, version)

    is_ready = service.registry.is_ready
    views: dict[str, Callable[..., object]] = {
        "/models": lambda exchange: service.list_models(middleware.query(exchange)),
        "/workflows": lambda exchange: service.list_workflows(middleware.query(exchange)),
        "/workflows/{name}": lambda _, name: service.describe_workflow(name),
        "/v1/models/{name}": lambda _, name: {"name": name, "ready": is_ready(name)},
    }
    changes: dict[tuple[str, str], Callable[..., Awaitable[Status]]] = {
        ("POST", "/models"): lambda exchange: service.register(_parameters(exchange)),
        ("PUT", "/models/{name}/{label}/set-default"): lambda _, *of: service.set_default(*of),
        ("POST", "/workflows"): lambda exchange: service.register_workflow(_parameters(exchange)),
        ("DELETE", "/workflows/{name}"): lambda _, name: service.unregister_workflow(name),
    }
    for path in ("/models/{name}", "/models/{name}/{label}"):
        routes.add("GET", f"{path}/?", describe, _AREA)
        changes |= {("PUT", path): scale, ("DELETE", path): unregister}
    for path, view in views.items():
        routes.add("GET", f"{path}/?", partial(_show, view), _AREA)
    for (method, path), change in changes.items():
        effect = Effect.RUNS_CODE if method == "POST" else Effect.CHANGES_STATE
        routes.add(method, f"{path}/?", partial(_change, change), _AREA, effect)
    for path in {path for _, path in changes}:
        routes.add("OPTIONS", f"{path}/?", middleware.describe_api(routes), Area.HEALTH)


def _show(view: Callable[..., object], exchange: Exchange, *variables: str) -> None:
    middleware.respond(exchange, view(exchange, *variables))


async def _change(
    change: Callable[..., Awaitable[Status]], exchange: Exchange, *variables: str
) -> None:
    status = await change(exchange, *variables)
    middleware.respond(exchange, {"status": status.text}, status.code)


def _parameters(exchange: Exchange) -> Mapping[str, object]:
    """Return the parameters in the query, and in the body if that is JSON."""
    header = exchange.head.headers.get(b"content-type", b"").decode("latin-1")
    is_json = header and media_types.parse(header).name == media_types.JSON
    if not (is_json and exchange.body.strip()):
        return middleware.query(exchange)
    fields = media_types.read_json(exchange.body)
    if not isinstance(fields, dict):
        raise NamedError("BadRequest", "the body is not a JSON object")
    return middleware.query(exchange) | fields
