"""How a model is asked, by its spec: what it takes, and on which routes."""

from urllib.parse import quote

from modelport.codecs import openai
from modelport.core.spec import ModelSpec


def openai_apis(spec: ModelSpec) -> list[openai.Api]:
    return [api for api in openai.APIS if api.field in spec.traits.get("openai", ())]


def keeps_sequences(spec: ModelSpec) -> bool:
    """Whether its callers' requests belong together. A language model's steps are our own."""
    rules = spec.config.get("sequence_batching")
    return rules is not None and not rules.get("iterative_sequence")


def routes(spec: ModelSpec) -> list[str]:
    """Those of `modelport serve`."""
    name = quote(spec.name, safe="", errors="replace")
    found = [f"POST /v1{api.path}" for api in openai_apis(spec)]
    if spec.streams and not spec.payload:
        return [
            f"POST /v2/models/{name}/generate_stream",
            f"POST /endpoints/{name}/invocations-response-stream",
            "gRPC ModelStreamInfer",
        ]
    if not spec.streams:
        found += [f"POST /v2/models/{name}/infer", f"POST /v2/models/{name}/generate"]
        if keeps_sequences(spec) and not spec.payload:  # other routes carry no sequence's id
            return [*found, "gRPC ModelInfer", "gRPC ModelStreamInfer"]
        found += [f"POST /v1/models/{name}:predict"]
    found += [f"POST /endpoints/{name}/invocations", f"POST /predictions/{name}"]
    return [*found, *["gRPC ModelInfer"] * (not spec.streams), "gRPC ModelStreamInfer"]
