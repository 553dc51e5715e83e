"""Sequence batching, implicit state and rescheduling."""

import json
import os
import signal

import numpy as np
import pytest
import tritonclient.grpc as triton

from harness import (
    DECOUPLED,
    TOLERANT,
    Server,
    declare,
    ensemble,
    error,
    failure,
    grpc_inputs,
    ints,
    python_model,
    wait_for,
    write,
)

# Y tells of the request's row in its batch, of every row's inputs, and of its sequence's total.
REPORTER = """
totals = {}

def execute(self, requests):
    rows = [{t.name(): t.as_numpy().tolist() for t in r.inputs()} for r in requests]
    rows = json.loads(json.dumps(rows, default=bytes.decode))
    results = []
    for row, request in enumerate(requests):
        pause(request)
        assert bool(request.requested_output_names()) == bool(request.correlation_id())
        id, x = request.correlation_id(), int(get(request).flat[0])
        if x == -1:
            raise ValueError("unlucky")
        self.totals[id] = (0 if request.flags() & 1 else self.totals.get(id, 0)) + x
        results.append(info(dict(row=row, rows=rows, total=self.totals[id], pid=os.getpid())))
    return results
"""
GROWING = """
def one(self, request):
    seen = np.concatenate([get(request, "SEEN"), get(request)], axis=-1)
    made = {"Y": seen, "SEEN_NEXT": seen, "N_NEXT": get(request, "N") + 1}
    response = reply(**{k: v for k, v in made.items() if k in request.requested_output_names()})
    if "later" in params(request):
        threading.Timer(0.05, request.get_response_sender().send, [response, FINAL]).start()
        return None
    return response
"""
ITERATIVE = """
left = {}

def execute(self, requests):
    decoupled = json.loads(self.args["model_config"]).get("model_transaction_policy")
    results = []
    for request in requests:
        pause(request)
        id = request.correlation_id()
        self.left[id] = (get(request).item() if request.flags() & 1 else self.left[id]) - 1
        response = reply(Y=np.array([[self.left[id], len(requests)]], np.int32))
        if self.left[id]:
            request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
        if decoupled:
            request.get_response_sender().send(response, 0 if self.left[id] else FINAL)
        results.append(None if self.left[id] else response)
    return None if decoupled else results
"""
CONTROLS = """control_input [
  { name: "S" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [-2, 1.5] } },
  { name: "E" control { kind: CONTROL_SEQUENCE_END bool_false_true: [false, true] } },
  { name: "R" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [3, 4] } },
  { name: "I" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_%s } } ]"""
STATES = """
state { input_name: "SEEN" output_name: "SEEN_NEXT" data_type: TYPE_INT32 dims: -1
  initial_state { name: "a" data_type: TYPE_INT32 dims: 2 data_file: "first" } }
state { input_name: "N" output_name: "N_NEXT" data_type: TYPE_INT32 dims: 1 }"""
TO_TEXT = declare("input", "X") + declare("output", "Y", "STRING")
A_MINUTE = "max_queue_delay_microseconds: 60000000"


def config(inner, rows=1, instances=1, idle=60):
    return f"""max_batch_size: {rows} instance_group {{ count: {instances} kind: KIND_CPU }}
    sequence_batching {{ max_sequence_idle_microseconds: {int(idle * 1e6)} {inner} }}"""


REPORTERS = {
    "direct": config(CONTROLS % "INT32", rows=3),
    "texts": config("oldest { max_candidate_sequences: 9 }" + CONTROLS % "STRING", rows=4),
    "spread": config("", instances=2),
    "single": config(""),
    "brief": config("", idle=0.1),
    "patient": config(f"direct {{ minimum_slot_utilization: 0.3 {A_MINUTE} }}", rows=10),
    "pairs": config(
        f"oldest {{ max_candidate_sequences: 4 preferred_batch_size: 2 {A_MINUTE} }}", 4
    ),
    "flat": config(CONTROLS % "UINT64", rows=0),
}
BROKEN = {
    "two_values": ('control_input { name: "S" control { int32_false_true: 1 } }', "two values"),
    "untyped": (
        'control_input { name: "I" control { kind: CONTROL_SEQUENCE_CORRID } }',
        "data_type",
    ),
    "fileless": (STATES, "first cannot be read"),
    "overfull": ("direct { minimum_slot_utilization: 2 }", "from 0 to 1"),
}


