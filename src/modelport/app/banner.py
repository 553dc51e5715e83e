"""What the server prints when it is ready: its models, its address, and a request to try."""

import json
import math
import re
import shlex
from urllib.parse import quote

from modelport.core.spec import ModelSpec, TensorSpec

_MOST_ELEMENTS = 64  # a longer example is no help on a terminal


def banner(specs: list[ModelSpec], addresses: dict[str, str], loopback: bool) -> str:
    forms = {"http": "http://{}", "grpc": "gRPC: {}", "metrics": "metrics: http://{}/metrics"}
    first, *others = (forms[name].format(address) for name, address in addresses.items())
    lines = [f"modelport is serving on {first}" + (f" ({', '.join(others)})" if others else "")]
    if loopback:
        lines.append("Only this machine can reach it; --http-address 0.0.0.0 opens every port.")
    width = max((len(spec.name) for spec in specs), default=0)
    lines += [f"  {spec.name:{width}}  version {spec.version}  {spec.platform}" for spec in specs]
    address = re.sub(r"^0\.0\.0\.0:", "127.0.0.1:", next(iter(addresses.values())))
    address = address.replace("[::]:", "[::1]:")
    if "http" not in addresses:
        return "\n".join([*lines, "Try it:", f"  grpcurl -plaintext {shlex.quote(address)} list"])
    url = f"http://{address}"
    examples = (line for spec in specs if (line := _example(spec, url)))
    fallback = _model_url(specs[0], url) if specs else f"{url}/v2"
    return "\n".join([*lines, "Try it:", "  " + next(examples, f"curl {shlex.quote(fallback)}")])


def _model_url(spec: ModelSpec, url: str) -> str:
    return f"{url}/v2/models/{quote(spec.name, safe='', errors='replace')}"


def _example(spec: ModelSpec, url: str) -> str | None:
    if spec.inputs is None or "sequence_batching" in spec.config:
        return None
    required = [tensor for tensor in spec.inputs.values() if not tensor.optional]
    shapes = [spec.shape_of(tensor) for tensor in required]
    if any(t.datatype is None for t in required) or None in shapes:
        return None
    sizes = [[abs(size) for size in shape or ()] for shape in shapes]
    if sum(map(math.prod, sizes)) > _MOST_ELEMENTS:
        return None
    inputs = [
        {
            "name": t.name,
            "datatype": t.datatype,
            "shape": shape,
            "data": [_element(t)] * math.prod(shape),
        }
        for t, shape in zip(required, sizes, strict=True)
    ]
    action, body = "infer", json.dumps({"inputs": inputs})
    if spec.streams:
        action, body = (
            "generate_stream",
            json.dumps({item["name"]: item["data"] for item in inputs}),
        )
    return f"curl {shlex.quote(f'{_model_url(spec, url)}/{action}')} -d {shlex.quote(body)}"


def _element(tensor: TensorSpec) -> object:
    return {"BYTES": "hello world", "BOOL": True}.get(tensor.datatype or "", 1)
