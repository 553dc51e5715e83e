"""A worker that replaces another serves the version that was loaded."""

import os
import shutil
import signal

import joblib
import numpy as np
import onnx
import psutil
import pytest
import torch
from sklearn.linear_model import LinearRegression

from endpoints import script
from harness import Server, alive, error, python_model, wait_for, write

PLAIN = """
import os
import numpy as np
import {name}_rate

class Price:
    def load(self, directory):
        self.directory = directory
        self.fee = int((directory / "fee.cfg").read_text())
        self.weights = np.load(directory / "weights.npy")

    def predict(self, amount: int):
        with open(self.directory / "served.txt", "a") as file:
            file.write(".")
        if amount < 0:
            (self.directory / "refund.csv").write_text("made by the model")
        if amount == 0:
            raise KeyError
        return amount * {name}_rate.RATE + self.fee + int(self.weights[-1])
"""
TRITON = """
def initialize(self, args):
    self.fee = int(open(args["model_repository"] + "/fee.txt").read())

def one(self, request):
    return reply(Y=get(request) + self.fee)
"""
SCRIPT = """
def model_fn(folder): return int(open("fee.txt").read())
def predict_fn(data, fee): return data + fee
"""
NATIVE = """
import numpy as np, onnxruntime

class Model:
    def load(self, directory):
        self.session = onnxruntime.InferenceSession(max(directory.glob("net-*.onnx")))
        extra = directory / "extra.cfg"
        self.extra = extra.exists() and len(extra.read_text())

    def predict(self, amount: int):
        return int(self.session.run(None, {})[0]) + self.extra
"""
STATEFUL = """
import subprocess, torch

class Model:
    def load(self, directory):
        self.path, self.seen = directory / "state.pt", directory / "seen.json"
        self.count = torch.load(self.path) + len(self.seen.read_text())

    def predict(self, amount: int):
        if amount:
            torch.save(self.count + amount, self.path)
        else:
            subprocess.run(f"printf 1 >> {self.seen}", shell=True)
        return self.count
"""
NATIVES = ("unrelated", "native", "added", "optional", "missed")
LARGE = 1_200_000  # elements of 8 bytes, which is more than is copied
NAMES = ("edited", "deleted", "renamed", "overwritten", "kept")


def constant(path, value):
    graph = f"g () => (int64 y) {{ y = Constant<value = int64 {{{value}}}>() }}"
    onnx.save(onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 17]>' + graph), path)


@pytest.fixture(scope="module")
def server(folder):
    for name in NAMES:
        write(folder / name / f"{name}.py", PLAIN.format(name=name))
        write(folder / name / f"{name}_rate.py", "RATE = 2")
        write(folder / name / "fee.cfg", "100")
        write(folder / name / "served.txt", "")
        np.save(folder / name / "weights.npy", np.ones(1 if name in NAMES[:2] else LARGE))
    write(python_model(folder, "triton", TRITON) / "fee.txt", "5")
    write(script(folder / "script", SCRIPT) / "fee.txt", "5")
    (folder / "line").mkdir()
    joblib.dump(LinearRegression().fit([[0], [1]], [0, 2]), folder / "line/line.joblib")
    for name in NATIVES:
        write(folder / name / f"{name}.py", NATIVE)
        constant(folder / name / "net-1.onnx", 1)
    write(folder / "missed/extra.cfg", "abc")
    write(folder / "unrelated/runs/other.onnx", bytes(8 * LARGE))
    write(folder / "stateful/stateful.py", STATEFUL)
    write(folder / "stateful/seen.json", "")
    torch.save(0, folder / "stateful/state.pt")
    files = [folder / name / f"{name}.py" for name in (*NAMES, *NATIVES, "stateful")]
    others = folder / "triton", folder / "script", folder / "line/line.joblib"
    flags = "--model-control-mode=explicit", "--load-model=*", "--max-worker-failures=2"
    with Server(*files, *others, *flags) as running:
        yield running


def kill(server, name):
    worker = psutil.Process(server.workers(name)[0])
    worker.send_signal(signal.SIGKILL)
    wait_for(lambda: not alive(worker))