@pytest.fixture(scope="module")
def server(folder):
    for name, extra in REPORTERS.items():
        python_model(folder, name, REPORTER, extra, TO_TEXT)
    for name, (inner, _) in BROKEN.items():
        python_model(folder, name, extra=config(inner))
    shown = declare("input", "X") + declare("output", "Y") + declare("output", "N_NEXT")
    growing = python_model(folder, "growing", GROWING, config("oldest {}" + STATES, 4), shown)
    write(growing / "initial_state/first", ints(8, 9).tobytes())
    iterative = config("iterative_sequence: true oldest { max_candidate_sequences: 2 }", 2)
    python_model(folder, "again", ITERATIVE, iterative)
    python_model(folder, "tokens", ITERATIVE, iterative + DECOUPLED)
    python_model(folder, "unprepared", ITERATIVE, config(""))
    ensemble(folder, "wrapped", "spread X=X > Y=Y", tensors=TO_TEXT, extra="max_batch_size: 1")
    with Server(folder, "--model-control-mode=explicit", "--load-model=*", *TOLERANT) as running:
        yield running


def flags(id, marks):
    return {"sequence_id": id, "sequence_start": "<" in marks, "sequence_end": ">" in marks}


def step(server, model, id, marks="", x=1, **options):
    """`<` starts the sequence, and `>` ends it."""
    x = x if isinstance(x, list) else [[x]]
    return json.loads(server.y(model, x, **flags(id, marks), **options)[0])


def test_a_sequence_keeps_its_row_and_empty_rows_are_not_ready(server):
    assert [step(server, "direct", id, "<")["row"] for id in (7, 8, 9)] == [0, 1, 2]
    empty = {"X": [[0]], "S": [[-2]], "E": [[False]], "R": [[3]], "I": [[0]]}
    own = {"X": [[5]], "S": [[-2]], "E": [[True]], "R": [[4]], "I": [[8]]}
    assert step(server, "direct", 8, ">", 5)["rows"] == [empty, own]
    again = step(server, "direct", 10, "<>")
    assert (again["row"], again["rows"][1]["S"]) == (1, [[1.5]])
    assert [step(server, "direct", id, ">")["total"] for id in (7, 9)] == [2, 2]
    assert server.stats("direct")["inference_count"] == 7


def test_controls_of_a_model_that_does_not_batch(server):
    rows = step(server, "flat", 2**63 - 1, "<>", [1])["rows"]
    assert rows == [{"X": [1], "S": [1.5], "E": [True], "R": [4], "I": [2**63 - 1]}]


def test_a_batch_has_one_step_of_each_sequence(server, gate):
    with server.talk() as stream:
        stream.send("texts", [[0]], parameters={"gate": gate.name}, **flags("gate", "<>"))
        gate.wait_until_reached()
        for id, marks in [("a", "<"), ("a", ""), ("é", "<"), ("a", ">"), ("é", ">")]:
            stream.send("texts", [[1]], **flags(id, marks))
        wait_for(lambda: server.queued("texts") == 5)
        gate.open()
        results = [json.loads(y[0]) for y in stream.ys(6)[1:]]
    batches = ["".join(sorted(row["I"][0][0] for row in result["rows"])) for result in results]
    assert batches == ["aé", "aé", "aé", "a", "aé"]
    assert [result["total"] for result in results] == [1, 2, 1, 3, 2]


@pytest.mark.parametrize(("model", "count"), [("patient", 3), ("pairs", 2)])
def test_a_strategy_waits_for_as_many_steps_as_its_config_asks(server, pool, model, count):
    results = pool.map(lambda id: step(server, model, id, "<>"), range(1, count + 1))
    assert [len(result["rows"]) for result in results] == [count] * count


@pytest.mark.parametrize("model", ["spread", "wrapped"])
def test_many_sequences_take_turns_on_few_slots(server, pool, model):
    def whole(id):
        results = [step(server, model, id, marks, id) for marks in ("<", "", "", ">")]
        assert [result["total"] for result in results] == [id, 2 * id, 3 * id, 4 * id]
        (pid,) = {result["pid"] for result in results}
        return pid

    assert len(set(pool.map(whole, range(1, 25)))) == 2


