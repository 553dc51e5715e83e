"""The parameters that the server and a worker exchange for a model of an MLServer repository."""

from __future__ import annotations

from modelport.core.messages import Response
from modelport.core.spec import ModelSpec

# Parameters of the model's config.
VERSION = "mlserver_version"  # as its settings have it, and empty if they have none
DECLARED = "mlserver_metadata"  # the `inputs` and `outputs` of its settings, as JSON

# For a user's `MLModel`. Clients cannot send parameters with such names.
JSON_BODY = ":v2_json"  # a parameter of a request or response whose only tensor is its whole JSON
DETAILS = ":details"  # a parameter, as JSON: the fields of a message that tensors do not carry
HEADERS = ":headers"  # a request's parameter, as JSON

RESPONDER = ":version"  # a response's parameter: its version's name, where a spec may be stale


def version_name(spec: ModelSpec) -> str:
    """The version as clients know it. It is empty for a model of MLServer's that has none."""
    name = config_parameter(spec, VERSION) if spec.traits.mlserver else None
    return str(spec.version) if name is None else name


def responder(response: Response, spec: ModelSpec) -> str:
    """The name of the version that gave a response."""
    if not spec.traits.mlserver:
        return str(response.version or spec.version)
    return str((response.parameters or {}).get(RESPONDER, version_name(spec)))


def config_parameter(spec: ModelSpec, name: str) -> str | None:
    parameter = spec.config.get("parameters", {}).get(name)
    return None if parameter is None else str(parameter.get("string_value", ""))
