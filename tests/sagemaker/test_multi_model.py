"""The calls that the platform makes on a multi-model endpoint."""

import sys

import psutil
import pytest

from endpoints import DOUBLER, TARGET, MultiModel, answer, pack, runtime, script
from harness import alive, ensemble, error, outputs, python_model, tensor, times, wait_for, write

ONE = {"inputs": [tensor("X", "INT32", [1])]}
PID = "import os\nmodel_fn = lambda path: 1\ntransform_fn = lambda *_: [os.getpid()]\n"
CALLER = """
def one(self, request):
    inputs = [pb.Tensor("X", get(request))]
    call = pb.InferenceRequest(model_name="step", requested_output_names=["Y"], inputs=inputs)
    assert pb.is_model_ready("step") and self.args["model_name"] == "caller"
    return pb.InferenceResponse(call.exec().output_tensors())
"""


@pytest.fixture(scope="module")
def server(folder):
    with MultiModel(folder) as server:
        yield server


def test_a_models_life(server):
    url = str(script(server.folder("life"), DOUBLER))
    entry = {"modelName": "life", "modelUrl": url}
    assert answer(server.add("life")) == answer(server.web.get("/models/life")) == entry
    assert "loaded already" in error(server.add("life"), 409)
    assert answer(server.ask("life", [1], **{TARGET: "other.tar.gz"})) == [2]
    assert server.delete("life").status_code == 200
    for gone in (server.web.get("/models/life"), server.ask("life", [1]), server.delete("life")):
        assert "no model `life`" in error(gone, 404)
    script(server.folder("life"), DOUBLER.replace("return 2", "return 3"))
    server.must_add("life")
    assert answer(server.ask("life", [1])) == [3]


def test_two_loads_at_once_are_one_load_and_a_409(server, gate, pool):
    slow = f"""
    def initialize(self, args):
        open({gate.name!r} + ".reached", "w").close()
        while not os.path.exists({gate.name!r} + ".open"):
            time.sleep(0.01)
    """
    python_model(server.folder("twice"), "m", slow)
    first = pool.submit(server.add, "twice")
    gate.wait_until_reached()
    assert server.add("twice").status_code == 409
    assert server.web.get("/ping").status_code == 200
    gate.open()
    assert first.result().status_code == 200


def test_pages_hold_each_model_once_whatever_goes_meanwhile(tmp_path):
    with MultiModel(tmp_path) as server:
        url, names = script(server.folder("shared"), DOUBLER), ["a", "b & c", "d", "e", "é"]
        for name in names:
            answer(server.add(name, url))
        seen, query = [], {"limit": 2}
        while query.get("next_page_token", 1):
            page = answer(server.web.get("/models", params=query))
            seen += [model["modelName"] for model in page["models"]]
            query["next_page_token"] = page.get("nextPageToken")
            assert server.delete(seen[-1]).status_code == 200
        assert seen == names
        assert "nextPageToken" in error(server.web.get("/models?next_page_token=x"))


def test_archives_with_the_same_names_inside_keep_to_themselves(server):
    for name, factor in (("north", 2), ("south", 3)):
        top = server.folder(name) / "repository"
        python_model(top, "step", times(factor))
        python_model(top, "caller", CALLER)
        ensemble(top, "inner", "step X=X > Y=a", "caller X=a > Y=Y")
        ensemble(top, "outer", "inner X=X > Y=a", "step X=a > Y=Y")
    before = set(server.descendants())
    server.must_add("north")
    northern = {p for p in set(server.descendants()) - before if p.ppid() != server.process.pid}
    server.must_add("south")
    assert [outputs(server.ask(name, ONE))["Y"] for name in ("north", "south")] == [[8], [27]]
    assert server.ask("north%2Fstep", ONE).status_code == 404
    assert server.delete("north").status_code == 200
    assert len(northern) == 2
    assert not any(map(alive, northern))
    assert outputs(server.ask("south", ONE))["Y"] == [27]


def test_a_failed_ensemble_leaves_no_member_and_several_models_need_a_way_in(server):
    top = server.folder("half")
    python_model(top, "good", times(2))
    python_model(top, "bad", "def initialize(self, args): raise KeyError('vocabulary')")
    assert "`bad`, `good`, and no one ensemble" in error(server.add("half"))
    ensemble(top, "graph", "good X=X > Y=a", "bad X=a > Y=Y")
    before = set(server.descendants())
    assert "vocabulary" in error(server.add("half"))
    assert all(p.ppid() == server.process.pid for p in set(server.descendants()) - before)
    assert server.web.get("/ping").status_code == 200