def test_another_model_may_drive_a_sequence(server, folder):
    body = """
    def one(self, request):
        for marks in (pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, 0, 2):
            call = pb.InferenceRequest(
                model_name="texts", requested_output_names=["Y"], inputs=request.inputs(),
                correlation_id="mine", flags=marks,
            )
            response = call.exec()
        return pb.InferenceResponse(response.output_tensors(), response.error())
    """
    python_model(folder, "driver", body, "max_batch_size: 1", TO_TEXT)
    server.load("driver")
    assert server.info("driver", [[5]])["total"] == 15


def test_an_id_may_start_again_at_any_time(server):
    with server.talk() as stream:
        for marks in ("<", "", "<", ">", "<", ">"):
            stream.send("single", [[1]], **flags(4, marks))
        assert [json.loads(y[0])["total"] for y in stream.ys(6)] == [1, 2, 1, 2, 1, 2]


@pytest.mark.parametrize(
    ("model", "id", "marks", "x", "message"),
    [
        ("direct", 0, "<", 1, "expected a `sequence_id`"),
        ("direct", 5, "", 1, "must have the START flag"),
        ("direct", "five", "<", 1, "expected a number"),
        ("direct", 2**31, "<", 1, "expected 1 to 2147483647"),
        ("texts", 5, "<", 1, "expected a string"),
        ("direct", 5, "<", [[1], [2]], "the batch size is 2; expected 1"),
    ],
)
def test_a_step_that_is_rejected(server, model, id, marks, x, message):
    told = failure(step, server, model, id, marks, x)
    assert told.startswith(f"INVALID_ARGUMENT: Model `{model}`")
    assert message in told


def test_a_sequence_is_idle_only_between_its_steps(server, gate, pool):
    with server.talk() as stream:
        stream.send("brief", [[1]], parameters={"gate": gate.name}, **flags(1, "<"))
        stream.send("brief", [[1]], **flags(1, ""))
        gate.wait_until_reached()
        waiting = pool.submit(step, server, "brief", 2, "<>")
        with pytest.raises(TimeoutError):
            waiting.result(0.4)
        gate.open()
        assert [json.loads(y[0])["total"] for y in stream.ys(2)] == [1, 2]
    assert waiting.result()["total"] == 1
    told = error(server.send("brief", [[1]], sequence_id=1))
    assert "has ended or been idle too long" in told


def test_waiting_for_a_slot_ends_with_a_timeout_or_a_cancellation(server, pool):
    step(server, "single", 1, "<")
    assert "timeout expired" in failure(step, server, "single", 2, "<", timeout=1000)
    with server.grpc() as client:
        first = client.async_infer(
            "single", grpc_inputs(X=ints([1])), lambda **_: None, **flags(3, "<")
        )
        wait_for(lambda: server.queued("single") == 1)
        second = pool.submit(failure, step, server, "single", 3)
        wait_for(lambda: server.queued("single") == 2)
        first.cancel()
        assert "another of its requests was cancelled" in second.result()
    assert step(server, "single", 1, ">")["total"] == 2


def test_a_step_that_raises_runs_once_and_its_sequence_goes_on(server):
    step(server, "single", 1, "<")
    assert "unlucky" in failure(step, server, "single", 1, x=-1)
    assert step(server, "single", 1, ">")["total"] == 2


def test_a_dead_worker_ends_only_its_own_sequences(server, gate, pool):
    pid = step(server, "spread", 1, "<")["pid"]
    step(server, "spread", 2, "<")
    running = pool.submit(failure, step, server, "spread", 1, parameters={"gate": gate.name})
    gate.wait_until_reached()
    queued = pool.submit(failure, step, server, "spread", 1)
    backlog = pool.submit(step, server, "spread", 3, "<>")
    wait_for(lambda: server.queued("spread") == 2)
    os.kill(pid, signal.SIGKILL)
    assert "worker died while running" in running.result()
    assert "the sequence has ended, because its worker died" in queued.result()
    assert (backlog.result()["total"], step(server, "spread", 2, ">")["total"]) == (1, 2)
    assert "START" in failure(step, server, "spread", 1)


