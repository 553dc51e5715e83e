"""Loading and unloading by calls."""

import base64
import json
import os
import shutil
import threading

import pytest

from harness import (
    PRELUDE,
    X_TO_Y,
    Server,
    declare,
    ensemble,
    error,
    failure,
    python_model,
    times,
    wait_for,
    write,
)

EXPLICIT = "--model-control-mode=explicit"
CONFIG = {
    "backend": "python",
    "input": [{"name": "X", "data_type": "TYPE_INT32", "dims": [-1]}],
    "output": [{"name": "Y", "data_type": "TYPE_INT32", "dims": [-1]}],
}
BROKEN = "def initialize(self, args): raise OSError('no weights')"
MANAGER = """
def initialize(self, args):
    pb.load_model("helper")

def one(self, request):
    exec(params(request)["code"])
    return reply(Y=get(request))
"""


@pytest.fixture(scope="module")
def server(folder):
    python_model(folder, "untouched")
    with Server("--model-repository", folder, EXPLICIT, "--model-load-thread-count=1") as running:
        yield running


@pytest.fixture
def add(server, folder):
    def make(name, body=times(2), **options):  # noqa: B008
        python_model(folder, name, body, **options)
        server.load(name)

    return make


def slow_start(gate, factor=2):
    return f"""
def initialize(self, args):
    open({gate.name + ".reached"!r}, "w").close()
    while not os.path.exists({gate.name + ".open"!r}):
        time.sleep(0.01)

{times(factor)}
"""


def is_ready(server):
    return server.web.get("/v2/health/ready").status_code == 200


@pytest.mark.parametrize("protocol", ["client", "grpc"])
def test_load_index_and_unload_through_the_client(server, folder, protocol):
    python_model(folder, protocol, times(3))
    with getattr(server, protocol)() as client:
        client.load_model(protocol)
        assert (server.y(protocol), server.index(protocol)) == ([3], {"1": "READY"})
        rows = client.get_model_repository_index(
            **({"as_json": True} if protocol == "grpc" else {})
        )
        rows = rows["models"] if protocol == "grpc" else rows
        assert {"name": "untouched"} in rows
        assert {"name": protocol, "version": "1", "state": "READY"} in rows
        for name in (protocol, protocol, "untouched", "absent"):
            client.unload_model(name)
        assert failure(server.y, protocol) == f"NOT_FOUND: Model `{protocol}` is not loaded"
        assert "There is no model `absent` to load" in failure(client.load_model, "absent")
    wait_for(lambda: server.index(protocol) == {"1": "UNAVAILABLE unloaded"})
    ready = server.web.post("/v2/repository/index", json={"ready": True}).json()
    assert {protocol, "untouched"}.isdisjoint(row["name"] for row in ready)
    assert is_ready(server)