def test_delete_waits_for_a_running_request_and_then_for_the_process(server, gate, pool):
    body = "def one(self, request): pause(request); return reply(Y=np.int32([os.getpid()]))"
    python_model(server.folder("busy"), "m", body)
    server.must_add("busy")
    running = pool.submit(server.ask, "busy", ONE | {"parameters": {"gate": gate.name}})
    gate.wait_until_reached()
    deleted = pool.submit(server.delete, "busy")
    wait_for(lambda: server.web.get("/models/busy").status_code == 404)
    assert (server.add("busy").status_code, deleted.done()) == (409, False)
    gate.open()
    assert deleted.result().status_code == 200
    assert not psutil.pid_exists(outputs(running.result())["Y"][0])


def test_delete_kills_a_model_that_outlasts_its_patience(tmp_path, gate, pool):
    class Impatient(MultiModel):
        start = """if True:
            from modelport.cli.main import main
            from modelport.protocols.sagemaker import multi_model
            multi_model._DELETE_GRACE_PERIOD = 0.2
            main()
            """
        program = (sys.executable, "-c", start, "sagemaker", "serve")

    with Impatient(tmp_path) as server:
        python_model(server.folder("hung"), "m", times(2))
        server.must_add("hung")
        running = pool.submit(server.ask, "hung", ONE | {"parameters": {"gate": gate.name}})
        gate.wait_until_reached()
        assert server.delete("hung").status_code == 200
        assert len(server.descendants()) == 1  # the template
        assert "it was unloaded" in error(running.result(), 503)


EXHAUSTIONS = [
    "bytearray(1 << 60)",
    "numpy.ones(1 << 57)",
    "fail(RuntimeError('CUDA out of memory. Tried to allocate 2 GiB'))",
    "os.kill(os.getpid(), 9)",
]


@pytest.mark.parametrize(
    ("action", "statuses"),
    [
        *((a, (507, 507)) for a in EXHAUSTIONS),
        ("fail(KeyError('ROOM'))", (400, 500)),
        ("os._exit(1)", (400, 503)),
    ],
)
def test_only_running_out_of_memory_is_a_507(server, action, statuses):
    start = f"import os, numpy\ndef fail(error): raise error\ndef act(*_): {action}\n"
    script(server.folder("OOM"), start + "model_fn = act")
    assert server.add("OOM").status_code == statuses[0]
    script(
        server.folder("OOM"),
        start + "model_fn = lambda path: 1\npredict_fn = act",
    )
    server.must_add("OOM")
    assert server.ask("OOM", [1]).status_code == statuses[1]
    assert server.ask("OOM", "out of memory,1\n1,1", "text/csv").status_code == 400
    assert server.delete("OOM").status_code == 200


def test_a_url_must_lead_into_the_models_folder(server, tmp_path):
    outside, models = script(tmp_path / "model", PID), server.root / "models"
    (models / "link").symlink_to(tmp_path)
    beside = script(server.root / "models2/model", PID)
    for url in (
        outside,
        models / "link/model",
        f"{models}/../models2/model",
        beside,
        models,
        "s3://b/m",
    ):
        assert "inside the models folder" in error(server.add("far", url))
    assert "does not exist" in error(server.add("far", models / "absent"))
    script(server.folder("near"), PID)
    assert server.add("near", "/opt/ml/models/near/model").status_code == 200


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[]", "`model_name`"),
        ('{"model_name": "a"}', "`url`"),
        ('{"model_name": "a\\nb", "url": "/"}', "`model_name`"),
        ('{"model_name": "a", "url": "/\\u0000"}', "`url`"),
        ('{"model_name": "a/b", "url": "/"}', "without `/`"),
        ("{", "not valid JSON"),
    ],
)
def test_a_wrong_load_call(server, body, message):
    assert message in error(server.web.post("/models", content=body))


def test_a_web_page_cannot_load_a_model(server):
    assert (
        server.add("page", script(server.folder("page"), PID), Origin="http://a.test").status_code
        == 403
    )


def test_an_archive_loads_and_boto3_finds_it_by_the_target_that_it_was_loaded_for(server):
    members = {"top/code/inference.py": DOUBLER, "top/code/._inference.py": b"\0\5", "._top": b"\0"}
    url = pack(server.root / "models/hash/model.tar.gz", members)
    answer(server.add("hash", url, **{TARGET: "tenants/a.tar.gz"}))
    got = runtime(server).invoke_endpoint(
        EndpointName="any", TargetModel="tenants/a.tar.gz", Body="[4]"
    )
    assert got["Body"].read() == b"[8]"


def test_one_submitted_program_serves_every_model(tmp_path):
    write(tmp_path / "src/run.py", DOUBLER.replace("return 2", "return int(open('n').read())"))
    given = {"SAGEMAKER_PROGRAM": "run.py", "SAGEMAKER_SUBMIT_DIRECTORY": tmp_path / "src"}
    with MultiModel(tmp_path, "--on-demand", "--idle-unload=0.2", **given) as server:
        for name in "23":
            write(server.folder(name) / "n", name)
            server.must_add(name)
        wait_for(lambda: server.log.count("is unloaded") == 2)
        assert [answer(server.ask(name, [1])) for name in "23"] == [[2], [3]]
