"""Every kind of model on every dialect of `modelport serve`, as the table in the docs has it."""

import json
import re

import grpc
import joblib
import lightgbm
import numpy as np
import onnx
import pytest
import torch
import xgboost
from sklearn.linear_model import LinearRegression

from endpoints import CSV, DOUBLER, TARGET, Endpoint, invoke, pack, runtime, script
from harness import ROOT, Server, declare, ensemble, error, python_model, tensor, write
from torchserves import ECHO, fault, mar, predictions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Each model doubles a column of numbers.
X = np.array([[1], [3]], np.float32)
HANDLER = """
import json, numpy

def handle(data, context):
    values = [row.get("data") or row["body"] for row in data or ()]
    values = [json.loads(v) if isinstance(v, bytearray) else v for v in values]
    return [(numpy.array(value) * 2).tolist() for value in values]
"""
PLAIN = "class Model:\n    def predict(self, X): return {'Y': X * 2}"
ONNX = (
    "<ir_version: 8, opset_import: ['': 17]> g (float[N, 1] X) => (float[N, 1] Y) { Y = Add(X, X) }"
)
KINDS = {
    "ONNX": "onnx",
    "TorchScript": "scripted",
    "`torch.export`": "exported",
    "scikit-learn": "sklearn",
    "XGBoost": "xgboost",
    "LightGBM": "lightgbm",
    "A plain class": "plain",
    "A Triton model": "triton",
    "An ensemble": "ensemble",
    "A SageMaker script": "script",
    "A TorchServe archive": "archive",
}


class Double(torch.nn.Module):
    def forward(self, x):
        return x * 2


@pytest.fixture(scope="module")
def server(folder):
    files, repository = folder / "files", folder / "repository"
    write(files / "plain.py", PLAIN)
    onnx.save(onnx.parser.parse_model(ONNX.replace("'", '"')), files / "onnx.onnx")
    torch.jit.trace(Double(), torch.tensor(X)).save(files / "scripted.pt")
    torch.export.save(torch.export.export(Double(), (torch.tensor(X),)), files / "exported.pt2")
    rows = np.repeat(X, 50, 0)
    joblib.dump(LinearRegression().fit(rows, rows[:, 0] * 2), files / "sklearn.joblib")
    xgboost.XGBRegressor().fit(rows, rows * 2).get_booster().save_model(files / "xgboost.json")
    trees = lightgbm.LGBMRegressor(learning_rate=1, verbose=-1).fit(rows, rows[:, 0] * 2)
    trees.booster_.save_model(files / "lightgbm.txt")
    tensors = declare("input", "X", "FP32", "[-1, 1]") + declare("output", "Y", "FP32", "[-1, 1]")
    python_model(repository, "triton", "def one(self, r): return reply(Y=get(r) * 2)", "", tensors)
    ensemble(repository, "ensemble", "triton X=X > Y=Y", tensors=tensors)
    script(repository / "script", DOUBLER)
    mar(repository, "archive", HANDLER)
    with Server(repository, *files.iterdir()) as running:
        yield running


def v2_input(server, name):
    """A script takes its body in a tensor, and any other model the numbers."""
    if name == "script":
        return "body", np.array([json.dumps(X.tolist()).encode()], object)
    return next(iter(server.signature(name, "inputs"))), X


def v2_output(array):
    return json.loads(array[0]) if array.dtype == object else array


def v2_http(server, name):
    return v2_output(*server.infer(name, dict([v2_input(server, name)])).values())


def v2_grpc(server, name):
    result = server.call(name, dict([v2_input(server, name)]))
    return v2_output(result.as_numpy(result.get_response().outputs[0].name))


def kserve_v1(server, name):
    response = server.web.post(f"/v1/models/{name}:predict", json={"instances": X.tolist()})
    assert server.web.get(f"/v1/models/{name}").json() == {"name": name, "ready": True}
    return response.json()["predictions"]


def sagemaker(server, name):
    call = {"EndpointName": name, "ContentType": "application/json", "Body": json.dumps(X.tolist())}
    by_header = invoke(server, X.tolist(), accept=CSV, **{TARGET: name}).content
    assert runtime(server).invoke_endpoint(**call, Accept=CSV)["Body"].read() == by_header
    return json.loads(by_header) if name == "archive" else list(map(float, by_header.split()))


