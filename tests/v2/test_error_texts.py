"""What a client learns of an exception, and what stays in the log."""

import numpy as np
import pytest
import torch
import xgboost

from endpoints import script
from harness import TOLERANT, Server, error, python_model, tensor, tool, wait_for, write
from modelport.core import causes
from modelport.core.errors import summary
from torchserves import mar

SECRET = "postgres://app:correct-horse@db/shop"
FAIL = f"raise ConnectionError({SECRET!r})"
PLAIN = f"class Model:\n    def predict(self, x: int):\n        {FAIL}\n"
BROKEN = f"class Model:\n    def load(self):\n        {FAIL}\n    def predict(self, x): pass\n"
BATCH = """
def execute(self, requests):
    raise ValueError(f"bad account {[get(request).item() for request in requests]}")
"""
PAIRS = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 600000000 }"


@pytest.fixture(scope="module")
def server(folder):
    models = [
        write(folder / "plain.py", PLAIN),
        write(folder / "broken.py", BROKEN),
        mar(folder, "handler", f"def handle(data, context):\n    if data: {FAIL}"),
        mar(folder, "unloadable", f"def handle(data, context): {FAIL}"),
        script(folder / "toolkit", f"def model_fn(folder): pass\ndef predict_fn(x, model): {FAIL}"),
        python_model(folder, "triton", f"def one(self, request): {FAIL}"),
        python_model(folder, "unready", f"def initialize(self, args): {FAIL}"),
        python_model(folder, "pairs", BATCH, PAIRS),
    ]
    with Server(*models, *TOLERANT) as running:
        yield running


def test_a_plain_class_gives_the_type_and_an_id_that_finds_the_traceback(server):
    shown = error(server.generate("plain", x=1), 500)
    assert shown.startswith("Model `plain`: it raised ConnectionError; the log has the details")
    assert f"{SECRET}\n    request id: {shown.split()[-1]}\n" in server.log


def test_that_id_is_the_clients_own_if_it_sends_one(server):
    id_header = {"x-request-id": "order-41"}
    response = server.web.post("/endpoints/plain/invocations", json=[1], headers=id_header)
    assert "under request id order-41" in response.json()["OriginalMessage"]
    assert f"{SECRET}\n    request id: order-41\n" in server.log


def test_a_handler_gives_only_what_torchserve_does(server):
    response = server.web.post("/predictions/handler", content="x")
    assert (response.status_code, response.json()["message"]) == (503, "Prediction failed")
    assert f"{SECRET}\n    request id: {response.headers['x-request-id']}\n" in server.log


def test_tritons_and_the_toolkits_conventions_give_the_message_as_their_servers_do(server):
    assert SECRET in error(server.send("triton", [1]), 500)
    assert SECRET in server.web.post("/predictions/toolkit", json=[1]).text


def test_no_client_reads_anothers_input_in_the_exception_of_a_batch(server, pool):
    futures = [pool.submit(server.post, "pairs", tensor("X", "INT32", [[n]])) for n in (4711, 4712)]
    for future in futures:
        shown = error(future.result(), 500)
        assert ("ValueError on a batch of 2" in shown, "bad account" in shown) == (True, False)
    assert "bad account [471" in server.log


@pytest.mark.parametrize("name", ["broken", "unloadable", "unready"])
def test_the_exception_of_a_load_reaches_no_inference_client(server, name):
    shown = error(server.generate(name, x=1), 404)
    assert ("ConnectionError" in shown, SECRET in shown) == (True, False)
    assert (SECRET in str(server.index(name))) == (name == "unready")  # as Triton's index has it
    wait_for(lambda: f"`{name}` failed to load: ConnectionError: {SECRET}" in server.log)


def caught(function):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        function()
    return raised.value


def test_a_native_stack_and_its_source_paths_are_left_out():
    matrix = xgboost.DMatrix(np.ones((2, 2)), label=[5, 7])
    raised = caught(lambda: xgboost.train({"objective": "binary:logistic"}, matrix))
    assert "[bt] (0)" in str(raised)
    assert summary(raised).startswith("XGBoostError: ")
    assert not any(sign in summary(raised) for sign in ("[bt]", ".so", ".cc", ".cu", "Stack trace"))


def test_a_path_with_spaces_is_left_out_too():
    raised = caught(lambda: open("/usr/my app/private dir/creds.txt"))  # noqa: SIM115
    assert summary(raised).endswith("No such file or directory: 'creds.txt'")


@pytest.mark.parametrize(
    "allocate",
    [lambda: torch.empty(1 << 60, dtype=torch.int8), lambda: np.ones(1 << 57)],
    ids=["torch", "numpy"],
)
def test_a_real_failed_allocation_is_recognised(allocate):
    assert causes.lacked_memory(caught(allocate))


@pytest.mark.parametrize(
    "text", ["OOM", "CUDA out of memory", "CUDA error: device-side assert triggered", "MemoryError"]
)
def test_a_clients_words_are_neither_a_lack_of_memory_nor_a_cuda_failure(text):
    errors = [caught(lambda: float(text)), KeyError(text), RuntimeError(f"unknown label {text}")]
    errors.append(caught(lambda: torch.device(text)))
    for raised in errors:
        assert not causes.lacked_memory(raised)
        assert not causes.is_fatal_to_cuda(raised)
        assert not causes.is_from_cuda(raised)


def test_check_is_the_operators_and_shows_the_exception(tmp_path):
    report = tool("check", write(tmp_path / "plain.py", PLAIN), status=1)
    assert f"plain.py:3: a made-up request failed: ConnectionError: {SECRET}" in report
