"""The paths of SageMaker's container contract."""

from modelport.core.errors import ServingError
from modelport.protocols.common.bodies import BodyReader
from modelport.protocols.common.invoke import Invoker
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.protocols.sagemaker.multi_model import MultiModel
from modelport.protocols.sagemaker.runtime_api import RuntimeApi
from modelport.protocols.sagemaker.targets import TargetModels
from modelport.protocols.v2.service import V2Service
from modelport.transport.auth.policy import Area
from modelport.transport.exchange import Exchange, respond_json
from modelport.transport.http.router import Router

_MOST_MB_AT_ONCE = 100  # the platform refuses a transform job that asks for more


def add_routes(
    routes: Router, service: V2Service, body_reader: BodyReader, endpoint: Endpoint, own_port: bool
) -> None:
    """The multi-model calls are only on SageMaker's `own_port`."""
    engine = service.engine
    invoker, targets = (
        Invoker(service, body_reader, endpoint),
        TargetModels(engine, endpoint.default_model),
    )

    def ping(exchange: Exchange) -> None:
        well = service.is_ready() if endpoint.ping_mode == "ready" else not engine.stopping
        exchange.respond(200 if well else 503)

    def invocations(exchange: Exchange) -> None:
        invoker.invoke(exchange, targets.for_invocations(exchange))

    def execution_parameters(exchange: Exchange) -> None:
        workers, whole_requests, own = 1, False, None
        try:
            model = targets.for_invocations(exchange)
            workers, own = (
                min(pool.size for pool in model.schedulers),
                model.spec.traits.execution_parameters,
            )
            whole_requests = not model.spec.bare  # two v2 requests do not make one
        except ServingError:
            pass  # there is no one model to ask
        payload = endpoint.max_payload_mb
        most = max(1, _MOST_MB_AT_ONCE // payload) if payload else workers
        parameters = {
            "MaxConcurrentTransforms": min(workers, most),
            "BatchStrategy": "SINGLE_RECORD" if whole_requests else "MULTI_RECORD",
            "MaxPayloadInMB": payload,
        }
        respond_json(exchange, parameters if own is None else own)

    for method in ("GET", "POST"):  # the contract has both
        routes.add(method, "/ping", ping, Area.HEALTH)
    routes.add("GET", "/health", ping, Area.HEALTH)  # MLflow's name for it
    routes.add("POST", "/invocations", invocations, Area.INFERENCE)
    routes.add("GET", "/execution-parameters", execution_parameters, Area.METADATA)
    RuntimeApi(engine, invoker, targets).add_routes(routes)
    if own_port and endpoint.multi_model:
        MultiModel(engine, body_reader, invoker, targets, endpoint).add_routes(routes)