def test_reloads_under_load_lose_no_request_and_leave_no_process(server, folder, add, pool):
    batching = {
        "extra": "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 2000 }"
    }
    add("rolling", times(1), **batching)
    ensemble(folder, "around", "rolling X=X > Y=a", "rolling X=a > Y=Y", extra="max_batch_size: 4")
    server.load("around")
    processes, done = len(server.descendants()), threading.Event()

    def traffic(model):
        seen = []
        while not done.is_set():
            seen += server.y(model, [[1]])[0]
        return seen

    clients = [pool.submit(traffic, model) for model in ("rolling", "around") * 3]
    try:
        for factor in range(2, 8):
            add("rolling", times(factor), versions=(factor // 2,), **batching)
            assert (server.y("rolling", [[1]]), server.y("around", [[1]])) == (
                [[factor]],
                [[factor**2]],
            )
    finally:
        done.set()
    for power, client in zip((1, 2) * 3, clients, strict=True):
        assert client.result() == sorted(client.result())
        assert set(client.result()) <= {factor**power for factor in range(1, 8)}
    wait_for(lambda: len(server.descendants()) <= processes)


def test_a_reload_sees_an_edit_that_keeps_the_size_and_time_of_a_file(server, folder, add):
    helper = write(folder / "edited/1/helper.py", "FACTOR = 2")
    add("edited", "def one(self, r): import helper; return reply(Y=get(r) * helper.FACTOR)")
    assert server.y("edited") == [2]
    before = helper.stat()
    os.utime(write(helper, "FACTOR = 3"), ns=(before.st_atime_ns, before.st_mtime_ns))
    server.load("edited")
    assert (server.y("edited"), server.stats("edited")["inference_count"]) == ([3], 2)


def test_the_old_version_serves_until_the_new_one_is_warm(server, folder, add, gate, pool):
    add("warming")
    python_model(folder, "warming", slow_start(gate, 5), versions=(2,))
    loading = pool.submit(server.load, "warming")
    gate.wait_until_reached()
    assert server.index("warming") == {"1": "READY", "2": "LOADING"}
    assert (server.y("warming"), is_ready(server)) == ([2], True)
    gate.open()
    loading.result()
    assert server.y("warming") == [5]


@pytest.mark.parametrize(
    ("change", "row", "reason"),
    [
        ({"body": BROKEN, "versions": (2,)}, "2", "OSError: no weights"),
        ({"extra": "nonsense"}, None, "steady/config.pbtxt:4: ModelConfig has no field `nonsense`"),
    ],
)
def test_a_failed_reload_changes_nothing_but_the_index(server, folder, add, change, row, reason):
    shutil.rmtree(folder / "steady", ignore_errors=True)
    add("steady")
    python_model(folder, "steady", **change)
    assert error(server.control("load", "steady")) == f"Model `steady` failed to load: {reason}"
    assert server.index("steady").items() >= {"1": "READY", row: f"UNAVAILABLE {reason}"}.items()
    assert (server.y("steady"), is_ready(server)) == ([2], True)


def test_a_failed_first_load_holds_readiness_until_it_is_withdrawn(server, folder):
    python_model(folder, "stillborn", BROKEN)
    assert "no weights" in error(server.control("load", "stillborn"))
    assert not is_ready(server)
    server.control("unload", "stillborn")
    assert is_ready(server)


def test_an_unload_returns_at_once_and_finalizes_after_the_last_response(
    server, add, gate, pool, tmp_path
):
    mark = tmp_path / "finalized"
    add("leaving", f"{times(4)}\ndef finalize(self): open({str(mark)!r}, 'w').close()")
    running = pool.submit(server.y, "leaving", parameters={"gate": gate.name})
    gate.wait_until_reached()
    queued = pool.submit(server.y, "leaving")
    wait_for(lambda: server.queued("leaving"))
    assert server.control("unload", "leaving").status_code == 200
    assert (server.index("leaving"), mark.exists()) == ({"1": "UNLOADING"}, False)
    gate.open()
    assert (running.result(), queued.result()) == ([4], [4])
    wait_for(lambda: server.index("leaving") == {"1": "UNAVAILABLE unloaded"})
    assert mark.exists()


def test_an_unload_calls_off_a_load(server, folder, gate, pool):
    python_model(folder, "called_off", slow_start(gate))
    loading = pool.submit(server.control, "load", "called_off")
    gate.wait_until_reached()
    server.control("unload", "called_off")
    assert "unloaded while it was loading" in error(loading.result())
    assert server.index("called_off") == {"1": "UNAVAILABLE unloaded"}


def test_loads_of_one_model_take_turns(server, folder, pool):
    python_model(folder, "popular", times(2))
    list(pool.map(server.load, ["popular"] * 6))
    assert (server.y("popular"), server.index("popular")) == ([2], {"1": "READY"})


def test_a_models_own_config_can_be_changed_and_given_back(server, folder, add):
    python_model(folder, "pinned", times(1))
    add("pinned", versions=(2,))
    config = server.get("models/pinned/config") | {
        "version_policy": {"specific": {"versions": [1]}}
    }
    server.load("pinned", config=json.dumps(config))
    assert server.y("pinned") == [1]
    assert "Model `pinned`: the `config` parameter" not in server.log
    server.load("pinned")
    assert server.y("pinned") == [2]


@pytest.mark.parametrize("protocol", ["client", "grpc"])
def test_files_of_a_load_call_live_as_long_as_their_model(server, protocol):
    uploads = os.path.join(os.environ["MODELPORT_CACHE_DIR"], "v2/uploads")
    files = {"file:1/model.py": (PRELUDE + "    " + times(9)).encode(), "file:a/b/c": bytes(10**6)}
    with getattr(server, protocol)() as client:
        client.load_model("uploaded", config=json.dumps(CONFIG), files=files)
    assert (server.y("uploaded"), server.index("uploaded")) == ([9], {"1": "READY"})
    assert len(os.listdir(uploads)) == 1
    server.control("unload", "uploaded")
    wait_for(lambda: not os.listdir(uploads))


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("m", {"file:1/model.py": "eA=="}, "need a `config`"),
        ("m", {"config": "{"}, "the `config` parameter is not valid"),
        ("m", {"config": "[]"}, "expected a JSON object"),
        ("m", {"config": '{"inputs": []}'}, 'no field named "inputs"'),
        ("m", {"config": {}}, "expected `config` with JSON text"),
        ("m", {"other": "x"}, "cannot take `other` as str"),
        ("m", {"config": "{}", "file:a": "!"}, "not base64"),
        ("m", {"config": "{}", "file:../a": "eA=="}, "stays inside"),
        ("m", {"config": "{}", "file:/a": "eA=="}, "stays inside"),
        ("m", {"config": "{}", "file:a": "eA==", "file:a/b": "eA=="}, "as a file, and as a folder"),
        ("%2E%2E", {"config": "{}", "file:a": "eA=="}, "cannot be a model's name"),
        ("a%2Fb", {"config": "{}", "file:a": "eA=="}, "cannot be a model's name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_load_call_that_is_rejected(server, name, parameters, message):
    assert message in error(server.control("load", name, **parameters))
    assert is_ready(server)


def test_a_failed_upload_names_no_path_of_ours(server):
    source = base64.encodebytes(b"x = 1\n" * 50).decode()  # in lines, as MIME has it
    told = error(
        server.control("load", "bad", config=json.dumps(CONFIG), **{"file:1/model.py": source})
    )
    assert "failed to load: bad/1/model.py must define" in told
    server.control("unload", "bad")


def test_dependents_go_unless_something_else_needs_them(server, folder, add):
    add("named")
    for name in ("private", "common"):
        python_model(folder, name, times(3))
    ensemble(folder, "inner", "private X=X > Y=a", "common X=a > Y=Y")
    ensemble(folder, "outer", "inner X=X > Y=a", "named X=a > Y=Y")
    ensemble(folder, "other", "common X=X > Y=Y")
    server.load("outer")
    server.load("other")
    assert server.y("outer") == [18]
    server.control("unload", "outer", unload_dependents=True)
    ready = [
        name for name in ("outer", "inner", "private", "common", "named") if server.ready(name)
    ]
    assert ready == ["common", "named"]
    server.control("unload", "other")
    assert server.ready("common")


def test_an_ensemble_goes_and_comes_back_with_its_step(server, folder, add, gate, pool):
    add("first")
    add("second")
    ensemble(folder, "pair", "first X=X > Y=a", "second X=a > Y=Y")
    ensemble(folder, "above", "pair X=X > Y=Y")
    server.load("above")
    held = pool.submit(server.y, "above", parameters={"gate": gate.name})
    gate.wait_until_reached()
    server.control("unload", "second")
    assert (server.ready("pair"), server.ready("above"), is_ready(server)) == (False, False, True)
    gate.open()
    assert held.result() == [4]
    wait_for(lambda: server.index("second") == {"1": "UNAVAILABLE unloaded"})
    add("second", times(5))
    assert server.y("above") == [10]


def test_an_ensemble_keeps_its_step_while_the_new_version_does_not_fit(server, folder, add):
    add("changing")
    ensemble(folder, "loyal", "changing X=X > Y=Y")
    server.load("loyal")
    renamed = "def one(self, r): return reply(Z=get(r) * 7)"
    add("changing", renamed, tensors=declare("input", "X") + declare("output", "Z"), versions=(2,))
    assert server.y("loyal") == [2]
    assert "Model `loyal` keeps the earlier versions of its steps" in server.log
    ensemble(folder, "loyal", "changing X=X > Z=Y", tensors=X_TO_Y)
    server.load("loyal")
    assert server.y("loyal") == [7]
    wait_for(lambda: server.index("changing")["1"] == "UNAVAILABLE unloaded")


def test_a_model_manages_others_even_while_it_holds_the_only_turn_to_load(server, folder, add):
    python_model(folder, "helper", times(6))
    add("manager", MANAGER)
    assert server.y("helper") == [6]

    def run(code):
        return server.send("manager", [1], code=code)

    files = {"file:1/model.py": (PRELUDE + "    " + times(8)).encode()}
    assert run(f"pb.load_model('made', {json.dumps(CONFIG)!r}, {files!r})").status_code == 200
    assert server.y("made") == [8]
    assert run("pb.unload_model('made'); assert not pb.is_model_ready('made')").status_code == 200
    assert "There is no model `absent` to load" in error(run("pb.load_model('absent')"), 500)
    assert run("pb.load_model('manager')").status_code == 200
    python_model(folder, "vain", "def initialize(self, args): pb.load_model('vain')")
    assert "cannot load itself" in error(server.control("load", "vain"))
    server.control("unload", "vain")


@pytest.mark.parametrize("mode", ["none", "poll"])
def test_other_modes_name_the_flag(tmp_path, mode):
    with Server(python_model(tmp_path, "fixed"), f"--model-control-mode={mode}") as fixed:
        for action in ("load", "unload"):
            assert "--model-control-mode explicit" in error(fixed.control(action, "fixed"), 503)
        assert fixed.index("fixed") == {"1": "READY"}
