"""What ten times the input costs, and how long it holds small requests. See docs/reliability.md."""

import asyncio
import gzip
import io
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import uvloop
from clients import MODELPORT, Http, Running, python_model, serving, v2_body

IMAGE = 3 * 224 * 224
SOURCE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        firsts = [request.inputs()[0].as_numpy()[:, :1] for request in requests]
        return [pb.InferenceResponse([pb.Tensor("Y", first.copy())]) for first in firsts]
"""
MODELS = {
    **python_model("small", "FP32", "max_batch_size: 1", SOURCE),
    **python_model("numbers", "FP32", "max_batch_size: 1", SOURCE),
    **python_model("texts", "STRING", "max_batch_size: 1", SOURCE),
}
V2, PLAIN = "/v2/models/numbers/infer", "/endpoints/numbers/invocations"
Sent = tuple[str, bytes, dict[str, object]]


def numbers(times: int) -> np.ndarray:
    return np.random.default_rng(0).random(times * IMAGE).round(6)


def binary(times: int) -> Sent:
    data = numbers(times).astype(np.float32)
    tensor = {"name": "X", "datatype": "FP32", "shape": [1, data.size]}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": data.nbytes}}]})
    return V2, head.encode() + data.tobytes(), {"Inference-Header-Content-Length": len(head)}


def npy(times: int) -> Sent:
    np.save(file := io.BytesIO(), numbers(times)[None].astype(np.float32))
    return PLAIN, file.getvalue(), {"Content-Type": "application/x-npy"}


def rows(times: int) -> bytes:
    return json.dumps([numbers(times).tolist()]).encode()


def form(times: int) -> Sent:
    part = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    body = b"".join(part % (b"p%d" % n, b"x") for n in range(times * 99))
    body += part % (b"data", b"[[1]]") + b"--b--\r\n"
    return "/predictions/numbers", body, {"Content-Type": "multipart/form-data; boundary=b"}


KINDS: dict[str, Callable[[int], Sent]] = {
    "v2, binary": binary,
    "v2, JSON": lambda n: (V2, v2_body("FP32", numbers(n).tolist()), {}),
    "v2, JSON in gzip": lambda n: (
        V2,
        gzip.compress(v2_body("FP32", numbers(n).tolist()), 1),
        {"Content-Encoding": "gzip"},
    ),
    "v2, strings": lambda n: (
        "/v2/models/texts/infer",
        v2_body("BYTES", [f"word {i}" for i in range(n * 10_000)]),
        {},
    ),
    "KServe v1": lambda n: ("/v1/models/numbers:predict", b'{"instances":%s}' % rows(n), {}),
    "SageMaker, CSV": lambda n: (PLAIN, rows(n)[2:-2], {"Content-Type": "text/csv"}),
    "SageMaker, NPY": npy,
    "TorchServe, a form": form,
}


def peak_mb(server: Running) -> float:
    """The sum of each process's highest resident size."""
    everyone = [server.process, *server.process.children(recursive=True)]
    statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in everyone]
    return sum(int(text.partition("VmHWM:")[2].split()[0]) for text in statuses) / 1024


async def measure(server: Running, sent: Sent) -> str:
    large, small, tiny = Http(server.http), Http(server.http), v2_body("FP32", [1])

    async def timed(client: Http, *request: object) -> float:
        began = time.monotonic()
        reply = await client.post(*request)
        if reply.status != 200:
            raise SystemExit(str(reply))
        return 1000 * (time.monotonic() - began)

    async def stall() -> float:
        call, waits = asyncio.create_task(timed(large, *sent)), []
        while not call.done():
            waits.append(await timed(small, "/v2/models/small/infer", tiny))
        return max(waits)

    before = peak_mb(server)
    took = statistics.median([await timed(large, *sent) for _ in range(7)])
    grown = peak_mb(server) - before
    reading = statistics.median([await timed_reading(large, sent) for _ in range(7)])
    held = statistics.median([await stall() for _ in range(7)])
    return (
        f"{len(sent[1]) / 1e6:.2f} MB takes {took:.1f} ms and {grown:.0f} MB; "
        f"reading it {reading:.1f} ms; a small request waits {held:.1f} ms at the most"
    )


async def timed_reading(client: Http, sent: Sent) -> float:
    """A path that does not exist gets its response as soon as its body is in."""
    began = time.monotonic()
    await client.post("/nowhere", sent[1])
    return 1000 * (time.monotonic() - began)


def main() -> None:
    for name, build in KINDS.items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        for times in (1, 10):
            with serving(MODELPORT, MODELS) as server:
                print(f"{name}, {times}x: {uvloop.run(measure(server, build(times)))}", flush=True)


if __name__ == "__main__":
    main()
