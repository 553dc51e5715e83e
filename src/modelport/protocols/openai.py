"""OpenAI's routes. The model's worker reads the request, and writes the response."""

import time
from collections.abc import Callable
from functools import partial

from modelport.codecs import model_routes, openai
from modelport.codecs.openai import Api, OpenAIError
from modelport.core import payload
from modelport.core.errors import Reason, ServingError
from modelport.core.messages import Parameters, Request
from modelport.core.spec import ModelSpec
from modelport.protocols.common import payloads
from modelport.protocols.common.bodies import BodyReader
from modelport.protocols.common.context import ServerContext
from modelport.protocols.common.lookup import EngineLookup
from modelport.transport.auth.policy import AccessPolicy, Area
from modelport.transport.exchange import Exchange, respond_json
from modelport.transport.http.openai import OpenAIExchange
from modelport.transport.http.router import Router


class _Exchange(OpenAIExchange):
    __slots__ = ()

    def send_error(self, error: ServingError) -> None:
        if error.reason is Reason.CONTEXT_TOO_LONG:
            error = OpenAIError(400, error.message, code="context_length_exceeded")
        super().send_error(error)


class OpenAIRoutes:
    """The handlers of OpenAI's routes, for the models that this server runs."""

    def __init__(self, context: ServerContext, body_reader: BodyReader) -> None:
        self._context = context
        self._lookup = EngineLookup(context)
        self._body_reader = body_reader
        self._created = int(time.time())

    def add_routes(
        self, outer: Router, access: AccessPolicy, kserve: Callable[[Exchange], None]
    ) -> None:
        """Add the routes. `kserve` serves the rest of /v1/models; a shared path merges fields."""
        routes = Router(access)
        outer.include(routes)

        def enter(exchange: Exchange) -> None:
            routes(_Exchange(exchange))

        def one_model(exchange: Exchange, rest: str) -> None:
            name = exchange.head.method in (b"GET", b"HEAD") and self._name(rest)
            # KServe asks this for readiness, with no key.
            if (
                not name
                or not self._has_openai_api(name)
                or not self._context.engine.is_ready(name, None)
            ):
                kserve(exchange)
                return
            entry = openai.model_entry(name, self._created)
            respond_json(exchange, {"name": name, "ready": True, **entry})

        for api in openai.APIS:
            routes.add("POST", f"/v1{api.path}/?", partial(self._submit, api), Area.INFERENCE)
            outer.mount(f"/v1{api.path}/?", enter)
        routes.add("GET", "/v1/models/?", self._list, Area.METADATA)
        outer.mount("/v1/models/?", enter)
        outer.add("*", "/v1/models/{rest}", one_model, Area.HEALTH, before_body=one_model)

    def _submit(self, api: Api, exchange: _Exchange) -> None:
        body = self._body_reader.body(exchange, api.path)  # its model is named inside
        self._body_reader.screen(exchange, body, api.path, is_json=True)
        body, envelope = openai.read(body, api)
        name = self._name(envelope.model)
        if name is None:
            raise openai.unknown_model(envelope.model)
        model = self._lookup.model(name)
        traits = model.spec.traits
        if not _accepts(model.spec, api):
            paths = [f"/v1{each.path}" for each in model_routes.openai_apis(model.spec)]
            where = " and ".join(paths) or f"none of OpenAI's routes; see /v2/models/{name}"
            raise OpenAIError(400, f"Model `{name}` is served on {where}", param="model")
        inputs = payload.wrap(body, traits.openai_input)
        parameters: Parameters = {payload.OPENAI: api.field, payload.STREAM: True}
        request = Request(inputs, exchange.id.decode(), parameters)
        payloads.submit(exchange, model, request)

    def _list(self, exchange: Exchange) -> None:
        names, specs = self._lookup.names(), self._specs()
        shown = [name for name in names if name not in specs or specs[name].traits.openai]
        data = [openai.model_entry(name, self._created) for name in shown]
        respond_json(exchange, {"object": "list", "data": data, "models": names})

    def _name(self, requested: str) -> str | None:
        """Return the model's name. One from the Hub may have its owner in front, and any case."""
        if self._context.engine.knows(requested):
            return requested
        short = requested.rpartition("/")[2]
        alike = [name for name in self._lookup.names() if name.casefold() == short.casefold()]
        if self._context.engine.knows(short) or len(alike) == 1:
            return short if self._context.engine.knows(short) else alike[0]
        return requested if self._context.engine.on_demand is not None else None  # which rescans

    def _has_openai_api(self, name: str) -> bool:
        spec = self._specs().get(name)
        return spec is not None and bool(spec.traits.openai)

    def _specs(self) -> dict[str, ModelSpec]:
        return {spec.name: spec for spec, _ in self._context.engine.statistics()}


def _accepts(spec: ModelSpec, api: Api) -> bool:
    """Whether the model has the API. One with no chat template passes, and explains that itself."""
    fields = spec.traits.openai
    return api.field in fields or (api.field == "messages" and "prompt" in fields)
