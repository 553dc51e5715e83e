"""An MLflow model of any flavor, through `mlflow.pyfunc`."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from modelport.content import media_types
from modelport.core import payload, table_requests
from modelport.core.errors import ServingError, clip
from modelport.core.messages import Request, Response
from modelport.core.runtime import Host, LaunchConfig
from modelport.core.spec import Signature, TensorSpec
from modelport.core.tensor import Array, datatype_of, from_array, to_array
from modelport.runtimes.arrays import decode_text
from modelport.runtimes.batches import Arrays
from modelport.runtimes.tabular.features import mlflow_signature
from modelport.runtimes.tabular.model import TableModel, as_array
from modelport.runtimes.tabular.runtime import TableRuntime
from modelport.runtimes.tabular.schema import Form, Schema

_MLFLOW_KEYS = {"dataframe_split", "dataframe_records", "instances", "inputs"}


class PyfuncModel(TableModel):
    """A pyfunc. Its outputs are `predict`, or the columns or keys of what it returns."""

    runs_users_code = True

    def __init__(self, path: str) -> None:
        import mlflow.pyfunc

        self.pyfunc = mlflow.pyfunc.load_model(path)
        self.schema = Schema([], is_named=True, form=Form.FRAME, is_open=True)
        self.params: dict[str, Any] | None = None  # those of the running request

    def predict(self, data: Any, wanted: Sequence[str]) -> Arrays:
        result = self.call(data, self.params)
        if isinstance(result, list) and result and all(isinstance(row, dict) for row in result):
            result = {key: [row.get(key) for row in result] for key in result[0]}
        if isinstance(result, dict) or type(result).__name__ == "DataFrame":
            return {str(name): _as_output(values) for name, values in result.items()}
        return {"predict": _as_output(result)}

    def call(self, data: Any, params: dict[str, Any] | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            return self.pyfunc.predict(data, params=params)
        except MlflowException as error:  # which MLflow's own server passes on
            if error.get_http_status_code() >= 500 and "enforce" not in error.message.lower():
                raise
            raise ServingError(clip(error.message.rpartition("Error: ")[2], 1000)) from None


class PyfuncRuntime(TableRuntime):
    """An MLflow model. MLflow itself reads its own clients' JSON, and writes their responses."""

    discloses_exceptions = False  # as MLServer's MLflow runtime
    _model: PyfuncModel

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        super().__init__(launch, host)
        self._inputs: list[dict[str, Any]] = launch.extras["mlflow_inputs"]
        params = self._model.pyfunc.metadata.get_params_schema()
        self._param_names = [param.name for param in params.params] if params else []

    def signature(self, trial: bool) -> Signature:
        signature = self._describe(None)
        reason = "`mlflow.pyfunc` may run any code"
        if self._has_named_tensors():
            signature = replace(signature, inputs=tuple(map(_tensor_spec, self._inputs)))
        return replace(signature, outputs=None, batching_reason=reason)

    def run(self, requests: list[Request]) -> Sequence[Response | None]:
        (request,) = requests
        parameters = request.parameters or {}
        params = {name: parameters[name] for name in self._param_names if name in parameters}
        self._model.params = params or None
        if parameters.get(table_requests.MEDIA_TYPE) == media_types.JSON:
            charset = str(parameters[table_requests.CHARSET])
            body = media_types.read_json(media_types.text(payload.unwrap(request.inputs), charset))
            if isinstance(body, dict) and len(_MLFLOW_KEYS & body.keys()) == 1:
                return [self._as_mlflow_would(body, request)]
        elif self._has_named_tensors() and table_requests.MEDIA_TYPE not in parameters:
            arrays = {tensor.name: to_array(tensor) for tensor in request.inputs}
            data = {k: decode_text(k, v) if v.dtype == object else v for k, v in arrays.items()}
            return [self._response(request, self._model.predict(data, ()))]
        return super().run(requests)

    def _load(self, launch: LaunchConfig) -> TableModel:
        model = PyfuncModel(launch.path)
        model.schema = mlflow_signature.apply(model.schema, launch.extras["mlflow_inputs"])
        return model

    def _examine(self) -> None:
        """Its code gets no made-up rows, since it may call other services."""

    def _has_named_tensors(self) -> bool:
        return any(each.get("type") == "tensor" and "name" in each for each in self._inputs)

    def _as_mlflow_would(self, body: dict[str, Any], request: Request) -> Response:
        from mlflow.exceptions import MlflowException
        from mlflow.pyfunc import scoring_server

        params, schema = body.pop("params", None), self._model.pyfunc.metadata.get_input_schema()
        try:
            data = scoring_server.infer_and_parse_data(body, schema)
        except MlflowException as error:
            raise ServingError(clip(error.message, 1000)) from None
        if table_requests.ROUTE not in (request.parameters or {}) or request.outputs:
            self._model.params = params
            return self._response(request, self._model.predict(data, ()))
        text = io.StringIO()
        scoring_server.predictions_to_json(self._model.call(data, params), text)
        output = from_array("predictions", np.array([text.getvalue()], object))
        return Response([output], {table_requests.FORM: table_requests.JSON_TEXT})


def _tensor_spec(described: dict[str, Any]) -> TensorSpec:
    spec, datatype = described["tensor-spec"], None
    with contextlib.suppress(TypeError):
        datatype = datatype_of(np.dtype(spec["dtype"]))
    return TensorSpec(described["name"], datatype, tuple(spec["shape"]))


def _as_output(values: Any) -> Array:
    array = as_array(values)
    return array.astype(str).astype(object) if array.dtype.kind in "mM" else array
