"""Ensembles: graphs of models behind one name."""

import time

import pytest
import tritonclient.grpc as triton

from harness import (
    COUNT,
    DECOUPLED,
    TOLERANT,
    X_TO_Y,
    Server,
    declare,
    ensemble,
    error,
    events,
    failure,
    ints,
    python_model,
    times,
    wait_for,
)

ADD = """
def one(self, request):
    other = pb.get_input_tensor_by_name(request, "B")
    if get(request, "A").flat[0] == params(request).get("refuse"):
        return pb.InferenceResponse(error=pb.TritonError("not that", pb.TritonError.INVALID_ARG))
    return reply(Y=get(request, "A") + (1000 if other is None else other.as_numpy()))
"""
JITTER = """
def one(self, request):
    time.sleep(0.02 * (get(request).item() % 3 == 0))
    return reply(Y=get(request))
"""
CALLER = """
def one(self, request):
    call = pb.InferenceRequest(
        model_name=params(request)["model"], requested_output_names=["Y"], inputs=request.inputs()
    )
    response = call.exec()
    return pb.InferenceResponse(response.output_tensors(), response.error())
"""
TWO_OUT = X_TO_Y + declare("output", "Z")
OPTIONAL_B = declare("input", "B", extra="optional: true")
GRAPHS = {
    "diamond": (["add A=l B=Z > Y=Y", "double X=X > Y=l", "triple X=X > Y=Z"], TWO_OUT),
    "nested": (["diamond X=X > Y=a", "diamond X=a > Z=Y"], X_TO_Y),
    "maybe": (["add A=X B=B > Y=Y"], X_TO_Y + OPTIONAL_B),
    "pinned": (["double:1 X=X > Y=Y"], X_TO_Y),
    "bridged": (["rows X=X > Y=Y"], X_TO_Y),
    "mixed": (
        ["count X=X > Y=i", "triple X=X > Y=t", "jitter X=i > Y=j", "add A=j B=t > Y=Y"],
        X_TO_Y,
    ),
    "twice": (["count X=X > Y=i", "count X=i > Y=Y"], X_TO_Y),
    "relay": (["count X=X > Y=i", "add A=i > Y=Y"], X_TO_Y),
    "loop": (["double X=X > Y=a", "caller X=a > Y=Y"], X_TO_Y),
}
BROKEN = {
    "cyclic": (["add A=X B=b > Y=Y", "double X=Y > Y=b"], "a cycle among steps `add`, `double`"),
    "itself": (["itself X=X > Y=Y"], "in a cycle: itself -> itself"),
    "ping": (["pong X=X > Y=Y"], "in a cycle"),
    "pong": (["ping X=X > Y=Y"], "in a cycle"),
    "orphan": (["absent X=X > Y=Y"], "it needs `absent`, which is not loaded"),
    "old": (["double:9 X=X > Y=Y"], "it needs version 9 of `double`"),
    "typed": (["floats X=X > Y=Y"], "is INT32 [-1] in `typed`, and FP32 [-1] in `floats`"),
    "shaped": (["matrix X=X > Y=Y"], "and INT32 [2, 2] in `matrix`"),
    "misnamed": (["double Z=X > Y=Y"], "`double` has no input `Z`; it has `X`"),
    "unfed": (["add B=X > Y=Y"], "maps nothing to its input `A`"),
    "unread": (["double X=nowhere > Y=Y"], "reads `nowhere`, which no input or step gives"),
    "unwritten": (["double X=X > Y=a"], "no step writes output `Y`"),
    "rewritten": (["double X=X > Y=Y", "triple X=X > Y=Y"], "tensor `Y` has two sources"),
    "unpaired": (["count X=X > Y=a", "count X=X > Y=b", "add A=a B=b > Y=Y"], "cannot be paired"),
    "rotten": (["rots X=X > Y=Y"], "its step `rots` failed to load: OSError: no weights"),
}


@pytest.fixture(scope="module")
def server(folder):
    python_model(folder, "double", times(20), "version_policy { all {} }")
    python_model(folder, "double", times(2), "version_policy { all {} }", versions=(2,))
    python_model(folder, "triple", "def one(self, request): return reply(Y=get(request) * 3)")
    python_model(
        folder, "add", ADD, tensors=declare("input", "A") + OPTIONAL_B + declare("output", "Y")
    )
    python_model(
        folder, "rows", "def one(self, r): return reply(Y=get(r)[:, ::-1])", "max_batch_size: 2"
    )
    python_model(folder, "jitter", JITTER, "instance_group { count: 3 kind: KIND_CPU }")
    python_model(folder, "count", COUNT, DECOUPLED)
    python_model(folder, "caller", CALLER)
    python_model(folder, "floats", tensors=declare("input", "X", "FP32") + declare("output", "Y"))
    python_model(
        folder, "matrix", tensors=declare("input", "X", dims="[2, 2]") + declare("output", "Y")
    )
    python_model(folder, "rots", "def initialize(self, args): raise OSError('no weights')")
    for name, (steps, tensors) in GRAPHS.items():
        ensemble(folder, name, *steps, tensors=tensors)
    for name, (steps, _) in BROKEN.items():
        ensemble(folder, name, *steps)
    ensemble(folder, "too_many", "rows X=X > Y=Y", extra="max_batch_size: 3")
    with Server(folder, *TOLERANT) as running:
        yield running


