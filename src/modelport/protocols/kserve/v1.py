"""The paths of KServe v1."""

import json
from functools import partial

from modelport.core import conversions, media, payload
from modelport.core.errors import Code, ServingError
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.protocols.lookup import Lookup
from modelport.protocols.payloads import Pairs
from modelport.protocols.torchserve.front import Stamped
from modelport.protocols.torchserve.predict import EXPLAIN, PREDICT, Predictor, cannot_explain
from modelport.transport.access import Area
from modelport.transport.exchange import JSON, Exchange, respond_json
from modelport.transport.routes import Routes, fail

_AS_JSON = {"Content-Type": media.JSON, "Accept": media.JSON}


def add_routes(routes: Routes, lookup: Lookup, predictor: Predictor, unwraps: bool) -> None:
    """If it `unwraps`, an archive with no envelope gets each instance as a row.

    Otherwise that gets the body as it is, as behind KServe's wrapper.
    """

    def predict(added: Pairs, exchange: Stamped, name: str) -> None:
        model = lookup.model(name)
        spec = model.spec
        if spec.payload and spec.inputs is None:
            predictor.run(exchange, model, (*added, (payload.INSTANCES, unwraps)), kind=JSON)
        elif added is EXPLAIN:
            raise cannot_explain(name)
        else:
            body, exchange.body = exchange.body, b""
            answer = partial(_answer, exchange, spec)
            exchange.on_leave = model.submit(_request(body, spec), answer).cancel

    def names(exchange: Exchange) -> None:
        respond_json(exchange, {"models": lookup.names()})

    routes.add("POST", "/v1/models/{name}:predict", partial(predict, PREDICT), Area.INFERENCE)
    routes.add("POST", "/v1/models/{name}:explain", partial(predict, EXPLAIN), Area.INFERENCE)
    routes.add("GET", "/v1/models/?", names, Area.METADATA)
    routes.add("GET", "/v1/models/{name}", partial(model_ready, lookup), Area.HEALTH)


def model_ready(lookup: Lookup, exchange: Exchange, name: str) -> None:
    if not lookup.is_ready(name):
        raise ServingError(f"Model with name {name} is not ready.", Code.UNAVAILABLE)
    respond_json(exchange, {"name": name, "ready": True})


def _request(body: bytes, spec: ModelSpec) -> Request:
    """A script gets the list of instances as its JSON body."""
    if spec.streams:
        message = "it is decoupled, and streams its answers; use generate_stream"
        raise ServingError(message, Code.UNSUPPORTED).about(spec.name)
    if not spec.payload:
        return conversions.to_request(body, media.parse(media.JSON), spec)
    given = media.read_json(body)
    if not isinstance(given, dict) or "instances" not in given:
        raise ServingError("expected a JSON object with `instances`").about(spec.name)
    return Request(payload.wrap(json.dumps(given["instances"]).encode()), "", dict(_AS_JSON))


def _answer(exchange: Exchange, spec: ModelSpec, response: Response) -> None:
    try:
        if response.error is not None:
            raise response.error
        outputs = response.outputs or []
        text = _script_answer(response, spec) if spec.payload else conversions.to_rows(outputs)
    except Exception as error:
        fail(exchange, error)
    else:
        exchange.respond(200, f'{{"predictions":{text}}}'.encode(), JSON)


def _script_answer(response: Response, spec: ModelSpec) -> str:
    body = bytes(payload.unwrap(response.outputs or []))
    status = int((response.parameters or {}).get(payload.STATUS, 200))
    if status >= 400:
        raise ServingError(body.decode(errors="replace"), status=status).about(spec.name)
    try:
        value = json.loads(body)
    except ValueError:
        raise ServingError("its answer is not JSON", Code.INTERNAL).about(spec.name) from None
    wrapped = isinstance(value, dict) and value.keys() == {"predictions"}
    return json.dumps(value["predictions"] if wrapped else value)
