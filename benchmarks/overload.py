"""Three times what a model can take, with deadlines. See docs/reliability.md."""

import argparse
import asyncio
import gc
import random
import time
from collections import Counter

import uvloop
from clients import INFER, MODELPORT, Grpc, Http, Running, python_model, serving, v2_body
from servers import memory_mb
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

BATCH, SECONDS, DEADLINE_MS = 8, 0.02, 200
CAPACITY = BATCH / SECONDS
SOURCE = f"""
import time
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        time.sleep({SECONDS})
        return [pb.InferenceResponse([pb.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
"""
TUNED = "default_queue_policy {{ timeout_action: REJECT default_timeout_microseconds: {}000 }}"


def model(policy: str = "") -> dict[str, str]:
    config = f"max_batch_size: {BATCH} dynamic_batching {{ {policy} }}"
    return python_model("m", "INT32", config, SOURCE)


async def flood(server: Running, wire: str, seconds: int) -> str:
    """Arrivals are Poisson's. Time counts from when a request was due, with the client's lag."""
    http, grpc = Http(server.http), await Grpc.open(server.grpc)
    counts, memory, chance = Counter(), [], random.Random(0)

    async def ask(tag: int, due: float) -> None:
        if wire == "HTTP":
            headers = {"x-request-timeout-seconds": DEADLINE_MS / 1000}
            reply = await http.post("/v2/models/m/infer", v2_body("INT32", [tag]), headers)
            right = b'"data":[%d]' % tag in reply.body
        else:
            inputs = [{"name": "X", "datatype": "INT32", "shape": [1, 1]}]
            raw = [tag.to_bytes(4, "little")]
            message = ModelInferRequest(model_name="m", inputs=inputs, raw_input_contents=raw)
            reply = await grpc.call(INFER, message.SerializeToString(), DEADLINE_MS)
            right = (
                reply.status == 200
                and ModelInferResponse.FromString(reply.body).raw_output_contents == raw
            )
        if reply.status == 200 and not right:
            raise SystemExit(f"a wrong response to {tag}: {reply}")
        on_time = reply.status == 200 and time.monotonic() - due <= DEADLINE_MS / 1000
        counts["rejected" if reply.status == 503 else "on time" if on_time else "late"] += 1
        counts["advised"] += reply.status == 503 and reply.retry_after

    async def weigh() -> None:
        for share in (0.25, 0.7):
            await asyncio.sleep(seconds * share)
            memory.append(await asyncio.to_thread(memory_mb, server.process))

    async with asyncio.TaskGroup() as group:
        group.create_task(weigh())
        began = due = time.monotonic()
        tag = 0
        while (due := due + chance.expovariate(3 * CAPACITY)) < began + seconds:
            while (early := due - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(max(early, 0.001))
            group.create_task(ask(tag := tag + 1, due))
    took, accepted = time.monotonic() - began, counts["on time"] + counts["late"]
    return (
        f"on time {counts['on time'] / took / CAPACITY:.1%} of capacity; "
        f"{counts['on time'] / accepted:.3%} of {accepted} accepted met the deadline; "
        f"{counts['rejected']} rejected, {counts['advised']} with Retry-After; "
        f"memory {memory[0]:.0f} MB, then {memory[1]:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", help="the program; see install_peers.sh")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--stale", type=int, default=100, help="milliseconds in Triton's queue")
    args = parser.parse_args()
    gc.disable()
    sides = [("modelport", MODELPORT, "", wire) for wire in ("HTTP", "gRPC")]
    if args.triton:  # its gRPC port sends headers after a reset, which ends an h2 connection
        sides.append(("Triton, tuned", [args.triton], TUNED.format(args.stale), "HTTP"))
    for name, command, policy, wire in sides:
        with serving(command, model(policy)) as server:
            print(f"{name}, {wire}: {uvloop.run(flood(server, wire, args.seconds))}", flush=True)


if __name__ == "__main__":
    main()
