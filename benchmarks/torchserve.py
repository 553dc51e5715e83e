"""Measure modelport beside TorchServe, on the same archives. See docs/performance.md."""

import argparse
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from peers import QUIET
from PIL import Image
from rounds import in_turns, report
from servers import free_ports, memory_mb, process
from wires import Http, Result

ECHO = """\
def handle(data, context):
    return data and [row["body"] for row in data]
"""
RESNET = """\
from torchvision.models import resnet

class Net(resnet.ResNet):
    def __init__(self):
        super().__init__(resnet.BasicBlock, [2, 2, 2, 2])
"""


@dataclass(frozen=True)
class Load:
    """`batch` and `workers` are the best settings known for TorchServe; both servers get them."""

    model: str  # echo or resnet
    connections: int
    batch: int
    workers: int = 1
    path = "/predictions/m"

    @cache  # noqa: B019 - a few loads live as long as the program
    def request(self, number: int) -> tuple[bytes, dict[str, str]]:
        random = np.random.default_rng(number)
        if self.model == "echo":
            return json.dumps(random.random(16).tolist()).encode(), {
                "Content-Type": "application/json"
            }
        file = io.BytesIO()
        coarse = Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(file, "JPEG")
        return file.getvalue(), {"Content-Type": "image/jpeg"}

    def pack(self, folder: Path) -> None:
        flags = ["--handler=echo.py"]
        (folder / "echo.py").write_text(ECHO)
        if self.model == "resnet":
            import torch
            from huggingface_hub import hf_hub_download
            from safetensors.torch import load_file

            weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
            torch.save(weights, folder / "net.pth")
            (folder / "net.py").write_text(RESNET)
            flags = [
                "--handler=image_classifier",
                "--model-file=net.py",
                "--serialized-file=net.pth",
            ]
        config = {"minWorkers": self.workers, "maxWorkers": self.workers, "batchSize": self.batch}
        (folder / "config.yaml").write_text(json.dumps(config | {"maxBatchDelay": 1}))
        flags += ["--model-name=m", "--version=1.0", "--config-file=config.yaml"]
        archiver = [sys.executable, "-Wignore", "-m", "model_archiver.model_packaging"]
        subprocess.run([*archiver, *flags], cwd=folder, check=True)


LOADS = {
    "echo": Load("echo", 64, 32),
    "echo-unbatched": Load("echo", 64, 1),
    "echo-c1": Load("echo", 1, 1),
    "resnet": Load("resnet", 8, 1, 2),
}


class Running:
    def __init__(self, wire: Http) -> None:
        self._wire = wire
        self.start_seconds = self.memory = 0.0

    def fetch_response(self) -> bytes:
        status, reply = self._wire.post()
        if status != 200:
            raise ConnectionError(reply)
        return reply

    def load(self, seconds: int, expected: bytes) -> Result:
        result = self._wire.load(seconds)
        if self.fetch_response() != expected:
            raise SystemExit("the servers' responses differ")
        return result


@contextlib.contextmanager
def running(environment: Path, command: str, load: Load, store: Path) -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as name:
        folder, ports = Path(name), free_ports(5)
        lines = [
            f"{api}_address=http://127.0.0.1:{port}"
            for api, port in zip(("inference", "management", "metrics"), ports, strict=False)
        ]
        lines += [f"grpc_inference_port={ports[3]}", f"grpc_management_port={ports[4]}"]
        lines += ["metrics_mode=prometheus", "disable_system_metrics=true"]
        (folder / "config.properties").write_text("\n".join(lines))
        (folder / "log4j2.xml").write_text(QUIET)
        flags = "--start --foreground --ncs --disable-token-auth --ts-config=config.properties"
        flags += " --log-config=log4j2.xml --models m.mar"
        variables = {
            "PATH": f"{environment}/bin:{os.environ['PATH']}",
            "TMPDIR": name,
            "TEMP": name,
        }
        server = Running(Http(load, ports[0], folder))
        words = [*command.split(), f"--model-store={store}", *flags.split()]
        with process(words, folder, variables, server.fetch_response) as (
            started,
            server.start_seconds,
        ):
            time.sleep(1)
            server.memory = memory_mb(started)
            yield server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="see install_torchserve.sh")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(LOADS)}; all by default")
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.names) - set(LOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    if not shutil.which("wrk"):
        parser.error("wrk is not installed; see docs/performance.md")
    for name in args.names or LOADS:
        with tempfile.TemporaryDirectory() as store:
            LOADS[name].pack(Path(store))
            start = partial(
                running, args.environment.absolute(), load=LOADS[name], store=Path(store)
            )
            ours, theirs = partial(start, "modelport torchserve"), partial(start, "torchserve")
            with ours() as one, theirs() as other:
                expected = other.fetch_response()
                one.load(2, expected)
                other.load(20, expected)  # the JVM compiles as it goes
                loads = (partial(each.load, args.seconds, expected) for each in (one, other))
                pairs = in_turns(*loads, args.rounds)
            report(name, "requests/s", [(a.rate, b.rate) for a, b in pairs], "TorchServe")
            report(name, "p99 ms", [(a.p99_ms, b.p99_ms) for a, b in pairs], "TorchServe")
            if name in ("echo", "resnet"):
                starts = in_turns(partial(footprint, ours), partial(footprint, theirs), args.rounds)
                for at, unit in enumerate(("start s", "idle MB")):
                    report(name, unit, [(a[at], b[at]) for a, b in starts], "TorchServe")


def footprint(start: partial[contextlib.AbstractContextManager[Running]]) -> tuple[float, float]:
    with start() as server:
        return server.start_seconds, server.memory


if __name__ == "__main__":
    main()
