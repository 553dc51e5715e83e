"""Start a server on loopback, check its answers, and put it under load."""

import contextlib
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from wires import Grpc, Http, Result
from workloads import Workload


class Server:
    def __init__(self, command: list[str], workload: Workload, folder: Path) -> None:
        self._folder = folder
        self._answer = workload.answer()
        workload.write_repository(folder / "models")
        with contextlib.ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            ports = [probe.getsockname()[1] for probe in probes]
        kind, port = (Grpc, ports[1]) if workload.wire == "grpc" else (Http, ports[0])
        self._wire = kind(workload, port, folder)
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

    def check(self) -> int:
        """Raise unless an answer is right. Returns its size."""
        reply, values = self._wire.ask()
        np.testing.assert_allclose(values, self._answer.ravel(), rtol=1e-3, atol=1e-4)
        return len(reply)

    def load(self, seconds: int) -> Result:
        """A closed loop. Any failed request, or a wrong answer afterwards, ends the run."""
        result = self._wire.load(seconds, self.check())
        self.check()
        return result


def memory_mb(server: psutil.Process) -> float:
    """Proportional set size of all its processes, so shared pages count once."""
    total = 0
    for process in [server, *server.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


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
