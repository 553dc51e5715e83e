"""The paths of TorchServe's inference API that only `modelport torchserve` has."""

import json
from functools import partial
from time import monotonic_ns
from typing import Any

from modelport.content import body_limits, multipart
from modelport.core import payload
from modelport.core.messages import Response
from modelport.formats.torchserve.errors import NamedError
from modelport.protocols.common.bodies import send
from modelport.protocols.common.payloads import Pairs
from modelport.protocols.common.predict import EXPLAIN, PREDICT, STREAM, Predictor
from modelport.protocols.torchserve import middleware
from modelport.protocols.torchserve.inference import add_path, add_predictions, health
from modelport.protocols.torchserve.middleware import TorchServeExchange
from modelport.torchserve.management.service import ManagementService
from modelport.transport.auth.policy import Area
from modelport.transport.exchange import JSON, Exchange
from modelport.transport.http.router import Handler, Router


def add_routes(routes: Router, service: ManagementService, predictor: Predictor) -> None:
    lookup = service.registry

    def ping(exchange: Exchange) -> None:
        is_healthy = service.healthy()
        middleware.respond(exchange, health(is_healthy), 200 if is_healthy else 500)

    def kserve(added: Pairs, exchange: TorchServeExchange, name: str) -> None:
        predictor.run(exchange, lookup.model(name), added)

    def invoke(exchange: TorchServeExchange, name: str = "", version: str | None = None) -> None:
        """Predict, with the query's fields as further parts of the row."""
        name = name or _invoked(exchange, service.snapshots.first, predictor)
        fields = multipart.fields(exchange.head.target.partition(b"?")[2])
        predictor.run(exchange, lookup.model(name, version), STREAM, fields)

    def run_workflow(exchange: TorchServeExchange, name: str) -> None:
        model = service.workflows.model(name)
        request = predictor.request(exchange, model.spec.name, (), payload.RAW)
        send(exchange, model, request, partial(_respond_for_workflow, exchange))

    routes.add("*", "/ping/?", ping, Area.HEALTH)
    add_predictions(routes, lookup, predictor)
    handlers: dict[str, Handler] = {
        "/invocations/?": invoke,
        "/models/{name}/invoke/?": invoke,
        "/wfpredict/{name}/?": run_workflow,
        "/v1/models/{name}:predict": partial(kserve, PREDICT),
        "/v1/models/{name}:explain": partial(kserve, EXPLAIN),
        "/v2/models/{name}/infer": partial(kserve, PREDICT),
        "/v2/models/{name}/explain": partial(kserve, EXPLAIN),
        "/{name}/predict": invoke,  # these two are from the Multi Model Server
        "/{name}/{label}/predict": invoke,
    }
    for path, handler in handlers.items():
        add_path(routes, path, handler)


def _invoked(exchange: Exchange, first: list[str], predictor: Predictor) -> str:
    if name := middleware.query(exchange).get("model_name"):
        return name
    if len(first) == 1:
        return first[0]
    content_type = exchange.head.headers.get(b"content-type", b"").decode("latin-1")
    body_limits.check_parts(exchange.body, content_type, predictor.body_reader.limits.form_parts)
    for part in multipart.read(exchange.body, content_type):
        if part.name == "model_name":
            return part.data.decode(errors="replace")
    raise NamedError("BadRequest", "Parameter model_name is required.")


def _respond_for_workflow(exchange: Exchange, response: Response) -> None:
    """Respond with the one last node's body as it is, or those of several by their names."""
    if (error := response.error) is not None:
        late = 0 < exchange.deadline <= monotonic_ns()
        keeps_status = error.retry_after or late
        exchange.send_error(error if keeps_status else NamedError("InternalServer", error.message))
        return
    bodies = {t.name: bytes(payload.unwrap([t])) for t in response.outputs or ()}
    if len(bodies) == 1:
        exchange.respond(200, bodies.popitem()[1], JSON)
    else:
        middleware.respond(exchange, {name: _value(body) for name, body in bodies.items()})


def _value(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")