def test_a_sequence_finishes_on_the_version_that_it_began_on(server, folder):
    python_model(folder, "rolling", REPORTER, config(""), TO_TEXT)
    server.load("rolling")
    step(server, "rolling", 1, "<")
    python_model(folder, "rolling", REPORTER, config(""), TO_TEXT, versions=(2,))
    server.load("rolling")
    assert server.index("rolling") == {"1": "UNLOADING", "2": "READY"}
    results = [server.call("rolling", [[1]], **flags(*given)) for given in ((2, "<"), (1, ">"))]
    assert [result.get_response().model_version for result in results] == ["2", "1"]
    assert json.loads(results[1].as_numpy("Y")[0])["total"] == 2
    wait_for(lambda: server.index("rolling")["1"] == "UNAVAILABLE unloaded")


def test_an_unload_serves_the_backlog_and_waits_for_no_idle_sequence(server, folder, pool):
    python_model(folder, "leaving", REPORTER, config(""), TO_TEXT)
    server.load("leaving")
    step(server, "leaving", 1, "<")
    waiting = pool.submit(step, server, "leaving", 2, "<")
    wait_for(lambda: server.queued("leaving"))
    server.control("unload", "leaving")
    assert waiting.result(20)["total"] == 1
    wait_for(lambda: server.index("leaving") == {"1": "UNAVAILABLE unloaded"}, 20)


@pytest.mark.parametrize("parameters", [None, {"later": True}], ids=["returned", "sent later"])
def test_implicit_state_may_grow_and_is_shown_only_if_it_is_an_output(server, parameters):
    only_y = {"outputs": [triton.InferRequestedOutput("Y")]}
    steps = [
        (1, "<", 1, only_y),
        (2, "<", 5, {}),
        (1, "", 2, only_y),
        (1, ">", 3, {}),
        (2, ">", 6, {}),
    ]
    with server.talk() as stream:
        for id, marks, x, options in steps:
            stream.send("growing", [[x]], parameters=parameters, **flags(id, marks), **options)
        results = stream.take(5)
    seen = [result.as_numpy("Y")[0].tolist() for result in results]
    assert seen == [[8, 9, 1], [8, 9, 5], [8, 9, 1, 2], [8, 9, 1, 2, 3], [8, 9, 5, 6]]
    names = [[output.name for output in r.get_response().outputs] for r in results]
    assert (names[2], names[3], results[3].as_numpy("N_NEXT").item()) == (["Y"], ["Y", "N_NEXT"], 3)


def test_a_rescheduled_request_has_one_response(server, pool):
    assert [y[0][0] for y in pool.map(lambda n: server.y("again", [[n]]), range(1, 9))] == [0] * 8
    told = failure(server.y, "unprepared", [[2]], **flags(1, "<>"))
    assert "iterative_sequence: true" in told


def test_a_new_request_joins_the_batch_of_a_rescheduled_one(server, gate):
    with server.talk() as stream:
        stream.send("tokens", [[40]], request_id="long", parameters={"gate": gate.name})
        gate.wait_until_reached()
        stream.send("tokens", [[2]], request_id="short")
        wait_for(lambda: server.queued("tokens"))
        gate.open()
        results = stream.take(42)
    by_id = {
        id: np.concatenate([r.as_numpy("Y") for r in results if r.get_response().id == id])
        for id in ("long", "short")
    }
    assert by_id["long"][:, 0].tolist() == list(range(40))[::-1]
    assert by_id["short"].tolist() == [[1, 2], [0, 2]]


def test_a_request_that_is_rescheduled_into_a_broken_sequence_still_ends(server, gate, pool):
    options = {"parameters": {"gate": gate.name}, **flags(77, "<")}
    running = pool.submit(failure, server.y, "again", [[5]], **options)
    gate.wait_until_reached()
    with server.talk() as stream:
        stream.send("again", [[1]], **flags(77, ""))
        wait_for(lambda: server.queued("again") == 1)
    wait_for(lambda: server.queued("again") == 0)
    gate.open()
    assert "another of its requests was cancelled" in running.result()


def test_cancelling_frees_the_slot_of_a_request_that_would_go_on_for_ever(server):
    for _ in range(5):
        with server.talk() as stream:
            stream.send("tokens", [[10**9]])
            assert stream.ys(20)[-1][0][0] == 10**9 - 20


@pytest.mark.parametrize("name", BROKEN)
def test_a_config_that_cannot_work(server, name):
    reason = server.index(name)["1"]
    assert reason.startswith(f"UNAVAILABLE {name}/config.pbtxt:")
    assert BROKEN[name][1] in reason
