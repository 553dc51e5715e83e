"""What the server prints when it is ready: its models, its address, and a request to try."""

import json
import math
import shlex
from collections.abc import Collection

from modelport.codecs import model_routes, openai
from modelport.core.errors import clip
from modelport.core.spec import ModelSpec, TensorSpec
from modelport.engine.engine import Engine
from modelport.server.ports import Ports, reachable
from modelport.system import terminal

_MAX_ELEMENTS = 64  # a longer example is no help on a terminal


def progress(engine: Engine, names: Collection[str]) -> str:
    left = [n for n in names if not (engine.serving(n, None) or engine.failure(n))]
    return f"{len(names) - len(left)} of {len(names)} loaded; waiting for {', '.join(left[:20])}"


def text(engine: Engine, ports: Ports, addresses: dict[str, str], console: bool) -> str:
    secure = [name for name, port in ports.bound.items() if port.tls]
    specs = [spec for spec, _ in engine.statistics()]
    waiting = list(engine.on_demand.sources) if engine.on_demand else []
    scheme = "https://" if {"http", "sagemaker"} & {*secure} else "http://"
    one_port = addresses.get("metrics") == addresses.get("http")
    forms = {
        "http": scheme + "{}",
        "sagemaker": ("SageMaker: " if "http" in addresses else "") + scheme + "{}",
        "grpc": "gRPC: {}",
        "metrics": f"metrics: {scheme if one_port else 'http://'}{{}}/metrics",
    }
    addresses = {name: addresses[name] for name in forms if name in addresses}
    first, *others = (forms[name].format(address) for name, address in addresses.items())
    lines = [f"modelport is serving on {first}" + (f" ({', '.join(others)})" if others else "")]
    if all(listener.loopback for listener in ports.listeners.values()):
        lines.append("Only this machine can reach it; --http-address 0.0.0.0 opens every port.")
    lines += [f"  {line}" for line in _models(engine)]
    if waiting:
        lines.append(f"  On demand ({len(waiting)}): {clip(', '.join(waiting))}")
    address = reachable(next(iter(addresses.values())))
    url, names = scheme + address, [*(spec.name for spec in specs), *waiting]
    if "http" in addresses:
        examples = (line for spec in specs if (line := _example(spec, url)))
        fallback = url + model_routes.path_of(names[0]) if names else f"{url}/v2"
        example = next(examples, f"curl {shlex.quote(fallback)}")
    elif "sagemaker" in addresses:
        example = f"curl -i {shlex.quote(f'{url}/ping')}"
    else:
        example = f"grpcurl {'' if secure else '-plaintext '}{shlex.quote(address)} list"
    if console and "http" in addresses:
        lines.append(f"The console is at {url}/ui")
    return "\n".join([*lines, "Try it:", f"  {example}"])


def _models(engine: Engine) -> list[str]:
    rows = []
    for (name, version, state, reason), model in engine.states():
        platform = workers = "-"
        if model is not None:
            platform = model.spec.platform
            workers = str(model.size or "-")
        if state is not None:
            detail = reason and (engine.full_failure(name) or reason)
            shown = version and engine.version_name(name, version)
            rows.append([name, shown or "-", platform, workers, terminal.state(state, detail)])
    return terminal.table(["Model", "Version", "Kind", "Workers", "State"], rows) if rows else []


def _example(spec: ModelSpec, url: str) -> str | None:
    for api in model_routes.openai_apis(spec):
        body = json.dumps({"model": spec.name, **api.example_body("Hello")})
        return f"curl {shlex.quote(f'{url}/v1{api.path}')} -d {shlex.quote(body)}"
    if openai.TRANSCRIPTIONS.field in spec.traits.openai:
        target = shlex.quote(f"{url}/v1{openai.TRANSCRIPTIONS.path}")
        return (
            f"curl {target} --form-string {shlex.quote(f'model={spec.name}')} -F file=@speech.wav"
        )
    if spec.payload:
        path = model_routes.path_of(spec.name, "/endpoints" if spec.inputs else "/predictions")
        target = shlex.quote(f"{url}{path}/invocations" if spec.inputs else url + path)
        return f"curl {target} -H 'Content-Type: application/json' -d @request.json"
    if spec.inputs is None or "sequence_batching" in spec.config:
        return None
    required = [tensor for tensor in spec.inputs.values() if not tensor.optional]
    shapes = [spec.shape_of(tensor) for tensor in required]
    if any(t.datatype is None for t in required) or None in shapes:
        return None
    sizes = [[abs(size) for size in shape or ()] for shape in shapes]
    if sum(map(math.prod, sizes)) > _MAX_ELEMENTS:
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
        action = "generate_stream"
        body = json.dumps({item["name"]: item["data"] for item in inputs})
    target = f"{url}{model_routes.path_of(spec.name)}/{action}"
    return f"curl {shlex.quote(target)} -d {shlex.quote(body)}"


def _element(tensor: TensorSpec) -> object:
    return {"BYTES": "hello world", "BOOL": True}.get(tensor.datatype or "", 1)