def test_steps_follow_their_data_and_keep_requests_apart(server, pool):
    assert {k: v.tolist() for k, v in server.infer("diamond", {"X": ints(1, 2)}).items()} == {
        "Y": [5, 10],
        "Z": [3, 6],
    }
    assert list(pool.map(lambda n: server.y("nested", [n]), range(40))) == [
        [15 * n] for n in range(40)
    ]
    assert server.get("models/nested")["platform"] == "ensemble"
    assert server.stats("nested")["inference_count"] == 40


def test_independent_steps_run_together_and_unneeded_ones_do_not_run(server, gate, pool):
    before = server.stats("triple")["execution_count"]
    held = pool.submit(server.y, "diamond", parameters={"gate": gate.name})
    gate.wait_until_reached()
    wait_for(lambda: server.stats("triple")["execution_count"] > before)
    only_z = server.call("diamond", [2], outputs=[triton.InferRequestedOutput("Z")])
    assert (only_z.as_numpy("Z").tolist(), only_z.as_numpy("Y"), held.done()) == ([6], None, False)
    gate.open()
    assert held.result() == [5]


def test_an_optional_input_a_named_version_and_a_step_that_batches(server):
    assert (server.y("maybe"), server.y("maybe", {"X": ints(1), "B": ints(2)})) == ([1001], [3])
    assert server.y("pinned") == [20]
    assert server.y("bridged", [1, 2, 3]) == [3, 2, 1]


def test_a_steps_error_keeps_its_code(server):
    assert (
        error(server.send("nested", [1], refuse=2)) == "Model `nested`: Model `diamond`: not that"
    )


def test_leaving_cancels_the_steps(server, gate, pool):
    pool.submit(server.y, "double", parameters={"gate": gate.name})
    gate.wait_until_reached()
    with server.talk() as stream:
        stream.send("nested")
        wait_for(lambda: server.queued("double") == 1)
    wait_for(lambda: server.queued("double") == 0)


def test_later_steps_run_for_each_response_in_order_and_see_earlier_tensors(server):
    assert server.get("models/mixed/config")["model_transaction_policy"] == {"decoupled": True}
    with server.talk() as stream:
        stream.send("mixed", [0], enable_empty_final_response=True)
        assert not stream.take()[0].get_response().outputs
        stream.send("mixed", [50])
        assert stream.ys(50) == [[150 + n] for n in range(50)]


def test_one_instance_may_serve_two_decoupled_steps(server):
    with server.stream("twice", X=40, parameters={"block": True}) as response:
        found = [event["Y"] for event in events(response)]
    assert sorted(found) == sorted(j for i in range(40) for j in range(i))


def test_an_error_ends_a_stream(server):
    with server.stream("relay", X=10**6, parameters={"refuse": 0}) as response:
        assert (response.status_code, b"not that" in response.read()) == (400, True)


def test_a_reader_that_stalls_holds_the_first_step_back(server, tmp_path):
    progress = tmp_path / "progress"
    parameters = {"progress": str(progress), "width": 100_000}
    with server.stream("relay", X=2000, parameters=parameters):
        wait_for(progress.exists)  # the model makes it after its first response
        sent = -1
        while sent != (sent := progress.stat().st_size):
            time.sleep(0.5)
        assert sent < 150
    wait_for(tmp_path.joinpath("progress.cancelled").exists)


def test_a_model_may_call_an_ensemble_unless_that_needs_its_own_instance(server):
    assert server.y("caller", parameters={"model": "nested"}) == [15]
    assert "raise `count`" in failure(server.y, "caller", parameters={"model": "loop"})


@pytest.mark.parametrize("name", BROKEN)
def test_a_graph_that_cannot_work_is_rejected_at_load(server, name):
    assert not server.ready(name)
    assert BROKEN[name][1] in server.index(name)["1"]
    assert f"Model `{name}` failed to load" in server.log


def test_an_ensemble_may_not_take_more_rows_than_a_step(server):
    assert "step `rows` takes at most 2" in server.index("too_many")["1"]
