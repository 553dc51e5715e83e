"""A pickle that holds a user's code runs a request once, and its faults are not the client's."""

import os
import signal
import sys

import joblib
import numpy as np
import psutil
import pytest
import torch
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from harness import Server, error, tensor, wait_for, write
from modelport.core.messages import Request
from modelport.core.spec import ModelSpec
from modelport.core.tensor import from_array, to_array
from modelport.runtimes.arrays import ArrayRuntime, is_mismatch
from modelport.runtimes.tabular import pickles

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = """
import os

def step(rows):
    if rows[0, 0] == -1:
        with open(os.path.dirname(__file__) + "/runs", "a") as file:
            file.write(".")
        os._exit(1)
    return [][0] if rows[0, 0] == -2 else rows
"""
X, Y = np.array([[0.0], [1], [2], [3]]), [0, 0, 1, 1]


@pytest.fixture(scope="module")
def server(folder):
    write(folder / "pickled_steps.py", STEPS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        step = FunctionTransformer(__import__("pickled_steps").step)
        joblib.dump(make_pipeline(step, LogisticRegression()).fit(X, Y), folder / "own.joblib")
        del sys.modules["pickled_steps"]
    joblib.dump(LogisticRegression().fit(np.eye(500), range(500)), folder / "plain.joblib")
    with Server(*folder.glob("*.joblib")) as running:
        yield running


def test_a_users_step_that_kills_its_worker_runs_once(server, folder):
    for runs in (".", ".."):  # the second is in a restarted worker
        assert "its worker died" in error(server.post("own", tensor("input", "FP64", [[-1]])), 503)
        assert (folder / "runs").read_text() == runs


def test_a_plain_estimator_runs_a_request_again(server, pool):
    worker = psutil.Process(server.workers("plain")[0])
    idle = worker.cpu_times().user
    rows = np.tile(np.eye(500, dtype=np.float32), (30, 1))
    running = pool.submit(server.infer, "plain", {"input": rows})
    wait_for(lambda: worker.cpu_times().user > idle + 0.03)
    os.kill(worker.pid, signal.SIGKILL)
    assert running.result()["predict"].tolist() == [*range(500)] * 30
    assert server.metric("modelport_reruns", model="plain") == 1


def test_a_users_own_fault_is_not_the_clients(server):
    assert "out of range" in error(server.post("own", tensor("input", "FP64", [[-2]])), 500)


@pytest.mark.parametrize(
    ("make", "is_users"),
    [
        (lambda: GradientBoostingClassifier(n_estimators=1).fit(X, Y), False),
        (lambda: HistGradientBoostingClassifier(max_iter=1).fit(X, Y), False),
        (lambda: FunctionTransformer(np.log1p), False),
        (lambda: FunctionTransformer(eval), True),
        (lambda: np.array([write], object), True),
    ],
)
def test_which_pickles_hold_users_code(make, is_users, tmp_path):
    joblib.dump(make(), tmp_path / "m.joblib", compress=1)
    assert pickles.load(str(tmp_path / "m.joblib"))[1] is is_users


def test_only_a_frameworks_word_on_shapes_is_a_mismatch():
    def raised(function):
        with pytest.raises(Exception) as caught:  # noqa: PT011
            function()
        return caught.value

    assert is_mismatch(raised(lambda: torch.nn.Linear(2, 2)(torch.ones(3))))
    assert is_mismatch(raised(lambda: torch.ones(3).view(2)))
    assert not is_mismatch(raised(lambda: None.shape))
    failure = type("Fail", (Exception,), {"__module__": "onnxruntime.capi"})
    assert not is_mismatch(failure("CUDA failure 710: device-side assert triggered; copy(size)"))


class Tight(ArrayRuntime):
    """It has room for three rows."""

    def __init__(self, runs_users_code):
        self.runs_users_code, self.sizes = runs_users_code, []
        self.start(ModelSpec("m", 1, "", None, None, batched=True))

    def predict(self, inputs, wanted):
        self.sizes.append(len(inputs["x"]))
        if len(inputs["x"]) > 3:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return inputs

    def ask(self, count):
        responses = self.run([Request([from_array("x", np.array([n]))]) for n in range(count)])
        return [to_array(response.outputs[0]).item() for response in responses]


def test_a_batch_that_runs_out_of_memory_is_halved():
    runtime = Tight(False)
    assert runtime.ask(8) == [*range(8)]
    assert runtime.sizes == [8, 4, 2, 2, 2, 2]


def test_with_users_code_only_later_batches_are():
    runtime = Tight(True)
    with pytest.raises(RuntimeError, match="out of memory"):
        runtime.ask(4)
    assert runtime.ask(4) == [*range(4)]
    assert runtime.sizes == [4, 2, 2]
