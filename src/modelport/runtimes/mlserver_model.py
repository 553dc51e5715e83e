"""A user's `MLModel`, run with the `mlserver` package; see docs/mlserver.md."""

from __future__ import annotations

import importlib.util
import json
import logging
import math
import sys
import uuid
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Any, Callable

import numpy as np

from modelport.content.media_types import read_json
from modelport.core import mlserver_terms, payload
from modelport.core.errors import Code, ServingError, SetupError, clip, without_paths
from modelport.core.messages import Parameters, Request, Response
from modelport.core.runtime import Host, LaunchConfig, Runtime
from modelport.core.spec import Signature, Traits
from modelport.core.tensor import DTYPES, Tensor, from_array, pack_strings, to_array
from modelport.runtimes import user_code

_CODES = {404: Code.NOT_FOUND, 503: Code.UNAVAILABLE}  # by an MLServerError's status


class MLModelRuntime(Runtime):
    """An MLModel, whose methods run on one event loop, for one request at a time.

    Clients get an exception's type and message, as they do from MLServer's workers.
    """

    runs_users_code = True

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        if importlib.util.find_spec("mlserver") is None:
            raise SetupError(
                "a custom MLModel needs the mlserver package; run `pip install mlserver`, or name "
                "it in the model's requirements.txt and pass --install-requirements"
            )
        from mlserver.settings import ModelSettings

        self._host, self._has_dropped_headers = host, False
        folder = Path(launch.path)
        user_code.never_cache(folder)
        sys.path.insert(0, str(folder))
        fields = json.loads(launch.extras["settings"])
        parameters = fields["parameters"] = fields.get("parameters") or {}
        parameters["uri"] = parameters.get("uri") or str(folder)
        fields["_source"] = str(folder / "model-settings.json")  # which a relative `uri` is from
        self._settings = ModelSettings.model_validate(fields)
        self._await(self._load)
        if launch.first:
            self._warn_of_what_is_not_served()

    def signature(self, trial: bool) -> Signature:
        shown = self._await(self._model.metadata).model_dump(mode="json", exclude_none=True)
        fields = {name: shown.get(name) for name in ("platform", "inputs", "outputs", "parameters")}
        return Signature(
            rows_independent=False,
            traits=Traits(mlserver=True, mlserver_class=fields),
            batching_reason="an MLModel gets each request alone",
        )

    def run(self, requests: list[Request]) -> Sequence[Response]:
        return [self._respond(request) for request in requests]

    def stop(self) -> None:
        self._await(self._model.unload)

    async def _load(self) -> None:
        from mlserver import MLModel

        model_class = self._settings.implementation
        if not (isinstance(model_class, type) and issubclass(model_class, MLModel)):
            raise SetupError("its `implementation` is not a subclass of mlserver.MLModel")
        self._model = model_class(self._settings)
        self._model.ready = await self._model.load()
        if not self._model.ready:
            raise SetupError(f"its `load` returned {self._model.ready!r}; expected True")

    def _await(self, method: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
        from mlserver.context import model_context

        async def call() -> Any:
            with model_context(self._settings):  # which `mlserver.log` reads
                return await method(*arguments)

        return user_code.resolve(call())

    def _warn_of_what_is_not_served(self) -> None:
        from mlserver import MLModel
        from mlserver.handlers import get_custom_handlers

        for handler, _ in get_custom_handlers(self._model):
            route = f"{handler.rest_method} {handler.rest_path}"
            self._host.log(logging.WARNING, f"its custom handler for {route} is not served")
        inherited = getattr(MLModel, "predict_stream", None)
        if getattr(type(self._model), "predict_stream", None) is not inherited:
            self._host.log(logging.WARNING, "its `predict_stream` is not served; `predict` is")

    def _respond(self, request: Request) -> Response:
        from mlserver.errors import MLServerError
        from mlserver.types import InferenceResponse

        inference = _inference_request(request)
        try:
            result = self._await(self._model.predict, inference)
        except MLServerError as error:
            status = error.status_code if 400 <= error.status_code <= 599 else 500
            code = _CODES.get(status, Code.INVALID_ARG if status < 500 else Code.INTERNAL)
            raise ServingError(without_paths(str(error)), code, status) from error
        if not isinstance(result, InferenceResponse):
            message = f"`predict` returned {type(result).__name__}; expected an InferenceResponse"
            raise ServingError(message, Code.INTERNAL)
        result.id = inference.id
        if result.parameters and result.parameters.headers is not None:
            result.parameters.headers = None
            if not self._has_dropped_headers:
                self._has_dropped_headers = True
                self._host.log(logging.WARNING, "the `headers` of its responses are not sent")
        if mlserver_terms.JSON_BODY in (request.parameters or {}):
            return self._as_json(result)
        return _as_tensors(result)

    def _as_json(self, result: Any) -> Response:
        from mlserver.rest.responses import Response as JsonResponse
        from mlserver.types import Parameters as ResponseParameters

        result.model_version = self._settings.version
        result.parameters = result.parameters or ResponseParameters()
        body = JsonResponse(result.model_dump(exclude_none=True)).body
        return Response(payload.wrap(body), {mlserver_terms.JSON_BODY: True})


def _inference_request(request: Request) -> Any:
    from mlserver.types import InferenceRequest
    from pydantic import ValidationError

    sent: dict[str, Any] = request.parameters or {}
    if mlserver_terms.JSON_BODY in sent:
        fields = read_json(bytes(payload.unwrap(request.inputs)))
    else:
        details = json.loads(sent.get(mlserver_terms.DETAILS, '{"inputs": {}, "outputs": {}}'))
        outputs = details["outputs"] or {name: {} for name in request.outputs}
        fields = {
            "inputs": [_input(t) | details["inputs"].get(t.name, {}) for t in request.inputs],
            "outputs": [{"name": name, **more} for name, more in outputs.items()] or None,
        }
    fields["id"] = request.id or str(uuid.uuid4())
    fields["parameters"] = {
        **(fields.get("parameters") or {}),
        **{name: value for name, value in sent.items() if not name.startswith(":")},
        "headers": json.loads(sent.get(mlserver_terms.HEADERS, "{}")),
    }
    try:
        return InferenceRequest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ServingError(f"`{clip(where)}` is not as MLServer expects: {first['msg']}") from None


def _input(tensor: Tensor) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "datatype": tensor.datatype,
        "shape": list(tensor.shape),
        "data": to_array(tensor).ravel().tolist(),
    }


