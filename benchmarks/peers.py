"""Each server that we compare, with its best known settings and the way to start it."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from servers import Server, free_ports, process
from workloads import APPS, WORKLOADS, Workload

# TorchServe is far quicker without its lines for each request.
QUIET = """\
<Configuration><Appenders><Console name="out"/></Appenders>
<Loggers><Root level="error"><AppenderRef ref="out"/></Root></Loggers></Configuration>
"""


@dataclass(frozen=True)
class Place:
    peers: Path  # see install_peers.sh
    folder: Path
    ports: list[int]  # for HTTP, for gRPC, and spare ones
    workload: Workload

    def python(self, peer: str) -> list[str]:
        return [f"{self.peers}/{peer}/bin/python", f"{APPS}/for_{peer}.py"]

    def addresses(self) -> list[str]:
        pairs = zip(("http", "grpc", "metrics"), self.ports, strict=False)
        return [
            f"--{d}-{flag}" for d, port in pairs for flag in ("address=127.0.0.1", f"port={port}")
        ]


class Peer(NamedTuple):
    command: Callable[[Place], list[str]]
    wires: Sequence[str] = ("json", "binary", "grpc", "tritonclient")
    best: dict[str, tuple[int, int]] | None = None  # batch and instances, where not Triton's
    path: str = ""  # if it has no protocol for tensors
    warm_seconds: int = 1


def modelport(place: Place) -> list[str]:
    place.workload.write_repository(place.folder / "models", native=True)
    return [sys.executable, "-m", "modelport", "serve", "models", *place.addresses()]


def triton(place: Place) -> list[str]:
    place.workload.write_repository(place.folder / "models")
    return [
        f"{place.peers}/tritonserver",
        f"--model-store={place.folder}/models",
        *place.addresses(),
    ]


def mosec(place: Place) -> list[str]:
    flags = f"--address 127.0.0.1 --port {place.ports[0]} --timeout 30000 --log-level error"
    return [*place.python("mosec"), *flags.split()]


def mlserver(place: Place) -> list[str]:
    """It is quickest with the model in its own process."""
    ports = dict(zip(("http_port", "grpc_port", "metrics_port"), place.ports, strict=False))
    settings = {"host": "127.0.0.1", "debug": False, "metrics_endpoint": None, **ports}
    model = {"name": "m", "implementation": "for_mlserver.Model"}
    settings |= {"gzip_enabled": False, "parallel_workers": 0}
    (place.folder / "settings.json").write_text(json.dumps(settings))
    (place.folder / "model-settings.json").write_text(json.dumps(model))
    return [f"{place.peers}/mlserver/bin/mlserver", "start", "."]


def kserve(place: Place) -> list[str]:
    """It binds every address, which is why the benchmark has a network namespace."""
    flags = f"--http_port {place.ports[0]} --grpc_port {place.ports[1]}"
    flags += " --enable_latency_logging false --configure_logging false"
    return [*place.python("kserve"), *flags.split()]


def torchserve(place: Place) -> list[str]:
    workload, ports = place.workload, place.ports
    workers = {"minWorkers": workload.instances, "maxWorkers": workload.instances}
    model = {"modelName": "m", "modelVersion": "1", "handler": "h.py", "configFile": "c.yaml"}
    with zipfile.ZipFile(place.folder / "m.mar", "w") as archive:
        archive.write(APPS / "for_torchserve.py", "h.py")
        archive.write(APPS / "compute.py", "compute.py")
        batching = {"batchSize": workload.batch, "maxBatchDelay": 1}
        archive.writestr("c.yaml", json.dumps(workers | batching))
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
    doors = zip(("inference", "management", "metrics"), ports, strict=False)
    lines = [f"{door}_address=http://127.0.0.1:{port}" for door, port in doors]
    lines += [f"grpc_inference_port={ports[3]}", f"grpc_management_port={ports[4]}"]
    (place.folder / "config.properties").write_text(
        "\n".join([*lines, "disable_system_metrics=true"])
    )
    (place.folder / "log4j2.xml").write_text(QUIET)
    flags = "--start --foreground --ncs --disable-token-auth --ts-config=config.properties"
    flags += " --log-config=log4j2.xml --model-store=. --models m.mar"
    path = f"PATH={place.peers}/torchserve/bin:{os.environ['PATH']}"
    return ["env", path, "torchserve", *flags.split()]


_PLAIN = {"w3-binary": (1, 2), "w3-json": (1, 2), "w4": (16, 2), "w5": (8, 2)}
_HTTP = ("json", "binary")
OURS = Peer(modelport, best={"w2": (32, 1), "w4": (32, 1)})
PEERS = {
    "Triton": Peer(triton),
    "mosec": Peer(mosec, _HTTP, _PLAIN, "/inference"),
    "TorchServe": Peer(torchserve, _HTTP, _PLAIN, "/predictions/m", warm_seconds=12),
    "LitServe": Peer(lambda place: place.python("litserve"), _HTTP, _PLAIN, "/predict"),
    "MLServer": Peer(mlserver, ("json", "grpc")),
    "KServe": Peer(kserve, ("json", "binary", "grpc")),
}


def at_its_best(peer: Peer, name: str) -> Workload:
    workload = WORKLOADS[name]
    batch, instances = (peer.best or {}).get(name, (workload.batch, workload.instances))
    workload = replace(workload, batch=batch, instances=instances)
    return replace(workload, path=peer.path, form="plain") if peer.path else workload


@contextlib.contextmanager
def running(peer: Peer, workload: Workload, peers: Path = Path(), *flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as name:
        place = Place(peers, Path(name), free_ports(5), workload)
        x, onnx = workload.input(), workload.onnx() and f"{name}/m.onnx"
        if onnx:
            Path(onnx).write_bytes(workload.onnx())
        settings = {
            "onnx": onnx or "",
            "shape": x.shape,
            "dtype": str(x.dtype),
            "port": place.ports[0],
        }
        for file in ("compute.py", "for_mlserver.py"):
            shutil.copy(APPS / file, name)
        variables = {"WORKLOAD": json.dumps(asdict(workload) | settings), "PYTHONPATH": name}
        variables |= {"TMPDIR": name, "TEMP": name}
        server = Server(workload, place.ports, place.folder)
        with process([*peer.command(place), *flags], place.folder, variables, server.check) as up:
            server.process, server.start_seconds = up
            yield server