def price(server, name, amount=10):
    response = server.generate(name, amount=amount)
    assert response.status_code == 200, response.text
    return response.json()["output"]


def test_code_and_small_files_that_were_edited_or_broken(server, folder):
    own = folder / "edited"
    assert price(server, "edited") == 121
    write(own / "edited.py", "this is no Python")
    write(own / "edited_rate.py", "RATE = 3")
    write(own / "fee.cfg", "900")
    np.save(own / "weights.npy", np.zeros(1))
    for _ in range(2):
        kill(server, "edited")
        assert price(server, "edited") == 121
    assert price(server, "edited", -1) == 99
    assert (own / "served.txt").read_text() == "...."
    assert (own / "refund.csv").read_text() == "made by the model"
    assert "`fee.cfg`" in server.log

    write(own / "edited.py", PLAIN.format(name="edited"))
    server.load("edited")
    assert price(server, "edited") == 930


def test_files_that_were_deleted(server, folder):
    for name in ("deleted.py", "deleted_rate.py", "fee.cfg"):
        (folder / "deleted" / name).unlink()
    kill(server, "deleted")
    assert price(server, "deleted") == 121


def test_large_weights_that_were_replaced_by_a_rename(server, folder):
    np.save(folder / "new.npy", np.zeros(LARGE))
    os.replace(folder / "new.npy", folder / "renamed/weights.npy")
    kill(server, "renamed")
    assert price(server, "renamed") == 121


def test_large_weights_that_were_overwritten_with_their_size_and_time_kept(server, folder):
    path = folder / "overwritten/weights.npy"
    before = path.stat()
    np.save(path, np.zeros(LARGE))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    kill(server, "overwritten")
    told = error(server.generate("overwritten", amount=10), 503)
    assert "it cannot restart, as weights.npy has changed" in told
    assert not server.ready("overwritten")
    server.load("overwritten")
    assert price(server, "overwritten") == 120


def test_an_unfit_worker_that_could_not_restart_is_kept(server, folder):
    np.save(folder / "kept/weights.npy", np.zeros(LARGE))
    assert [server.generate("kept", amount=0).status_code for _ in range(2)] == [500, 500]
    wait_for(lambda: "and is kept: it cannot restart" in server.log)
    assert price(server, "kept") == 121


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("native", "net-1.onnx"),
        ("added", "net-2.onnx"),
        ("optional", "extra.cfg"),
        ("missed", "extra.cfg"),
    ],
)
def test_an_edit_that_cannot_be_kept_from_the_model_rejects_the_restart(server, folder, name, file):
    path = folder / name / file
    path.unlink() if name == "missed" else constant(path, 2)
    kill(server, name)
    assert f"it cannot restart, as {file} has changed" in error(
        server.generate(name, amount=1), 503
    )


def test_a_file_that_the_model_does_not_read_does_not_count(server, folder):
    write(folder / "unrelated/runs/other.onnx", bytes(9 * LARGE))
    write(folder / "unrelated/notes.txt", "new")
    kill(server, "unrelated")
    assert price(server, "unrelated") == 1


def test_state_that_the_model_saves_never_goes_back(server):
    assert price(server, "stateful", 5) == 0
    kill(server, "stateful")
    assert price(server, "stateful", 0) == 5
    kill(server, "stateful")  # after a program of its own has written, as an editor might have
    assert "seen.json has changed" in error(server.generate("stateful", amount=1), 503)


def test_a_triton_model_a_script_and_a_bare_file(server, folder):
    for name in ("triton/fee.txt", "script/fee.txt"):
        write(folder / name, "7")
    for name in ("triton/1/model.py", "script/code/inference.py"):
        write(folder / name, "raise SystemExit")
    joblib.dump(LinearRegression().fit([[0], [1]], [0, 9]), folder / "line/line.joblib")
    for name in ("triton", "script", "line"):
        kill(server, name)
    assert server.y("triton", [1]) == [6]
    assert server.web.post("/predictions/script", json=[1]).json() == [6]
    assert server.web.post("/predictions/line", json=[[1]]).json() == pytest.approx([2])
    shutil.rmtree(folder / "triton")
    kill(server, "triton")
    assert server.y("triton", [1]) == [6]
