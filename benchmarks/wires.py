"""Send a workload's requests: one, to check its response, or all of them in a closed loop.

As in real traffic, the requests differ in their values and their length, and each has its own id.
"""

import contextlib
import http.client
import json
import random
import struct
import subprocess
import threading
import time
import uuid
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import grpc
import grpc_load
import numpy as np
import tritonclient.grpc as triton
from tritonclient.grpc.service_pb2 import ModelInferResponse

SCRIPT = """\
local requests, at = {}, 0
function init()
  local file = io.open("%s", "rb")
  for size in function() return file:read("*l") end do
    requests[#requests + 1] = file:read(tonumber(size))
  end
end
function request() at = at %% #requests + 1; return requests[at] end
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99),
        e.status + e.connect + e.read + e.write + e.timeout)
end
"""
_MAX_REQUESTS, _MAX_BYTES = 1024, 24 << 20  # of all that differ


class Sendable(Protocol):
    connections: int
    path: str

    def request(self, number: int) -> tuple[bytes, dict[str, str]]: ...


@dataclass(frozen=True)
class Result:
    rate: float
    p50_ms: float
    p99_ms: float

    @classmethod
    def of(cls, latencies: list[float], seconds: float) -> "Result":
        return cls(len(latencies) / seconds, *np.percentile(latencies, [50, 99]) * 1000)


class Http:
    """HTTP/1.1, with wrk for the load."""

    def __init__(self, workload: Sendable, port: int, folder: Path) -> None:
        self._workload, self._port, self._folder = workload, port, folder
        self.count = min(_MAX_REQUESTS, _MAX_BYTES // len(workload.request(0)[0]))

    def ask(self, number: int) -> Any:
        """Return the numbers in the response to one request."""
        status, reply = self.post(number)
        if status != 200:
            raise ConnectionError(reply)
        value = json.loads(reply)
        if isinstance(value, dict):
            value = value.get("predictions") or value["outputs"][0]["data"]
        return np.ravel(value)

    def post(self, number: int = 0) -> tuple[int, bytes]:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        ) as link:
            link.request("POST", self._workload.path, *self._workload.request(number))
            reply = link.getresponse()
            return reply.status, reply.read()

    def load(self, seconds: int) -> Result:
        flags = ["-t1", f"-c{self._workload.connections}", f"-d{seconds}s", "--timeout=30s"]
        command = ["wrk", *flags, f"-s{self._script}", f"http://127.0.0.1:{self._port}"]
        output = subprocess.check_output(command, text=True)
        rate, p50, p99, errors = map(float, output.splitlines()[-1].split())
        if errors:
            raise SystemExit(f"{errors:.0f} requests failed:\n{output}")
        return Result(rate, p50 / 1000, p99 / 1000)

    @cached_property
    def _script(self) -> Path:
        requests = self._folder / f"requests-{uuid.uuid4()}"
        with requests.open("wb") as file:
            for number in range(self.count):
                body, headers = self._workload.request(number)
                fields = {"Host": f"127.0.0.1:{self._port}", **headers, **_proxy_headers()}
                fields |= {"User-Agent": "wrk", "Accept": "*/*", "Content-Length": str(len(body))}
                lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
                head = f"POST {self._workload.path} HTTP/1.1\r\n{lines}\r\n".encode()
                file.write(b"%d\n%b%b" % (len(head) + len(body), head, body))
        (script := requests.with_suffix(".lua")).write_text(SCRIPT % requests)
        return script


class Grpc(Http):
    """gRPC, with `grpc_load` for the load."""

    def ask(self, number: int) -> Any:
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{self._port}", options) as channel:
            try:
                call = channel.unary_unary(grpc_load.METHOD)
                reply = call(self._workload.request(number)[0], timeout=60)
            except grpc.RpcError as error:
                raise ConnectionError(error) from None
        message = ModelInferResponse.FromString(reply)
        if not message.raw_output_contents:
            return message.outputs[0].contents.fp32_contents[:]
        return np.frombuffer(message.raw_output_contents[0], np.float32)

    def load(self, seconds: int) -> Result:
        return Result.of(*self._calls.run(self._workload.connections, seconds))

    @cached_property
    def _calls(self) -> grpc_load.Calls:
        messages = [self._workload.request(number)[0] for number in range(self.count)]
        metadata = [
            {"grpc-timeout": f"{random.randrange(29_000_000, 30_000_000)}u"}
            | {"x-request-id": str(uuid.uuid4())}
            for _ in messages
        ]
        framed = [struct.pack(">BI", 0, len(message)) + message for message in messages]
        return grpc_load.Calls(self._port, metadata, framed)


class TritonClient(Grpc):
    """Triton's own Python client, which keeps calls open on one channel. It checks each echo."""

    def load(self, seconds: int) -> Result:
        workload: Any = self._workload
        arrays = [workload.input(number) for number in range(self.count)]
        free, latencies, faults = threading.Semaphore(workload.connections), [], []

        def done(x: Any, began: float, result: Any, error: Any) -> None:
            latencies.append(time.perf_counter() - began)
            if error or not np.array_equal(result.as_numpy("y"), x):
                faults.append(error or "a wrong response")
            free.release()

        with triton.InferenceServerClient(f"127.0.0.1:{self._port}") as client:
            began, number = time.perf_counter(), 0
            while free.acquire() and (now := time.perf_counter()) < began + seconds:
                x, number = arrays[number % len(arrays)], number + 1
                inputs = [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
                options = {"request_id": str(number), "client_timeout": 30}
                client.async_infer("m", inputs, partial(done, x, now), **options)
            for _ in range(workload.connections - 1):
                free.acquire()
            took = time.perf_counter() - began
        if faults:
            raise SystemExit(f"{len(faults)} calls failed: {faults[0]}")
        return Result.of(latencies, took)


WIRES = {"json": Http, "binary": Http, "grpc": Grpc, "tritonclient": TritonClient}


def _proxy_headers() -> dict[str, str]:
    """What a load balancer adds."""
    return {
        "X-Request-Id": str(uuid.uuid4()),
        "X-Forwarded-For": f"192.0.2.{random.randrange(255)}",
    }
