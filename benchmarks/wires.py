"""Send a workload's request: once, to check the response, or in a closed loop."""

import contextlib
import http.client
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import grpc
import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferResponse

METHOD = "/inference.GRPCInferenceService/ModelInfer"
SCRIPT = """\
wrk.method = "POST"
wrk.body = io.open("body", "rb"):read("*a")
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99),
        e.status + e.connect + e.read + e.write + e.timeout)
end
"""


class Sendable(Protocol):
    connections: int
    path: str

    def request(self) -> tuple[bytes, dict[str, str]]: ...


@dataclass(frozen=True)
class Result:
    rate: float
    p50_ms: float
    p99_ms: float


class Http:
    program = "wrk"

    def __init__(self, workload: Sendable, port: int, folder: Path) -> None:
        self._workload, self._port, self._folder = workload, port, folder
        self._body, self._headers = workload.request()

    def ask(self) -> tuple[bytes, Any]:
        status, reply = self.post()
        if status != 200:
            raise ConnectionError(reply)
        value = json.loads(reply)
        if isinstance(value, dict):
            value = value.get("predictions") or value["outputs"][0]["data"]
        return reply, np.ravel(value)

    def post(self) -> tuple[int, bytes]:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        ) as link:
            link.request("POST", self._workload.path, self._body, self._headers)
            reply = link.getresponse()
            return reply.status, reply.read()

    def load(self, seconds: int, reply_size: int) -> Result:
        (self._folder / "post.lua").write_text(SCRIPT)
        output = self._run(
            self._body, self._workload.path, "-t1", f"-d{seconds}s", "--timeout=30s", "-spost.lua"
        )
        rate, p50, p99, errors = map(float, output.splitlines()[-1].split())
        if errors:
            raise SystemExit(f"{errors:.0f} requests failed:\n{output}")
        return Result(rate, p50 / 1000, p99 / 1000)

    def _run(self, body: bytes, path: str, *flags: str) -> str:
        (self._folder / "body").write_bytes(body)
        headers = [f"-H{name}: {value}" for name, value in self._headers.items()]
        command = [self.program, f"-c{self._workload.connections}", *flags, *headers]
        url = f"http://127.0.0.1:{self._port}{path}"
        return subprocess.check_output([*command, url], cwd=self._folder, text=True)


class Grpc(Http):
    program = "h2load"

    def ask(self) -> tuple[bytes, Any]:
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{self._port}", options) as channel:
            try:
                reply = channel.unary_unary(METHOD)(self._body, timeout=60)
            except grpc.RpcError as error:
                raise ConnectionError(error) from None
        message = ModelInferResponse.FromString(reply)
        if not message.raw_output_contents:
            return reply, message.outputs[0].contents.fp32_contents[:]
        return reply, np.frombuffer(message.raw_output_contents[0], np.float32)

    def load(self, seconds: int, reply_size: int) -> Result:
        """A failed call is status 200 too, so responses are counted by their bytes."""
        log = self._folder / "h2load.log"
        log.write_text("")
        framed = b"\0" + len(self._body).to_bytes(4) + self._body
        output = self._run(framed, METHOD, "-m1", f"-D{seconds}", "-dbody", f"--log-file={log}")
        done, size = (int(re.findall(p, output)[0]) for p in (r"(\d+) done", r"\((\d+)\) data"))
        if size < done * (reply_size + 5):
            raise SystemExit(f"requests failed:\n{output}")
        micros = [int(line.split()[2]) for line in log.read_text().splitlines()]
        p50, p99 = np.percentile(micros, [50, 99]) / 1000
        return Result(done / seconds, p50, p99)
