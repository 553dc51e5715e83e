"""The runtime of every table model: read each request, merge their rows, predict, and split."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from modelport.core import causes, table_requests
from modelport.core.errors import Code, ServingError, listing
from modelport.core.messages import Parameters, Request, Response
from modelport.core.runtime import Host, LaunchConfig, Runtime
from modelport.core.spec import ModelSpec, Signature, TensorSpec, Traits
from modelport.core.tensor import datatype_of, from_array, to_array
from modelport.runtimes.batches import Arrays
from modelport.runtimes.tabular import batching, errors, loading, rows, samples
from modelport.runtimes.tabular.features import mlflow_signature
from modelport.runtimes.tabular.model import TableModel
from modelport.runtimes.tabular.parsing import bodies
from modelport.runtimes.tabular.parsing.table import Table
from modelport.runtimes.tabular.rows import Rows
from modelport.runtimes.tabular.schema import INPUT, Form, plain

_FLOATS = ("FP64", "FP32")
_MATRIX = Table(())  # stands for any table that came as a matrix of floats


class _Item(NamedTuple):
    position: int  # of its request in the batch
    request: Request
    rows: Rows
    table: Table


class TableRuntime(Runtime):
    """A table model. A request that cannot be read, or that the library rejects, fails alone."""

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        self._host = host
        self._is_mlflow = "mlflow_inputs" in launch.extras
        self._is_mlserver = "mlserver" in launch.extras
        self._content_types = launch.extras.get("content_types", {})
        self._model = model = self._load(launch)
        self.runs_users_code = model.runs_users_code
        self._default_output = launch.extras.get("default_output", model.outputs[0])
        if self._default_output not in model.outputs:
            raise errors.no_such_method(self._default_output, model.outputs)
        # MLServer's MLflow runtime has this name for what the model returns.
        renames = self._is_mlflow and self._is_mlserver
        self._names = {self._default_output: "output-1"} if renames else {}
        self._methods = {shown: method for method, shown in self._names.items()}
        self._example: tuple[dict[str, object], Arrays] | None = None
        self._examine()
        self._matrix_shape = (len(model.schema.features),) if model.schema.is_numeric else None

    def signature(self, trial: bool) -> Signature:
        return batching.decide(self._model, self._describe(self._example), trial)

    def start(self, spec: ModelSpec) -> None:
        self._is_batched = spec.batched

    def run(self, requests: list[Request]) -> Sequence[Response | None]:
        responses: list[Response | None] = [None] * len(requests)
        groups: dict[Hashable, list[_Item]] = {}
        for position, request in enumerate(requests):
            try:
                item = self._read(position, request)
            except Exception as error:
                responses[position] = self._failure(error, request)
            else:
                groups.setdefault(item.rows.batch_key, []).append(item)
        for items in groups.values():
            for item, response in zip(items, self._run_together(items)):
                responses[item.position] = response
        return responses

    def _load(self, launch: LaunchConfig) -> TableModel:
        model = loading.load(launch, self._host)
        model.schema = mlflow_signature.apply(model.schema, launch.extras.get("mlflow_inputs", []))
        return model

    def _examine(self) -> None:
        self._example = samples.example(self._model)
        if self._example is not None:
            self._model.schema.takes_empty_row = samples.takes_empty_row(self._model)

    def _describe(self, example: tuple[dict[str, object], Arrays] | None) -> Signature:
        model, outputs = self._model, []
        for method in model.outputs:
            name = self._names.get(method, method)
            array = example[1].get(method) if example else None
            if array is None:
                outputs.append(TensorSpec(name))
            else:
                dims = array.shape[1:] or ((1,) if self._is_mlserver else ())
                outputs.append(TensorSpec(name, datatype_of(array.dtype), (-1, *dims)))
        table = {
            **model.schema.description,
            "classes": [plain(value) for value in model.classes],
            "default_output": self._names.get(self._default_output, self._default_output),
            "example": example and {name: plain(value) for name, value in example[0].items()},
            "takes_empty_row": model.schema.takes_empty_row,
            "absent_is_missing": model.absent_is_missing,
            "mlflow": self._is_mlflow,
        }
        xgboost = None if self._is_mlserver or self._is_mlflow else model.xgboost
        traits = Traits(table, xgboost, self._is_mlserver)
        return Signature(self._describe_inputs(), tuple(outputs), traits=traits)

    def _describe_inputs(self) -> tuple[TensorSpec, ...]:
        schema = self._model.schema
        if schema.has_column_inputs:
            return tuple(
                TensorSpec(f.name, f.datatype, (-1,), optional=not f.required or f.is_optional)
                for f in schema.features
            )
        if schema.is_open:
            return (TensorSpec(INPUT),)
        if schema.form in (Form.TEXTS, Form.SERIES):
            return (TensorSpec(INPUT, "BYTES", (-1,)),)
        datatype = self._model.datatype if schema.is_numeric else None
        return (TensorSpec(INPUT, datatype, (-1, len(schema.features))),)

    def _read(self, position: int, request: Request) -> _Item:
        if len(request.inputs) == 1:
            tensor = request.inputs[0]
            is_matrix = tensor.shape[1:] == self._matrix_shape and tensor.datatype in _FLOATS
            if is_matrix and tensor.data:
                return _Item(position, request, Rows(to_array(tensor)), _MATRIX)
        schema = self._model.schema
        table = bodies.read(request, schema, self._content_types)
        return _Item(position, request, rows.of_table(table, schema), table)

    def _run_together(self, items: list[_Item]) -> list[Response]:
        """Merged rows reach no user's code, so after a failure each half may run again."""
        wanted = {name: None for item in items for name in self._wanted(item.request)}
        try:
            outputs = self._predict(rows.merge([item.rows for item in items]), list(wanted))
            return self._split(outputs, items)
        except Exception as error:
            if len(items) == 1:
                return [self._failure(self._explained(error, items[0]), items[0].request)]
        middle = len(items) // 2
        return self._run_together(items[:middle]) + self._run_together(items[middle:])

    def _wanted(self, request: Request) -> Sequence[str]:
        if request.outputs:
            return [self._methods.get(name, name) for name in request.outputs]
        return [self._default_output] if self._is_mlserver else self._model.outputs

    def _predict(self, merged: Rows, wanted: Sequence[str]) -> Arrays:
        return self._model.predict(rows.as_input(merged, self._model.schema), wanted)

    def _split(self, outputs: Arrays, items: list[_Item]) -> list[Response]:
        if len(items) == 1:
            return [self._response(items[0].request, outputs, items[0].table)]
        counts = [len(item.rows) for item in items]
        if any(array.shape[:1] != (sum(counts),) for array in outputs.values()):
            raise ServingError("an output does not have a row for each row", Code.INTERNAL)
        responses, at = [], 0
        for item, count in zip(items, counts):
            part = {name: array[at : at + count] for name, array in outputs.items()}
            responses.append(self._response(item.request, part, item.table))
            at += count
        return responses

    def _response(self, request: Request, outputs: Arrays, table: Table = _MATRIX) -> Response:
        parameters: Parameters | None = None
        if request.parameters and (route := request.parameters.get(table_requests.ROUTE)):
            is_its_own = self._is_mlflow and route == "invocations" and table is not _MATRIX
            if table.is_mlflow or is_its_own:
                parameters = {table_requests.FORM: table_requests.MLFLOW}
        if request.outputs or self._is_mlserver:
            outputs = self._chosen(request, outputs)
        return Response([from_array(name, array) for name, array in outputs.items()], parameters)

    def _chosen(self, request: Request, outputs: Arrays) -> Arrays:
        """Those that the request asks for, in its order. MLServer's v2 has no flat tensors."""
        shown = {self._names.get(method, method): array for method, array in outputs.items()}
        default = self._names.get(self._default_output, self._default_output)
        names = request.outputs or ([default] if default in shown else list(shown))
        if absent := [name for name in names if name not in shown]:
            raise ServingError(f"there is no output `{absent[0]}`; expected {listing(shown)}")
        is_v2 = self._is_mlserver and table_requests.PLAIN not in (request.parameters or {})
        return {
            name: shown[name][:, np.newaxis] if is_v2 and shown[name].ndim == 1 else shown[name]
            for name in names
        }

    def _explained(self, error: Exception, item: _Item) -> Exception:
        """Return the library's error as the client's mistake, with the row that it is about."""
        if cause := errors.misfit(item.rows, item.table, self._model.schema):
            return error if causes.lacked_memory(error) else cause
        if not errors.is_about_the_input(error, self._model.schema, self.discloses_exceptions):
            return error
        is_scoring = table_requests.ROWS_BEFORE in (item.request.parameters or {})
        may_run_again = self._is_batched or not self.runs_users_code or is_scoring
        wanted = self._wanted(item.request)
        predict = (lambda part: self._predict(part, wanted)) if may_run_again else None
        return errors.explain(error, item.rows, item.table, self._model.schema, predict)

    def _failure(self, error: Exception, request: Request) -> Response:
        return Response(error=self._host.report(error, [request]))
