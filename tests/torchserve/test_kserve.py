"""`modelport kserve`, and TorchServe's envelopes."""

import base64
import json
import subprocess

import pytest

from harness import ROOT, error, tensor, wait_for, write
from torchserves import GATED, OPEN, KServe, TorchServe, fault, mar, properties, refused, snapshot

CLIENTS = ROOT / ".venv/kserve/bin/python"
SEEN = """
def handle(data, context):
    why = data and context.get_request_header(0, "explain") == "True"
    return data and [{"why" if why else "saw": row, "of": len(data)} for row in data]
"""
REVERSED = "def handle(data, context): return data and [row['data'][::-1] for row in data]"
PAIRS = {"batchSize": 2, "maxBatchDelay": 60_000}


def with_kserves_client(protocol, address):
    if not CLIENTS.exists():
        pytest.skip("needs the kserve package; `make test` installs it")
    command = [CLIENTS, ROOT / "tests/support/kserve_client.py", protocol, address]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def pod(home, source, envelope, **env):
    for name in ("m", "pairs"):
        mar(home / "store", name, source)
    listed = json.loads(snapshot("m"))
    listed["models"] |= json.loads(snapshot("pairs", **PAIRS))["models"]
    env["TS_SERVICE_ENVELOPE"] = envelope
    with KServe(home, env=env, model_snapshot=json.dumps(listed)) as server:
        wait_for(lambda: server.web.get("/v2/health/ready").is_success)
        yield server


@pytest.fixture(scope="module")
def v1(tmp_path_factory):
    yield from pod(tmp_path_factory.mktemp("pod"), SEEN, "kserve", PROTOCOL_VERSION="")


@pytest.fixture(scope="module")
def v2(tmp_path_factory):
    yield from pod(tmp_path_factory.mktemp("pod"), REVERSED, "kservev2", PROTOCOL_VERSION="grpc-v2")


def test_kserves_v1_client(v1):
    rows = [1, {"data": "é"}]
    assert with_kserves_client("v1", v1.url) == {
        "live": True,
        "ready": True,
        "predict": {"predictions": [{"saw": row, "of": 2} for row in rows]},
        "explain": {"explanations": [{"why": row, "of": 2} for row in rows]},
    }


def test_kserves_v2_client(v2):
    result = {"id": "r1", "x": [3, 4, 1, 2], "text": ["cba"]}
    expected = {"up": [True, True], "ready": [True, False], "json": result, "binary": result}
    assert with_kserves_client("v2", v2.url) == expected


def test_kserves_grpc_client(v2):
    result = {"id": "r1", "x": [3, 4, 1, 2], "text": [base64.b64encode(b"abc").decode()[::-1]]}
    assert with_kserves_client("grpc", v2.address("gRPC KServe")) == {
        "up": [True, True],
        "typed": result,
        "raw": result,
        "name": "m",
        "changes": [True, False, True, True],
    }


def test_v1_requests_share_a_batch_and_a_bad_one_fails_alone(v1, pool):
    def send(*bodies):
        return list(pool.map(lambda b: v1.web.post("/v1/models/pairs:predict", content=b), bodies))

    one, two = send('{"instances": [1]}', '\ufeff{"instances": [2, 3]}')
    assert one.json() == {"predictions": [{"saw": 1, "of": 3}]}
    assert [row["saw"] for row in two.json()["predictions"]] == [2, 3]
    assert one.headers["Content-Type"] == "application/json"
    for body, cause in (('{"instances": ', "not valid JSON"), ('{"inputs": [1]}', "`instances`")):
        good, bad = send('{"instances": [1]}', body)
        assert good.json() == {"predictions": [{"saw": 1, "of": 1}]}
        assert cause in error(bad)


def test_v2_requests_share_a_batch_and_a_bad_one_fails_alone(v2, pool):
    def send(id, *tensors):
        return pool.submit(v2.post, "pairs", *tensors, id=id)

    first = send("a", tensor("x", "FP32", [0.1, 0.2], [-1]), tensor("t", "BYTES", ["ab"], [-1]))
    second = send("b", tensor("y", "BOOL", [True, False]))
    assert [t["data"] for t in first.result().json()["outputs"]] == [[0.2, 0.1], ["ba"]]
    assert second.result().json() == {
        "id": "b",
        "model_name": "pairs",
        "model_version": "1.0",
        "outputs": [{"name": "y", "datatype": "BOOL", "data": [False, True], "shape": [2]}],
    }
    good, bad = send("c", tensor("x", "INT64", [1])), send("d", tensor("x", "INT64", [1], [3]))
    assert good.result().json()["id"] == "c"
    assert "do not fill shape [3]" in error(bad.result())


