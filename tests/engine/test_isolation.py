"""No client's request, and nothing around the server, changes another client's response."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time

import grpc
import httpx
import onnx
import pytest
from onnx import TensorProto, helper

import dialects
from dialects import probe, v2_http
from harness import DECOUPLED, SERVE, Server, error, outputs, python_model, wait_for, write
from torchserves import mar

VERSION = 'def one(self, request): return reply(Y=np.int32([int(self.args["model_version"])]))'
STREAMS_IT = f"""
{VERSION}
def execute(self, requests):
    for request in requests:
        request.get_response_sender().send(self.one(request), FINAL)
"""
SUM = """
sums = {}

def one(self, request):
    id = request.correlation_id()
    self.sums[id] = self.sums.get(id, 0) + 100 // get(request).item()
    return reply(Y=np.int32([[self.sums[id], os.getpid()]]))
"""
SEQUENCES = """
max_batch_size: 1
sequence_batching { max_sequence_idle_microseconds: %d oldest { max_candidate_sequences: 4 } }
"""
ITERATIVE = """
def one(self, request):
    time.sleep(0.005)
    if gate := params(request).get("gate"):
        open(gate + ".reached", "w").close()
        if not os.path.exists(gate + ".open"):
            return request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
    if not get(request).item():
        return pb.InferenceResponse(error=pb.TritonError("zero"))
    return info(os.getpid())
"""
ALL = " version_policy { all {} }"
NOISE = """
import random
import numpy
import torch

def handle(data, context):
    return [[random.random(), numpy.random.rand(), torch.rand(1).item()]]
