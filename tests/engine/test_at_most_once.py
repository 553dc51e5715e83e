"""By default a request reaches users' code once, and the worker's faults stay with their cause."""

import os
import signal

import numpy as np
import onnx
import psutil
import pytest

import dialects
from dialects import on_every_dialect, paths, probe, v2_grpc, v2_http
from endpoints import script
from harness import Server, alive, one_line, python_model, stop, tensor, wait_for, write
from torchserves import mar

FORKS = """
import os, sys

class Forks:
    def predict(self, how: str) -> str:
        if how != "no" and (child := os.fork()):
            return f"{how} {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}"
        if how == "exit":
            sys.exit(3)
        if how == "raise":
            raise KeyError("in the child")
        return "from the child" if how == "return" else how
"""
CALLS_FROM_A_FORK = """
def one(self, request):
    if child := os.fork():
        return info(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    pb.Logger.log_info("a line from the fork")
    try:
        pb.InferenceRequest(model_name="m", inputs=request.inputs()).exec()
    except RuntimeError:
        os._exit(7)
"""
SCRIPT = (
    dialects.OBEY
    + """
def model_fn(folder): pass
def input_fn(body, kind): return body.decode()
def predict_fn(text, model): return obey(text)
"""
)
SLOW = """
<ir_version: 9, opset_import: ["" : 17]>
slow (int64[2] shape) => (float[1, 1] most) {
    ones = ConstantOfShape<value = float[1] {1}>(shape)
    product = MatMul(ones, ones)
    most = ReduceMax(product)
}
"""
SEQUENCES = "max_batch_size: 1 sequence_batching { max_sequence_idle_microseconds: 600000000 }"


@pytest.fixture(scope="module")
def server(folder):
    probe(folder, "m")
    probe(folder, "again", replay="true")
    python_model(folder, "forker", CALLS_FROM_A_FORK)
    python_model(folder, "steps", "def one(self, request): return info(os.getpid())", SEQUENCES)
    script(folder / "script", SCRIPT)
    more = write(folder / "forks.py", FORKS), mar(folder, "handler", dialects.HANDLER)
    onnx.save(onnx.parser.parse_model(SLOW), folder / "slow.onnx")
    with Server(*paths(folder), *more, folder / "slow.onnx") as running:
        yield running


def as_text(server, name, text):
    kind = {"Content-Type": "application/octet-stream"}
    return dialects.over_http(server, f"/predictions/{name}", 0, kind, content=text)


@on_every_dialect
def test_a_request_whose_worker_dies_gets_a_retryable_error(server, gate, pool, ask):
    pid = ask(server, "m", "x").pid
    held = pool.submit(ask, server, "m", f"gate {gate.name}")
    gate.wait_until_reached()
    os.kill(pid, signal.SIGKILL)
    assert "its worker died" in held.result().fails(503)
    assert held.result().retry_after == "1"
    assert server.metric("modelport_reruns", model=dialects.target(ask, "m")) == 0


@pytest.mark.parametrize("name", ["script", "handler"])
def test_a_script_and_a_handler_run_once_too(server, name):
    assert "its worker died" in as_text(server, name, "crash").fails(503)
    assert server.metric("modelport_worker_restarts", model=name) == 1
    assert as_text(server, name, "x").echo == "x"


def test_a_model_may_opt_in(server):
    assert "its worker died" in v2_http(server, "again", "crash").fails(500)
    assert server.metric("modelport_reruns", model="again") == 1


def test_the_two_flags_together_are_rejected(tmp_path):
    assert "contradict" in one_line(probe(tmp_path, "m"), "--replay", "--no-replay")


def test_a_request_that_was_sent_and_had_not_begun_is_queued_again(server, tmp_path, pool):
    stop(pid := v2_http(server, "m", "x").pid)
    sent = pool.submit(v2_http, server, "m", f"mark {tmp_path}/ran")
    behind = pool.submit(v2_grpc, server, "m", "behind")
    assert v2_http(server, "again", "sleep 0.2").status == 200
    os.kill(pid, signal.SIGKILL)
    assert (sent.result().status, behind.result().echo) == (200, "behind")
    assert (tmp_path / "ran").read_text() == "."


def test_so_is_the_first_step_of_a_sequence(server, pool):
    def step(**flags):
        given = tensor("X", "INT32", [[1]])
        return server.post("steps", given, parameters={"sequence_id": 1, **flags})

    stop(pid := int(step(sequence_start=True, sequence_end=True).json()["outputs"][0]["data"][0]))
    first = pool.submit(step, sequence_start=True)
    assert v2_http(server, "again", "sleep 0.2").status == 200
    os.kill(pid, signal.SIGKILL)
    assert first.result().status_code == 200
    assert step(sequence_end=True).json()["outputs"] == first.result().json()["outputs"]


def test_a_model_with_no_users_code_runs_a_request_again(server, pool):
    worker = psutil.Process(server.workers("slow")[0])
    idle = worker.cpu_times().user
    running = pool.submit(server.infer, "slow", {"shape": np.array([3072, 3072])})
    wait_for(lambda: worker.cpu_times().user > idle + 0.03)
    worker.kill()
    assert running.result()["most"].item() == 3072
    assert server.metric("modelport_reruns", model="slow") == 1


@on_every_dialect
def test_a_fatal_cuda_error_ends_its_worker_and_fails_nobody_else(server, ask):
    worker = psutil.Process(ask(server, "m", "x").pid)
    ask(server, "m", "cuda").fails(500)
    assert ask(server, "m", "x").pid != worker.pid
    wait_for(lambda: not alive(worker))


@pytest.mark.parametrize(("how", "status"), [("exit", 3), ("raise", 1), ("return", 0)])
def test_a_fork_ends_as_in_any_program_and_never_responds(server, how, status):
    assert server.generate("forks", how=how).json()["output"] == f"{how} {status}"
    assert server.generate("forks", how="no").json()["output"] == "no"


def test_a_fork_cannot_call_another_model(server):
    assert server.info("forker") == 7
    assert "a line from the fork" in server.log
