"""What MLServer's v2 messages have beyond Triton's, over HTTP and gRPC alike."""

import json
import uuid
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from modelport.core import mlserver_terms
from modelport.core.errors import ServingError, clip
from modelport.core.messages import Parameters, Request, Response
from modelport.core.spec import ModelSpec

Json = dict[str, Any]

_SECRET_HEADERS = (b"authorization", b"x-amz-security-token")


def finish_request(request: Request, spec: ModelSpec, inputs: Json, outputs: Json) -> None:
    """Add what MLServer's models need. `inputs` and `outputs` have the other fields by tensor."""
    request.id = request.id or str(uuid.uuid4())
    if spec.traits.mlserver_class is not None:
        details = json.dumps({"inputs": inputs, "outputs": outputs})
        request.parameters = {**(request.parameters or {}), mlserver_terms.DETAILS: details}
        request.outputs = ()  # the model decides what it returns
        return
    for name, fields in outputs.items():
        content_type = fields["parameters"].get("content_type")
        if content_type and content_type not in ("np", "str"):
            raise ServingError(
                f"output `{clip(name)}` asks for the content type `{clip(content_type)}`; "
                "expected `np` or `str`"
            )


def add_headers(request: Request, headers: Mapping[bytes, bytes]) -> None:
    """Pass the headers to a user's `MLModel`, without the server's key."""
    shown = {
        name.decode("latin-1"): value.decode("latin-1")
        for name, value in headers.items()
        if name not in _SECRET_HEADERS and not name.startswith(b":")
    }
    request.parameters = {**(request.parameters or {}), mlserver_terms.HEADERS: json.dumps(shown)}


def response_fields(response: Response, spec: ModelSpec) -> tuple[Parameters, dict[str, Json]]:
    """Return a response's parameters, and each output's `parameters` and `shape` by its name."""
    parameters, tensors = response.parameters or {}, response.outputs or []
    public = {name: value for name, value in parameters.items() if not name.startswith(":")}
    fields: dict[str, Json] = {t.name: {"shape": t.shape, "parameters": {}} for t in tensors}
    if spec.traits.mlserver_class is not None:
        return public, fields | json.loads(str(parameters.get(mlserver_terms.DETAILS, "{}")))
    content_types = _output_types(_declared(spec))
    for name, details in fields.items():
        details["parameters"] = {"content_type": content_types.get(name) or "np"}
    if list(fields) == ["output-1"]:  # of MLflow's runtime, which encodes the response as a whole
        public["content_type"] = "np"
    return public, fields


def metadata(spec: ModelSpec) -> Json:
    """Return the fields that the model or its settings declare."""
    declared = spec.traits.mlserver_class or json.loads(_declared(spec))
    return {name: value for name, value in declared.items() if value}


def _declared(spec: ModelSpec) -> str:
    return mlserver_terms.config_parameter(spec, mlserver_terms.DECLARED) or "{}"


@lru_cache(maxsize=256)
def _output_types(declared: str) -> dict[str, str | None]:
    outputs = json.loads(declared).get("outputs", ())
    return {item["name"]: item.get("parameters", {}).get("content_type") for item in outputs}
