"""Every dialect at once, while workers are killed and models reloaded. See docs/reliability.md."""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import statistics
import time
from collections import Counter

import psutil
import uvloop
from clients import INFER, MODELPORT, Grpc, Http, Reply, Running, python_model, serving, v2_body
from servers import memory_mb
from tritonclient.grpc.service_pb2 import ModelInferRequest

CLIENTS, TIMEOUT, PARTS = 48, 30, 3
MIN_RATE, MAX_GROWTH = 1_000_000 / 600, 1.1
PREDICTIONS = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
JSON = {"Content-Type": "application/json"}
TWO = "instance_group { count: 2 kind: KIND_CPU }"
TRITON = """
import numpy as np
import triton_python_backend_utils as pb

def response(request):
    text = request.inputs()[0].as_numpy().item()
    return pb.InferenceResponse([pb.Tensor("Y", np.array([[b"<%s>" % text]], object))])

class TritonPythonModel:
    def execute(self, requests):
"""
BATCHED = TRITON + "        return [response(request) for request in requests]\n"
STREAMED = f"""{TRITON}
        for request in requests:
            sender = request.get_response_sender()
            for _ in range({PARTS}):
                sender.send(response(request))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
CHAT = """
class Model:
    def predict(self, messages: list[dict]) -> str:
        return f"<{messages[-1]['content']}>"
"""
SOURCES = {"m": "m/1/model.py", "parts": "parts/1/model.py", "chat": "../chat.py"}
MODELS = {
    **python_model("m", "STRING", f"max_batch_size: 32 dynamic_batching {{}} {TWO}", BATCHED),
    **python_model(
        "parts",
        "STRING",
        "max_batch_size: 1 model_transaction_policy { decoupled: true }",
        STREAMED,
    ),
    "../chat.py": CHAT,
}


def field(number: int, content: bytes) -> bytes:
    """Of a protobuf message, and shorter than 128 bytes."""
    return bytes([number << 3 | 2, len(content)]) + content


class Soak:
    def __init__(self, server: Running, grpc: Grpc) -> None:
        self.server, self.http, self.grpc = server, Http(server.http), grpc
        self.chance, self.tags = random.Random(0), itertools.count()
        self.responses: Counter[str] = Counter()
        self.events: Counter[str] = Counter()
        self.samples: list[tuple[float, float, int]] = []

    async def ask(self, dialect: str, tag: str) -> Reply:
        rows = json.dumps([[tag]]).encode()
        match dialect:
            case "v2":
                return await self.http.post("/v2/models/m/infer", v2_body("BYTES", [tag]))
            case "v2 gRPC":
                contents = {"bytes_contents": [tag.encode()]}
                tensor = {"name": "X", "datatype": "BYTES", "shape": [1, 1], "contents": contents}
                message = ModelInferRequest(model_name="m", inputs=[tensor])
                return await self.grpc.call(INFER, message.SerializeToString())
            case "stream":
                body = json.dumps({"X": tag}).encode()
                return await self.http.post("/v2/models/parts/generate_stream", body)
            case "KServe v1":
                return await self.http.post("/v1/models/m:predict", b'{"instances":%s}' % rows)
            case "SageMaker":
                return await self.http.post("/endpoints/m/invocations", rows, JSON)
            case "TorchServe":
                return await self.http.post("/predictions/m", rows, JSON)
            case "TorchServe gRPC":
                part = field(1, b"data") + field(2, rows)
                return await self.grpc.call(PREDICTIONS, field(1, b"m") + field(3, part))
        chat = {"model": "chat", "messages": [{"role": "user", "content": tag}]}
        return await self.http.post("/v1/chat/completions", json.dumps(chat).encode(), JSON)

    async def call(self, dialect: str) -> None:
        while True:
            tag, leaves = f"t{next(self.tags)}", self.chance.random() < 0.002
            try:
                async with asyncio.timeout(0.002 if leaves else TIMEOUT):
                    reply = await self.ask(dialect, tag)
            except TimeoutError:
                if not leaves:
                    raise SystemExit(f"{dialect}: no response to {tag}") from None
                self.events["clients left"] += 1
                continue
            tags = re.findall(rb"<(t[0-9]+)>", reply.body)
            if reply.status == 200 and tags == [tag.encode()] * (
                PARTS if dialect == "stream" else 1
            ):
                self.responses[dialect] += 1
            elif dialect == "stream" and set(tags) == {tag.encode()} and b"died" in reply.body:
                self.events["streams that had begun ended with an error"] += 1
            else:
                raise SystemExit(f"{dialect}: a wrong response to {tag}: {reply}")

    async def disturb(self) -> None:
        while True:
            await asyncio.sleep(self.chance.uniform(0.5, 2))
            if self.chance.random() < 0.6:
                with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                    self.chance.choice(self.server.process.children(recursive=True)).kill()
                    self.events["processes killed"] += 1
                continue
            name = self.chance.choice(list(SOURCES))
            with (self.server.folder / "models" / SOURCES[name]).open("a") as source:
                source.write("\n")
            reply = await self.http.post(f"/v2/repository/models/{name}/load", b"")
            if reply.status != 200:
                raise SystemExit(f"{name} was not reloaded: {reply}")
            self.events["reloads"] += 1

    async def weigh(self) -> None:
        own = self.server.process
        while True:
            await asyncio.sleep(2)
            with contextlib.suppress(psutil.Error):  # a worker ended meanwhile
                everyone = await asyncio.to_thread(memory_mb, own)
                self.samples.append((own.memory_info().rss / 2**20, everyone, own.num_fds()))


async def soak(server: Running, seconds: int) -> bool:
    run = Soak(server, await Grpc.open(server.grpc))
    dialects = ["v2", "v2 gRPC", "stream", "KServe v1", "SageMaker", "TorchServe"]
    dialects += ["TorchServe gRPC", "OpenAI"]
    began = time.monotonic()
    async with asyncio.TaskGroup() as group:
        calls = [run.call(dialects[n % len(dialects)]) for n in range(CLIENTS)]
        tasks = [group.create_task(work) for work in (*calls, run.disturb(), run.weigh())]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
    total = run.responses.total()
    print(f"{total} right responses in {time.monotonic() - began:.0f} s: {dict(run.responses)}")
    print(dict(run.events))
    passed, fifth = total >= MIN_RATE * seconds, len(run.samples) // 5
    names = ("The server's memory, MB", "All its processes', MB", "Its file descriptors")
    for name, values in zip(names, zip(*run.samples, strict=True), strict=True):
        medians = [statistics.median(values[n * fifth : (n + 1) * fifth]) for n in range(5)]
        print(f"{name}, in each fifth: {', '.join(f'{value:.1f}' for value in medians)}")
        passed &= medians[-1] <= MAX_GROWTH * medians[0]
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    seconds = parser.parse_args().seconds
    command = [*MODELPORT, "chat.py", "--model-control-mode=explicit", "--load-model=*", "--replay"]
    with serving(command, MODELS) as server:
        if not uvloop.run(soak(server, seconds)):
            raise SystemExit("too few responses, or something grew")


if __name__ == "__main__":
    main()
