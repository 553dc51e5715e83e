"""What an invocation on SageMaker's routes has beyond that of any plain route."""

from functools import partial
from typing import Any

from modelport.codecs import xgboost_responses
from modelport.content import media_types
from modelport.core import table_requests
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.core.tensor import Tensor, to_array
from modelport.engine.scheduling.job import Deliver
from modelport.engine.scheduling.model import Servable
from modelport.protocols.common.bodies import BodyReader
from modelport.protocols.common.invoke import Invoker, V2Handlers
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.transport.exchange import Exchange, header_lines


class ContainerInvoker(Invoker):
    """An Invoker that follows the endpoint's variables, and the built-in XGBoost algorithm."""

    def __init__(self, body_reader: BodyReader, v2: V2Handlers, endpoint: Endpoint) -> None:
        super().__init__(body_reader, v2)
        self._endpoint = endpoint
        self.route, self.default_accept = "invocations", endpoint.default_accept or media_types.JSON

    def invoke(self, exchange: Exchange, model: Servable) -> None:
        mode = self._endpoint.inference_type
        if mode == "infer" or model.spec.payload:
            super().invoke(exchange, model)
        else:
            (self._v2.generate if mode == "generate" else self._v2.generate_stream)(exchange, model)

    def _responder(
        self, exchange: Exchange, spec: ModelSpec, request: Request, accept: str
    ) -> Deliver:
        if not spec.traits.xgboost or request.outputs != spec.default_outputs:
            return super()._responder(exchange, spec, request, accept)
        offered = xgboost_responses.WRITABLE
        chosen = media_types.negotiate(accept, offered, self._endpoint.default_accept or offered[0])
        for_mlflow = media_types.negotiate(accept, offered, media_types.JSON)
        return partial(self._respond_as_xgboost, exchange, spec, chosen, for_mlflow)

    def _respond_as_xgboost(
        self, exchange: Exchange, spec: ModelSpec, chosen: str, for_mlflow: str, response: Response
    ) -> None:
        if table_requests.FORM in (response.parameters or {}):
            self._respond(exchange, spec, for_mlflow, response)
            return
        respond = partial(exchange.respond, 200, headers=header_lines({"Content-Type": chosen}))
        arguments = response.outputs, chosen, spec.traits.xgboost, self._endpoint
        self._body_reader.write(exchange, response, spec, respond, _write, *arguments)


def _write(outputs: list[Tensor], media_type: str, learner: Any, endpoint: Endpoint) -> bytes:
    scores, selected = to_array(outputs[0]), endpoint.selected_outputs
    body = xgboost_responses.write(scores, media_type, learner, selected, endpoint.batch)
    return body.encode() if isinstance(body, str) else body