def torchserve_http(server, name):
    return server.web.post(f"/predictions/{name}/1.0", json=X.tolist()).json()


def torchserve_grpc(server, name):
    with grpc.insecure_channel(server.grpc_address) as channel:
        return json.loads(*predictions(channel, name, data=json.dumps(X.tolist()).encode()))


DIALECTS = {
    "v2 HTTP": v2_http,
    "v2 gRPC": v2_grpc,
    "KServe v1": kserve_v1,
    "SageMaker": sagemaker,
    "TorchServe HTTP": torchserve_http,
    "TorchServe gRPC": torchserve_grpc,
}


@pytest.mark.parametrize("dialect", DIALECTS.values())
@pytest.mark.parametrize("name", KINDS.values())
def test_it_responds(server, name, dialect):
    assert np.ravel(dialect(server, name)) == pytest.approx([2, 6], abs=0.01)


def test_the_docs_show_this_table():
    page = (ROOT / "docs/protocol.md").read_text().partition("## Any model on any protocol")[2]
    lines = re.search(r"(?m)(^\|.*\n)+", page)[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert head[1:] == list(DIALECTS)
    assert [row[0] for row in rows] == list(KINDS)


@pytest.mark.parametrize(
    "options",
    [
        {"content": "1\r\n3\r\n"},
        {"content": "[[1], [3]]", "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"files": {"data": ("x.json", "\ufeff[[1], [3]]".encode()), "note": b"other"}},
        {"data": {"x": "[[1], [3]]"}},
    ],
)
def test_a_tensor_model_reads_what_torchserves_clients_send(server, options):
    assert server.web.post("/predictions/onnx", **options).json() == [[2], [6]]


def test_errors_have_each_dialects_form(server):
    assert (
        fault(server.web.post("/predictions/absent"), 404)
        == "ModelNotFound: Model not found: absent"
    )
    assert fault(server.web.post("/predictions/onnx/2"), 404).startswith("ModelVersionNotFound")
    assert "shape" in fault(server.web.post("/predictions/onnx", json=[[1, 2], [3, 4]]), 400)
    assert "can explain" in fault(server.web.post("/explanations/onnx", json=[[1]]), 501)
    assert "absent" in error(server.web.post("/v1/models/absent:predict"), 404)
    assert "`instances`" in error(server.web.post("/v1/models/archive:predict", json=[1]))
    assert "Prediction failed" in error(server.post("archive", tensor("data", "BYTES", ["{"])), 500)
    assert server.web.get("/v1/models").json()["models"] == sorted(KINDS.values())


def test_archives_in_each_form_and_on_demand(tmp_path):
    for archive_format in ("default", "tgz", "no-archive"):
        mar(
            tmp_path,
            archive_format,
            "open('written', 'x').close()\n" + ECHO,
            archive_format=archive_format,
        )
    flags = ("--on-demand", "--model-control-mode=explicit")
    with Server(tmp_path, *flags, env={"MODELPORT_API_KEYS": "k"}) as server:
        fault(server.web.post("/predictions/tgz"), 401)
        error(server.web.post("/v1/models/tgz:predict"), 401)
        server.web.headers["Authorization"] = "Bearer k"
        for name in ("default", "tgz", "no-archive"):
            assert server.web.post(f"/predictions/{name}", content=name).text == name
        for name in ("default", "tgz"):  # a load has a folder in which nothing was written
            server.load(name)


def test_a_sagemaker_artifact_may_hold_an_archive(tmp_path):
    pack(tmp_path / "model/model.tar.gz", mar(tmp_path / "made", "m", HANDLER).parent)
    with Endpoint(tmp_path) as server:
        assert server.invoke([1, 2]).json() == [2, 4]


def test_instances_that_are_no_matrix_of_numbers_take_the_general_path(tmp_path):
    rows = declare("input", "X", dims="[-1, 1]") + declare("output", "Y", dims="[-1, 1]")
    with Server(python_model(tmp_path, "m", tensors=rows)) as server:
        for instances, status in (([1, 2], 200), ([{"X": [1]}], 200), (["a"], 400), ([None], 400)):
            response = server.web.post("/v1/models/m:predict", json={"instances": instances})
            assert response.status_code == status, response.text
