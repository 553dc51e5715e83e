"""How a model is asked, by its spec: what it takes, and on which routes."""

from urllib.parse import quote

from modelport.codecs import openai
from modelport.core.spec import ModelSpec


def openai_apis(spec: ModelSpec) -> list[openai.Api]:
    return [api for api in openai.APIS if api.field in spec.traits.openai]


def path_of(model: str, start: str = "/v2/models") -> str:
    return f"{start}/{quote(model, safe='', errors='replace')}"


def keeps_sequences(spec: ModelSpec) -> bool:
    """Whether its callers' requests belong together. A language model's steps are our own."""
    rules = spec.config.get("sequence_batching")
    return rules is not None and not rules.get("iterative_sequence")


def routes(spec: ModelSpec) -> list[str]:
    """Those of `modelport serve`."""
    model, endpoint = path_of(spec.name), path_of(spec.name, "/endpoints")
    found = [f"POST /v1{api.path}" for api in openai_apis(spec)]
    if spec.streams and not spec.payload:
        return [
            f"POST {model}/generate_stream",
            f"POST {endpoint}/invocations-response-stream",
            "gRPC ModelStreamInfer",
        ]
    if not spec.streams:
        found += [f"POST {model}/infer", f"POST {model}/generate"]
        if keeps_sequences(spec) and not spec.payload:  # other routes carry no sequence's id
            return [*found, "gRPC ModelInfer", "gRPC ModelStreamInfer"]
        found += [f"POST {path_of(spec.name, '/v1/models')}:predict"]
    found += [f"POST {endpoint}/invocations", f"POST {path_of(spec.name, '/predictions')}"]
    return [*found, *["gRPC ModelInfer"] * (not spec.streams), "gRPC ModelStreamInfer"]
