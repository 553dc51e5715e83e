"""Start a server on loopback, check its responses, and put it under load."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
from wires import WIRES, Result
from workloads import Workload


class Server:
    process: psutil.Popen
    start_seconds: float

    def __init__(self, workload: Workload, ports: list[int], folder: Path) -> None:
        """The first port is for HTTP, and the second for gRPC."""
        self._ports, self._folder = ports, folder
        self._wire = WIRES[workload.wire](workload, ports[workload.is_grpc], folder)
        self._expected = {number: workload.expected_output(number) for number in (0, 3)}

    def asked(self, workload: Workload) -> "Server":
        """The same server, with another load on the same model."""
        return Server(workload, self._ports, self._folder)

    def check(self, number: int = 0) -> None:
        """Raise unless the response to a request is right."""
        values, expected = self._wire.ask(number), self._expected[number].ravel()
        np.testing.assert_allclose(values, expected, rtol=1e-3, atol=1e-4)

    def load(self, seconds: int) -> Result:
        """A closed loop. Any failed request, or a wrong response afterwards, ends the run."""
        result = self._wire.load(seconds)
        self.check(3)
        return result


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def memory_mb(server: psutil.Process) -> float:
    """Proportional set size of all its processes, so shared pages count once."""
    total = 0
    for each in [server, *server.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += each.memory_full_info().pss
    return total / 2**20


@contextlib.contextmanager
def process(
    command: list[str], folder: Path, variables: dict[str, str], check: Callable[[], object]
) -> Iterator[tuple[psutil.Popen, float]]:
    """Also gives the seconds from its launch until `check` first raised no OSError."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | variables
    launched = time.monotonic()
    with (folder / "log").open("w") as log:
        started = psutil.Popen(
            command, cwd=folder, stdout=log, stderr=log, env=environment, start_new_session=True
        )
    try:
        while True:
            with contextlib.suppress(OSError):
                check()
                break
            if started.poll() is not None or time.monotonic() > launched + 120:
                raise SystemExit(f"the server did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.01)
        yield started, time.monotonic() - launched
    finally:
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            everyone = [started, *started.children(recursive=True)]
            os.killpg(started.pid, signal.SIGTERM)
            for left in psutil.wait_procs(everyone, 3)[1]:
                left.kill()