def test_load_and_unload(v2):
    def change(action, name):
        return v2.web.post(f"/v2/repository/models/{name}/{action}")

    assert change("unload", "pairs").json() == {"name": "pairs", "unload": True}
    assert v2.web.get("/v1/models").json() == {"models": ["m"]}
    assert "does not exist" in error(v2.post("pairs"), 404)
    assert (v2.pids("pairs"), v2.web.get("/v2/health/ready").status_code) == ([], 200)
    assert change("load", "pairs").json() == {"name": "pairs", "load": True}
    assert (len(v2.pids("pairs")), v2.describe("pairs")["batchSize"]) == (1, 2)

    mar(v2.store, "new", REVERSED)
    mar(v2.store, "unfit", "import not_installed")
    change("load", "new").raise_for_status()
    assert v2.get("models/new")["versions"] == ["1.0"]
    assert "not_installed" in error(change("load", "unfit"), 500)
    for name in ("unfit/ready", "new/versions/2/ready"):
        error(v2.web.get(f"/v2/models/{name}"), 404)
    for name in ("absent", "%2e%2e", "%2ftmp"):
        error(change("load", name), 404)


def test_a_model_is_ready_only_once_its_handler_is(tmp_path, gate):
    mar(tmp_path / "store", "slow", GATED, f"gate: {gate.name}")
    write(tmp_path / "store/corrupt.mar", "")
    listed = snapshot("slow", "corrupt")
    with KServe(tmp_path, env={"KSERVE_LOGLEVEL": "error"}, model_snapshot=listed) as server:
        gate.wait_until_reached()
        assert server.web.get("/v1/models").json() == {"models": ["corrupt", "slow"]}
        for path in ("/v1/models/slow", "/v2/models/slow/ready", "/v2/health/ready"):
            assert "not ready" in error(server.web.get(path), 503)
        assert server.get("health/live") == {"live": True}
        gate.open()
        wait_for(lambda: server.ready("slow"))
        assert not server.ready("corrupt")
        assert "corrupt.mar cannot be unpacked" in server.log
        assert "is loaded" not in server.log
    assert not (tmp_path / "logs/config").exists()


@pytest.mark.parametrize("line", ["", "model_snapshot=", 'model_snapshot={"models": {}}'])
def test_with_no_model_listed_the_name_is_model(tmp_path, line):
    mar(tmp_path / "store", "other", SEEN)
    text = f"\ufeff{properties(service_envelope='kserve', job_queue_size='')}{line}\n"
    with KServe(tmp_path, text=text.replace("\n", "\r\n").encode()) as server:
        result = server.web.post("/v1/models/model:predict", json={"instances": [1]})
        assert result.json() == {"predictions": [{"saw": 1, "of": 1}]}


def test_reasons_not_to_start(tmp_path):
    output = refused(tmp_path, "\nmodel_snapshot={", name="kserve")
    assert "config.properties:2: `model_snapshot` is not valid JSON" in output
    for name in ("PROTOCOL_VERSION", "KSERVE_LOGLEVEL", "TS_SERVICE_ENVELOPE"):
        assert name in refused(tmp_path, "", name="kserve", env={name: "odd"})


def test_the_json_envelope(tmp_path):
    with TorchServe(tmp_path, *OPEN, service_envelope="json") as server:
        server.deploy("m", "def handle(data, context): return data and list(map(repr, data))")
        body = {"instances": [{"b64": "YQ=="}, {"image": {"b64": "Yg=="}, "n": 1}, 2]}
        assert server.ask("m", json=body).json() == {
            "predictions": ["b'a'", "{'image': b'b', 'n': 1}", "2"]
        }
        assert "base64" in fault(server.ask("m", json={"instances": [{"b64": 1}]}), 400)


def test_the_body_envelope_with_no_decoding(tmp_path):
    values = {"service_envelope": "body", "decode_input_request": "false"}
    with TorchServe(tmp_path, *OPEN, **values, ts_open_inference_protocol="true") as server:
        server.deploy("m", "def handle(data, context): return data and list(map(repr, data))")
        assert server.ask("m", json=[1]).text == "bytearray(b'[1]')"
        assert server.get("models/m/ready") == {"name": "m", "ready": True}