"""


@pytest.fixture(scope="module")
def server(folder):
    python_model(folder, "streams", STREAMS_IT, DECOUPLED + ALL, versions=(1, 2))
    python_model(folder, "headers", "def one(self, request): return info(params(request))")
    python_model(folder, "sum", SUM, SEQUENCES % 600_000_000)
    python_model(folder, "versions", SUM, SEQUENCES % 600_000_000 + ALL)
    python_model(folder, "brief", SUM, SEQUENCES % 2_000_000)
    iterative = "max_batch_size: 2 sequence_batching { iterative_sequence: true oldest {} }"
    python_model(folder, "iterative", ITERATIVE, iterative)
    probe(folder, "m", execution_timeout=2)
    flags = [f"--{name}-header-forward-pattern=x-tag" for name in ("http", "grpc")]
    flags += "--model-control-mode=explicit", "--load-model=*", "--max-worker-failures=3"
    with Server(*folder.glob("*/"), *flags, "--stall-timeout=2") as running:
        yield running


def step(server, model, id, number, **flags):
    response = server.send(model, [[number]], sequence_id=id, **flags)
    return outputs(response)["Y"] if response.is_success else response


def test_every_worker_draws_its_own_random_numbers(tmp_path):
    noise = helper.make_node("RandomUniformLike", ["x"], ["y"])
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])] for name in "xy")
    graph, opsets = helper.make_graph([noise], "g", x, y), [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), tmp_path / "g.onnx")
    flags = "--model-control-mode=explicit", "--instances=1"
    with Server(mar(tmp_path, "h", NOISE), tmp_path / "g.onnx", *flags) as server:
        draws = []
        for _ in range(2):
            for name in "hg":
                server.load(name)
            draws += server.web.post("/predictions/h", content="x").json()
            draws += server.web.post("/predictions/g", json=[0]).json()
    assert len(set(draws)) == 8


@pytest.mark.parametrize(
    "path", ["/predictions/streams/%d", "/v2/models/streams/versions/%d/generate"]
)
def test_the_version_in_the_path_responds(server, path):
    for version in (1, 2):
        text = server.web.post(path % version, json={"X": [0]}).text
        assert json.loads(text.removeprefix("data:"))["Y"] == version


def test_a_sequence_follows_its_state_to_another_version_only_if_none_is_named(server, folder):
    assert step(server, "versions", 1, 10, sequence_start=True)[0] == 10
    write(folder / "versions/2/model.py", (folder / "versions/1/model.py").read_text())
    server.load("versions")
    assert "never started" in error(step(server, "versions/versions/2", 1, 10))
    assert step(server, "versions/versions/1", 1, 10)[0] == 20
    assert step(server, "versions", 1, 10, sequence_end=True)[0] == 30


def test_repeated_headers_are_joined_and_trailers_are_dropped(server):
    body = json.dumps({"X": [1]})
    head = "POST /v2/models/headers/generate HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
    head += "x-tag: a\r\nX-Tag: b\r\nTransfer-Encoding: chunked\r\n\r\n"
    with server.connect() as link, link.makefile("rb") as file:
        link.sendall(
            f"{head}{len(body):x}\r\n{body}\r\n0\r\nx-tag: c\r\nx-tag2: d\r\n\r\n".encode()
        )
        result = json.loads(file.read().partition(b"\r\n\r\n")[2])
    assert json.loads(result["Y"]) == {"x-tag": "a, b"}
    with grpc.insecure_channel(server.grpc_address) as channel:
        request = dialects.service_pb2.ModelInferRequest(model_name="headers")
        request.inputs.add(name="X", datatype="INT32", shape=[1]).contents.int_contents.append(1)
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        reply = call(request.SerializeToString(), metadata=[("x-tag", "a"), ("x-tag", "b")])
    assert b'{"x-tag": "a, b"}' in reply


def test_every_stream_asks_nginx_not_to_buffer_it(server):
    for path in ("/predictions/streams", "/endpoints/streams/invocations-response-stream"):
        assert server.web.post(path, json={"X": [0]}).headers["X-Accel-Buffering"] == "no"


def test_an_unfit_worker_finishes_its_sequences_while_new_ones_go_to_its_successor(server):
    total, old = step(server, "sum", 1, 10, sequence_start=True)
    failures = [step(server, "sum", 2, 0, sequence_start=True, sequence_end=True) for _ in range(3)]
    assert [response.status_code for response in failures] == [500] * 3
    wait_for(lambda: server.metric("modelport_worker_renewals", model="sum"))
    assert step(server, "sum", 3, 5, sequence_start=True)[1] != old
    assert step(server, "sum", 1, 10, sequence_end=True) == [2 * total, old]
    wait_for(lambda: not os.path.exists(f"/proc/{old}"))
    assert step(server, "sum", 3, 5, sequence_end=True)[0] == 40


def test_it_finishes_a_request_that_it_reschedules_too(server, gate, pool):
    """As a language model does with each text, for every token."""
    (old,) = server.workers("iterative")
    running = pool.submit(server.info, "iterative", [[1]], gate=gate.name)
    gate.wait_until_reached()
    while not server.metric("modelport_worker_renewals", model="iterative"):
        assert server.send("iterative", [[0]]).status_code == 500
    assert server.info("iterative", [[1]]) != old
    gate.open()
    assert running.result() == old


def test_a_pause_of_the_server_and_its_worker_is_no_timeout(server, gate, pool):
    pid, body = v2_http(server, "m", "x").pid, b'{"X": "slow"}'
    held = pool.submit(v2_http, server, "m", f"gate {gate.name}")
    gate.wait_until_reached()
    with server.connect() as link:
        link.sendall(b"POST /v2/models/m/generate HTTP/1.1\r\nContent-Length: 13\r\n\r\n")
        assert step(server, "brief", 1, 10, sequence_start=True)[0] == 10
        for number in (signal.SIGSTOP, signal.SIGCONT):
            time.sleep(2.5 if number == signal.SIGCONT else 0.6)
            for process in (server.process.pid, pid):
                os.kill(process, number)
        gate.open()
        link.sendall(body)
        assert step(server, "brief", 1, 10)[0] == 20
        assert (held.result().pid, link.recv(12)) == (pid, b"HTTP/1.1 200")


@pytest.mark.parametrize("trouble", ["closed", "not read"])
def test_a_model_prints_to_a_terminal_that_is(tmp_path, trouble):
    window, terminal = pty.openpty()
    command = [*SERVE, probe(tmp_path, "m"), "--log-file", tmp_path / "log"]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        try:
            shown = b""
            while b"Try it" not in shown:
                shown += os.read(window, 4096)
            url = re.search(rb"http://[0-9.:]+", shown)[0].decode()
            if trouble == "closed":
                os.close(window)
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as process.web:
                assert {v2_http(process, "m", "print 300000").status for _ in range(3)} == {200}
        finally:
            with contextlib.suppress(OSError):
                os.close(window)
            process.terminate()


@pytest.mark.parametrize("output", ["/dev/full", subprocess.PIPE])
def test_a_model_inside_a_program_prints_anything_to_an_output_that_takes_nothing(tmp_path, output):
    source = (
        "import sys\nsys.stdout.close()\n"
        "class Model:\n  def predict(self, x): print('\\ud800é' * 300_000); return x"
    )
    program = f"""
import modelport, numpy
with modelport.Server({str(write(tmp_path / "m.py", source))!r}) as server:
    assert server.infer("m", {{"x": numpy.ones(1)}}, timeout=30)["output"] == [1]
"""
    with contextlib.ExitStack() as stack:
        stdout = stack.enter_context(open(output, "w")) if isinstance(output, str) else output
        env = os.environ | {"PYTHONIOENCODING": "ascii"}
        with subprocess.Popen([sys.executable, "-c", program], stdout=stdout, env=env) as process:
            assert process.wait(60) == 0
