"""Register, scale, describe and unregister, over HTTP and gRPC."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import grpc
import psutil
import pytest

from endpoints import wheel
from harness import ROOT, wait_for, write
from torchserves import (
    GATED,
    INFERENCE,
    OPEN,
    VERSION,
    TorchServe,
    fault,
    mar,
    prediction_request,
    prediction_response,
)

# It loads only while the file `marker`, beside the store, exists.
FICKLE = """
import os

def handle(data, context):
    assert data or os.path.exists(context.model_yaml_config["marker"]), "no marker"
    return data and ["up"]
"""


@pytest.fixture(scope="module")
def server(folder):
    for version in ("1.0", "2.0"):
        mar(folder / "store", "m", VERSION, version=version, saved_as=f"m{version}.mar")
    mar(folder / "store", "gated", GATED)
    listed = {"listed": {"1.0": {"batchSize": 5, "maxBatchDelay": 6, "responseTimeout": 7}}}
    with TorchServe(folder, *OPEN, models=json.dumps(listed)) as running:
        yield running


def status(response, code=200):
    assert response.status_code == code, response.text
    return response.json()["status"]


def grpc_error(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **fields)
    return f"{caught.value.code().name}: {caught.value.details()}"


def test_a_rollout_loses_no_request(server, pool):
    text = status(server.register("m1.0.mar", model_name="live", initial_workers=1))
    assert text == 'Model "live" Version: 1.0 registered with 1 initial workers'
    done, seen = threading.Event(), []

    def keep_asking():
        while not done.is_set():
            seen.append(server.text("live"))

    clients = [pool.submit(keep_asking) for _ in range(4)]
    try:
        status(server.register("m2.0.mar", model_name="live", initial_workers=2))
        status(server.scale("live", 3))
        assert "default version" in fault(server.admin.delete("/models/live"), 403)
        status(server.admin.put("/models/live/2.0/set-default"))
        assert status(server.scale("live/2.0", 1)).endswith("1 for model: live, version: 2.0")
        assert status(server.admin.delete("/models/live/1.0")) == 'Model "live" unregistered'
        wait_for(lambda: "2.0" in seen)
    finally:
        done.set()
    assert [client.result() for client in clients] == [None] * 4
    assert fault(server.ask("live/1.0", "x"), 404).startswith("ModelVersionNotFound")


def test_scaling_keeps_the_workers_that_stay_and_lets_the_others_finish(server, pool, gate):
    status(server.register("gated.mar", model_name="elastic", initial_workers=1))
    (first,) = server.pids("elastic")
    status(server.scale("elastic", 2))
    assert server.pids("elastic")[0] == first
    status(server.scale("elastic", 1, max_worker=3))
    second = server.pids("elastic")[1]

    assert server.text("elastic") == str(first)  # so the second is next
    held = pool.submit(server.text, "elastic", gate.name)
    gate.wait_until_reached()
    shrinking = pool.submit(server.scale, "elastic", 1)
    wait_for(lambda: server.describe("elastic")["workers"][1]["status"] == "UNLOADING")
    assert server.text("elastic") == str(first)
    gate.open()
    assert (held.result(), shrinking.result().status_code) == (str(second), 200)
    assert server.pids("elastic") == [first]
    assert not psutil.pid_exists(second)

    status(server.scale("elastic", 0))
    assert "has no worker" in fault(server.ask("elastic", "x"), 503)
    assert server.admin.get("/v1/models/elastic").json() == {"name": "elastic", "ready": False}
    status(server.scale("elastic", 1, synchronous="false"), 202)
    assert server.text("elastic") != str(first)


def test_a_scale_that_fails_changes_nothing(server):
    marker = write(server.home / "marker", "")
    server.deploy("fickle", FICKLE, config=f"marker: {marker}")
    before = server.describe("fickle")
    marker.unlink()
    assert "no marker" in fault(server.scale("fickle", 3), 500)
    after = server.describe("fickle")
    assert (after["minWorkers"], server.pids("fickle")) == (1, [before["workers"][0]["pid"]])
    assert server.text("fickle") == "up"


def test_workers_that_fail_in_the_background_are_retried(server):
    marker = server.home / "later"
    mar(server.store, "retried", FICKLE, f"marker: {marker}")
    status(server.register("retried.mar", initial_workers=1, synchronous="false"), 202)
    assert "it raised AssertionError" in fault(server.ask("retried", "x"), 503)
    assert "it raised AssertionError" in server.describe("retried")["failure"]
    assert "AssertionError: no marker" in server.log
    assert server.web.get("/ping").json() == {"status": "Healthy"}
    marker.touch()
    wait_for(lambda: server.ask("retried", "x").text == "up")


def test_ping_fails_once_a_model_has_run_out_of_retries(server):
    mar(server.store, "hopeless", FICKLE, "marker: /absent\nmaxRetryTimeoutInSec: 0")
    status(server.register("hopeless.mar", initial_workers=1, synchronous="false"), 202)
    fault(server.ask("hopeless", "x"), 503)
    assert status(server.web.get("/ping"), 500) == "Unhealthy"
    status(server.admin.delete("/models/hopeless"))
    assert status(server.web.get("/ping")) == "Healthy"


def test_unregistering_cancels_a_load(server, pool, gate):
    mar(server.store, "slow", GATED, f"gate: {gate.name}")
    loading = pool.submit(server.register, "slow.mar", initial_workers=1)
    gate.wait_until_reached()
    status(server.admin.delete("/models/slow"))
    assert "unloaded while" in fault(loading.result(), 500)
    assert "within 1 s" in fault(
        server.register("slow.mar", initial_workers=1, startup_timeout=1), 500
    )
    gate.open()
    status(server.register("slow.mar", initial_workers=1))


def test_where_settings_come_from(server):
    keys = ("batchSize", "maxBatchDelay", "responseTimeout", "startupTimeout", "minWorkers")
    mar(
        server.store,
        "own",
        config="{batchSize: 2, responseTimeout: 3, minWorkers: 1, maxWorkers: 4}",
    )
    asked = {"batch_size": 8, "max_batch_delay": 0, "response_timeout": 9, "startup_timeout": 10}
    status(server.register("own.mar", **asked, initial_workers=2))
    assert [server.describe("own")[key] for key in keys] == [8, 0, 3, 10, 1]
    status(server.admin.post("/models", json={"url": "m1.0.mar", "model_name": "listed"}))
    assert [server.describe("listed")[key] for key in keys] == [5, 6, 7, 120, 0]


@pytest.mark.parametrize(
    ("call", "code", "text"),
    [
        ("POST /models", 400, "BadRequest: Parameter url is required."),
        ("POST /models?url=", 404, "ModelNotFound: empty url"),
        ("POST /models?url=no.mar", 404, "ModelNotFound: Model not found at: no.mar"),
        ("POST /models?url=/", 400, "InvalidModel: Model name is not defined."),
        ("POST /models?url=%00", 404, "ModelNotFound"),
        ("POST /models?url=../store/m1.0.mar", 404, "ModelNotFound: Relative path"),
        ("POST /models?url=http://127.0.0.1:1/m.mar", 404, "ModelNotFound: Given URL"),
        ("POST /models?url=file:///no/m.mar", 400, "DownloadArchive"),
        ("POST /models?url=m1.0.mar&batch_size=x", 400, "BadRequest: Parameter batch_size is `x`"),
        ("POST /models?url=m1.0.mar&initial_workers=99999", 400, "BadRequest: Parameter initial"),
        ("POST /models?url=m1.0.mar&runtime=c", 400, "BadRequest: Invalid RuntimeType value: c"),
        ("PUT /models/no", 404, "ModelNotFound: Model not found: no"),
        ("PUT /models/no?min_worker=2&max_worker=1", 400, "BadRequest: max_worker cannot be less"),
        ("PUT /models/no/1/set-default", 404, "ModelNotFound"),
        ("DELETE /models", 405, "MethodNotAllowed"),
        ("GET /ping", 404, "ResourceNotFound"),
    ],
)
def test_rejections(server, call, code, text):
    assert fault(server.admin.request(*call.split()), code).startswith(text)


def test_a_web_page_cannot_register(server):
    response = server.admin.post("/models?url=m1.0.mar", headers={"Origin": "http://127.0.0.1:1"})
    assert "web page" in fault(response, 403)


def test_paging(server):
    for name in "cab":
        status(server.register("m1.0.mar", model_name=f"page_{name}"))
    assert "already registered" in fault(server.register("m1.0.mar", model_name="page_a"), 409)
    names, listed, page = server.names(), [], {"nextPageToken": "0"}
    while "nextPageToken" in page:
        page = server.admin.get(f"/models?limit=2&next_page_token={page['nextPageToken']}").json()
        listed += [model["modelName"] for model in page["models"]]
    assert listed == names == sorted(names)


def test_a_model_file_can_be_registered_and_scaled(server):
    write(server.store / "iris.onnx", (ROOT / "examples/models/iris/1/model.onnx").read_bytes())
    status(server.register("iris.onnx", initial_workers=1))
    status(server.scale("iris", 2))
    assert len(server.pids("iris")) == 2
    (scores,) = server.ask("iris", files={"data": b"6.9,3.1,5.4,2.1"}).json()
    assert scores.index(max(scores)) == 2


def test_grpc_management(server):
    manage, name = server.manage, {"model_name": "by_grpc"}
    text = manage("RegisterModel", url="m1.0.mar", initial_workers=1, batch_size=3, **name)
    assert text == "Processing worker updates..."
    manage("RegisterModel", url="m2.0.mar", **name)
    assert "scaled to 1" in manage("ScaleWorker", model_version="2.0", synchronous=True, **name)
    manage("SetDefault", model_version="2.0", **name)
    assert server.predictions("by_grpc", data=b"x") == [b"2.0"]
    assert server.predictions("by_grpc/1.0", data=b"x") == [b"1.0"]
    listed = json.loads(manage("DescribeModel", model_version="all", **name))
    assert [(each["modelVersion"], each["batchSize"]) for each in listed] == [
        ("1.0", 3),
        ("2.0", 1),
    ]
    assert {"modelName": "by_grpc", "modelUrl": "m2.0.mar"} in json.loads(manage("ListModels"))[
        "models"
    ]
    assert grpc_error(manage, "RegisterModel", url="m2.0.mar", **name).startswith("ALREADY_EXISTS")
    for version in ("1.0", ""):
        manage("UnregisterModel", model_version=version, **name)
    assert grpc_error(manage, "DescribeModel", **name) == "NOT_FOUND: Model not found: by_grpc"
    assert grpc_error(server.predictions, "by_grpc") == "NOT_FOUND: Model not found: by_grpc"


def test_many_requests_on_one_grpc_call(server):
    server.deploy("echo")
    requests = [
        prediction_request(name, data=b"%d" % n) for n, name in enumerate(["echo", "no", "echo"])
    ]
    with server.channel() as channel:
        call = channel.stream_stream(f"/{INFERENCE}.InferenceAPIsService/StreamPredictions2")
        replies = list(map(prediction_response, call(iter(requests), timeout=60)))
    assert sorted((r.prediction, r.status.code) for r in replies) == [
        (b"", 5),
        (b"0", 0),
        (b"2", 0),
    ]


def test_downloads(tmp_path):
    origin, home = tmp_path / "origin", tmp_path / "home"
    mar(origin / "good", "m")
    mar(origin / "other", "o")
    write(origin / "good/cut.mar", (origin / "good/m.mar").read_bytes()[:200])
    handler = partial(SimpleHTTPRequestHandler, directory=origin)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        base = f"http://127.0.0.1:{web.server_port}"
        with TorchServe(home, *OPEN, allowed_urls=f"s3://.*, {base}/good/.*") as server:
            status(server.register(f"{base}/good/m.mar?signature=1", initial_workers=1))
            assert server.text("m", "hello") == "hello"
            again = server.register(f"{base}/good/m.mar", model_name="n")
            assert "already exists" in fault(again, 500)
            for url in (
                f"{base}/other/o.mar",
                f"{base}/good/%2e%2e/other/o.mar",
                f"file://{origin}/other/o.mar",
                f"{origin}/other/o.mar",
            ):
                assert fault(server.register(url), 404).startswith("ModelNotFound")
            assert "HTTP 404" in fault(server.register(f"{base}/good/no.mar"), 400)
            assert "cut.mar cannot be unpacked" in fault(
                server.register(f"{base}/good/cut.mar"), 400
            )
            assert [path.name for path in server.store.iterdir()] == ["m.mar"]
            status(server.admin.delete("/models/m"))
            assert not list(server.store.iterdir())
        web.shutdown()


@pytest.mark.thorough
def test_requirements_are_installed_once_and_only_when_asked(tmp_path):
    made = wheel(tmp_path, "tqdm", 99)
    source = "import tqdm\ndef handle(data, context): return [getattr(tqdm, 'VERSION', 'ours')]"
    options = {"requirements_file": "requirements.txt"}
    files = {"requirements.txt": made.name, made.name: made.read_bytes()}
    mar(tmp_path / "store", "m", source, files=files, extra_files=made.name, **options)
    mar(tmp_path / "store", "bad", files={"requirements.txt": "absent-package"}, **options)
    env = {"PIP_NO_INDEX": "1"}
    with TorchServe(tmp_path, *OPEN, "--models", "m.mar", env=env) as server:
        assert server.text("m") == "ours"
        assert "installed only with install_py_dep_per_model=true" in server.log
    with TorchServe(tmp_path, *OPEN, env=env, install_py_dep_per_model="true") as server:
        for name in "ab":
            status(server.register("m.mar", model_name=name, initial_workers=1))
            assert server.text(name) == "99"
        assert server.log.count("Installing") == 1
        assert "absent-package" in fault(server.register("bad.mar"), 400)
