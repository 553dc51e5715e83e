"""Unwrap each request into any number of rows, and wrap those rows' results into its response."""

from __future__ import annotations

import base64
import json
from typing import Any

from modelport.content import media_types, nested
from modelport.core import payload
from modelport.core.errors import Code, ServingError, clip
from modelport.core.tensor import datatype_of
from modelport.runtimes.torchserve.rows import Call


class Envelope:
    """One request's wrapping of rows. This base is `body`, whose row is the body itself."""

    def __init__(self, call: Call, context: Any) -> None:
        self.call, self.context = call, context
        self.rows = self.unwrap(call.row.get("data") or call.row.get(payload.BODY))

    def unwrap(self, body: Any) -> list[Any]:
        return [body]

    def wrap(self, results: list[Any]) -> Any:
        if len(results) != 1:
            raise mismatch(len(results), 1)
        return results[0]


class KServe(Envelope):
    """The envelope of KServe v1: `instances` in, and `predictions` or `explanations` out."""

    def unwrap(self, body: Any) -> list[Any]:
        return _listed(_document(body), "instances")

    def wrap(self, results: list[Any]) -> Any:
        explains = self.call.parameters.get("explain") == "True"
        return {"explanations" if explains else "predictions": results}


class Json(Envelope):
    """The envelope of TensorFlow Serving and Vertex AI, where `{"b64": TEXT}` stands for bytes."""

    def unwrap(self, body: Any) -> list[Any]:
        rows = [_bytes_in(row) for row in _listed(_document(body or self.call.row), "instances")]
        return [
            {key: _bytes_in(value) for key, value in row.items()} if isinstance(row, dict) else row
            for row in rows
        ]

    def wrap(self, results: list[Any]) -> Any:
        try:
            return json.dumps({"predictions": results})
        except TypeError:
            return results  # which fails as any result does that is not JSON


class Instances(Json):
    """KServe v1 for a handler that expects no envelope: each instance is a request's row."""

    def unwrap(self, body: Any) -> list[Any]:
        return [
            row if isinstance(row, dict) and row.keys() & {"data", "body"} else {payload.BODY: row}
            for row in super().unwrap(body)
        ]

    def wrap(self, results: list[Any]) -> Any:
        explains = self.call.parameters.get("explain") == "True"
        try:
            return media_types.write_json({"explanations" if explains else "predictions": results})
        except (TypeError, UnicodeError) as error:
            raise ServingError(f"its result does not fit in JSON: {error}", Code.UNKNOWN) from None


class KServeV2(Envelope):
    """The envelope of KServe v2. Each input is a row, and each result a flat output of its name."""

    def unwrap(self, body: Any) -> list[Any]:
        document = _document(body)
        inputs = _listed(document, "inputs")
        self.id = document.get("id") or self.call.id
        for tensor in inputs:
            if not isinstance(tensor, dict) or not tensor.keys() >= {"name", "datatype", "data"}:
                raise ServingError("each of `inputs` needs a `name`, a `datatype` and `data`")
            tensor["data"] = _shaped(tensor)
        self.names = [tensor["name"] for tensor in inputs]
        return inputs

    def wrap(self, results: list[Any]) -> Any:
        about = (self.context.manifest or {}).get("model", {})
        names = [*self.names, *(f"output-{n}" for n in range(len(self.names), len(results)))]
        return {
            "id": self.id,
            "model_name": about.get("modelName", self.context.model_name),
            "model_version": about.get("modelVersion"),
            "outputs": [_output(name, result) for name, result in zip(names, results)],
        }


BY_NAME = {"body": Envelope, "json": Json, "kserve": KServe, "kservev2": KServeV2}


def mismatch(returned: int, wanted: int) -> ServingError:
    return ServingError(
        f"number of batch response mismatched: the handler returned {returned} for {wanted}",
        Code.UNKNOWN,
    )


def _document(body: Any) -> Any:
    is_text = isinstance(body, (str, bytes, bytearray))
    return media_types.read_json(media_types.text(body)) if is_text else body


def _listed(document: Any, key: str) -> list[Any]:
    items = document.get(key) if isinstance(document, dict) else None
    if not isinstance(items, list) or not items:
        raise ServingError(f"expected a JSON object whose `{key}` is a list, and not empty")
    return items


def _bytes_in(value: Any) -> Any:
    if not (isinstance(value, dict) and value.keys() == {"b64"}):
        return value
    try:
        return base64.b64decode(value["b64"])
    except (TypeError, ValueError) as error:
        raise ServingError(f"a `b64` value is not base64: {error}") from None


def _shaped(tensor: dict[str, Any]) -> Any:
    data, shape = tensor["data"], tensor.get("shape", -1)
    if tensor["datatype"] == "BYTES":  # TorchServe gives the first string alone, and drops the rest
        return data[0] if isinstance(data, list) and len(data) == 1 else data
    try:
        return nested.as_array(data).reshape(shape).tolist()
    except (TypeError, ValueError):
        name = clip(tensor["name"])
        raise ServingError(f"the data of input `{name}` do not fill shape {clip(shape)}") from None


def _output(name: str, result: Any) -> dict[str, Any]:
    try:
        values = result.detach().cpu().numpy() if hasattr(result, "detach") else result
        array = nested.as_array(values)
    except ValueError as error:
        raise ServingError(f"output `{clip(name)}` is no array: {error}", Code.UNKNOWN) from None
    data = array.ravel().tolist()
    return {"name": name, "datatype": datatype_of(array.dtype), "data": data, "shape": [len(data)]}
