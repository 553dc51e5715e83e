"""Start a server on loopback, check its answers, and put it under load."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from workloads import Workload

PATH = "/v2/models/m/infer"
SCRIPT = """\
wrk.method = "POST"
wrk.body = io.open("body", "rb"):read("*a")
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99),
        e.status + e.connect + e.read + e.write + e.timeout)
end
"""


@dataclass(frozen=True)
class Result:
    rate: float
    p50_ms: float
    p99_ms: float


class Server:
    def __init__(self, command: list[str], workload: Workload, folder: Path) -> None:
        self._workload = workload
        self._folder = folder
        self._body, self._headers = workload.request()
        self._answer = workload.answer()
        workload.write_repository(folder / "models")
        (folder / "body").write_bytes(self._body)
        (folder / "post.lua").write_text(SCRIPT)
        with contextlib.ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            ports = [probe.getsockname()[1] for probe in probes]
        self._port = ports[0]
        flags = [f"--model-repository={folder / 'models'}"]
        for name, port in zip(("http", "grpc", "metrics"), ports, strict=True):
            flags += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._launched = time.monotonic()
        self.start_seconds = 0.0
        with (folder / "log").open("w") as log:
            self.process = psutil.Popen(
                [*command, *flags], stdout=log, stderr=log, env=environment, start_new_session=True
            )

    def wait(self) -> None:
        """Until the first right answer."""
        while True:
            with contextlib.suppress(OSError):
                self.check()
                self.start_seconds = time.monotonic() - self._launched
                return
            if self.process.poll() is not None or time.monotonic() > self._launched + 120:
                raise SystemExit(f"the server did not start:\n{(self._folder / 'log').read_text()}")
            time.sleep(0.01)

    def check(self) -> None:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        ) as link:
            link.request("POST", PATH, self._body, self._headers)
            reply = json.loads(link.getresponse().read())
        np.testing.assert_allclose(
            reply["outputs"][0]["data"], self._answer.ravel(), rtol=1e-3, atol=1e-4
        )

    def load(self, seconds: int) -> Result:
        """A closed loop. Any failed request, or a wrong answer afterwards, ends the run."""
        command = [
            "wrk",
            "-t1",
            f"-c{self._workload.connections}",
            f"-d{seconds}s",
            "--timeout=30s",
            "-spost.lua",
        ]
        command += [f"-H{name}: {value}" for name, value in self._headers.items()]
        output = subprocess.check_output(
            [*command, f"http://127.0.0.1:{self._port}{PATH}"], cwd=self._folder, text=True
        )
        rate, p50, p99, errors = map(float, output.splitlines()[-1].split())
        if errors:
            raise SystemExit(f"{errors:.0f} requests failed:\n{output}")
        self.check()
        return Result(rate, p50 / 1000, p99 / 1000)

    def memory_mb(self) -> float:
        """Proportional set size of all its processes, so shared pages count once."""
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in processes) / 2**20


@contextlib.contextmanager
def running(command: list[str], workload: Workload) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(command, workload, Path(folder))
        try:
            server.wait()
            yield server
        finally:
            server.process.terminate()
            try:
                server.process.wait(40)
            except psutil.TimeoutExpired:
                os.killpg(server.process.pid, signal.SIGKILL)