def _as_tensors(result: Any) -> Response:
    details = {
        output.name: {"shape": list(output.shape), "parameters": _plain(output.parameters)}
        for output in result.outputs
    }
    parameters = {**_plain(result.parameters), mlserver_terms.DETAILS: json.dumps(details)}
    return Response([_tensor(output) for output in result.outputs], parameters)


def _plain(parameters: Any) -> Parameters:
    """Those that gRPC can carry."""
    fields = parameters.model_dump() if parameters else {}
    return {
        name: value
        for name, value in fields.items()
        if isinstance(value, (str, int, float)) and not name.startswith(":")
    }


def _tensor(output: Any) -> Tensor:
    """Convert an output. It is flat if its data does not fill its shape, as MLServer allows."""
    datatype = getattr(output.datatype, "value", output.datatype)
    data, shape = getattr(output.data, "root", output.data), tuple(output.shape)
    try:
        array = np.array(data, DTYPES[datatype]).reshape(-1)
        if min(shape, default=0) < 0 or math.prod(shape) != array.size:
            shape = array.shape
        if datatype != "BYTES":
            return from_array(output.name, array.reshape(shape))
        items = (item if isinstance(item, bytes) else item.encode() for item in array)
        return Tensor(output.name, datatype, shape, pack_strings(items))
    except (AttributeError, OverflowError, TypeError, ValueError):
        message = f"output `{output.name}` has data that is not {datatype}"
        raise ServingError(message, Code.INTERNAL) from None
