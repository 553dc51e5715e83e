"""Workers that die, hang, break and leak, as each dialect's clients see them, with --replay."""

import itertools
import os
import signal
import threading

import psutil
import pytest

import dialects
from dialects import BATCHED, on_every_dialect, paths, probe, raised, target, v2_grpc, v2_http
from harness import (
    COUNT,
    DECOUPLED,
    TOLERANT,
    Gate,
    Server,
    alive,
    error,
    events,
    one_line,
    python_model,
    wait_for,
)
from torchserves import OPEN, KServe, mar, snapshot


@pytest.fixture(scope="module")
def server(folder):
    for name in ("m", "fragile", "leaky", "besieged", "hopeless", *(f"b{n}" for n in range(9))):
        probe(folder, name)
    probe(folder, "once", no_replay="true")
    flags = "--replay", "--max-worker-memory=150MB", "--max-worker-failures=3"
    with Server(*paths(folder), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hasty")
    probe(folder, "m")
    probe(folder, "patient", execution_timeout=0)
    python_model(folder, "count", COUNT, DECOUPLED)
    with Server(
        *paths(folder), "--execution-timeout=1", env={"MODELPORT_REPLAY": "true"}
    ) as running:
        yield running


@pytest.fixture
def line_up(gate, pool):
    """Occupy the model's worker, and queue these texts behind it, in order."""

    def send(server, ask, name, *texts):
        futures = [pool.submit(ask, server, name, f"gate {gate.name}")]
        gate.wait_until_reached()
        for text in texts:
            futures.append(pool.submit(ask, server, name, text))
            wait_for(lambda: server.queued(target(ask, name)) == len(futures) - 1)
        return futures

    return send


@on_every_dialect
def test_a_killed_worker_fails_no_request(server, gate, line_up, ask):
    worker = psutil.Process(ask(server, "m", "hello").pid)
    held, queued = line_up(server, ask, "m", "behind")
    worker.kill()
    wait_for(lambda: not alive(worker))
    gate.open()
    assert (held.result().echo, queued.result().echo) == (f"gate {gate.name}", "behind")
    assert held.result().pid != worker.pid


@on_every_dialect
@pytest.mark.parametrize("culprit", ["crash", "raise"])
def test_a_request_that_crashes_or_raises_fails_alone(server, gate, line_up, ask, culprit):
    name = f"b{dialects.ALL.index(ask)}"
    _, before, bad, after = line_up(server, ask, name, "one", culprit, "two")
    gate.open()
    told = bad.result().fails(500)
    assert ("its worker died" if culprit == "crash" else raised(ask)) in told
    assert not any(sign in told for sign in ("Traceback", ".py"))
    assert (before.result().echo, after.result().echo) == ("one", "two")


@on_every_dialect
def test_a_request_that_hangs_fails_alone_and_its_worker_goes(hasty, pool, ask):
    worker = psutil.Process(ask(hasty, "m", "hello").pid)
    futures = [pool.submit(ask, hasty, "m", text) for text in ("one", "hang", "two")]
    status = 500 if "torchserve" in ask.__name__ else 504  # as TorchServe has it
    assert "did not respond within 1 s (--execution-timeout)" in futures[1].result().fails(status)
    assert (futures[0].result().echo, futures[2].result().echo) == ("one", "two")
    wait_for(lambda: not alive(worker))


def test_a_model_may_have_its_own_time_limit(hasty):
    assert v2_http(hasty, "patient", "sleep 1.5").echo == "sleep 1.5"


def test_a_stream_is_held_to_the_time_limit_between_its_responses(hasty, gate):
    with hasty.stream("count", X=2, gate=gate.name) as response:
        first, last = events(response)
    assert (first["Y"], "--execution-timeout" in last["error"]) == (0, True)


@pytest.mark.slow
def test_a_slow_reader_does_not_count_against_the_model(hasty):
    with hasty.stream("count", X=60, width=400_000, block=True) as response:
        assert v2_http(hasty, "patient", "sleep 2").status == 200
        assert [event["Y"][0] for event in events(response)] == list(range(60))


def test_a_model_may_forbid_reruns(server, gate, line_up):
    _, *futures = line_up(server, v2_grpc, "once", "one", "crash")
    gate.open()
    assert all("its worker died" in future.result().fails(503) for future in futures)
    assert server.metric("modelport_reruns", model="once") == 0


def test_a_siege_of_crashes_keeps_to_the_budget_and_fails_nobody_else(server, pool):
    def client(ask):
        for n in range(5):
            assert "its worker died" in ask(server, "besieged", "crash").fails(500)
            assert ask(server, "besieged", f"good {n}").echo == f"good {n}"

    list(pool.map(client, BATCHED))
    deaths = server.metric("modelport_worker_restarts", model="besieged")
    # Each culprit takes one worker. Those that ran in batches before the budget ended took more.
    assert 5 * len(BATCHED) - 1 <= deaths <= 5 * len(BATCHED) + 6
    assert "for now each runs alone" in server.log


@on_every_dialect
def test_a_worker_that_raises_on_everything_is_replaced(server, ask):
    worker = psutil.Process(ask(server, "fragile", "break").pid)
    told = raised(ask, "the connection is closed")
    assert all(told in ask(server, "fragile", "x").fails(500) for _ in range(3))
    wait_for(lambda: not alive(worker))
    assert ask(server, "fragile", "x").pid != worker.pid
    assert "has failed 3 calls in a row (see --max-worker-failures)" in server.log


def test_failures_between_responses_replace_no_worker(server):
    pids = set()
    for _ in range(5):
        pids.add(v2_http(server, "m", "fine").pid)
        assert [v2_http(server, "m", "raise").status for _ in range(2)] == [500, 500]
    assert pids == {v2_http(server, "m", "fine").pid}


def test_requests_that_all_fail_replace_ever_fewer_workers(server):
    assert {v2_http(server, "hopeless", "raise").status for _ in range(200)} == {500}
    assert 1 <= server.metric("modelport_worker_renewals", model="hopeless") <= 6


@pytest.mark.parametrize("ask", [v2_grpc, dialects.openai])
def test_a_worker_that_leaks_is_replaced_and_no_request_fails(server, pool, ask):
    done = threading.Event()

    def bystander():
        while not done.is_set():
            assert ask(server, "leaky", "hello").echo == "hello"

    others, pids = [pool.submit(bystander) for _ in range(3)], set()
    try:
        for _ in range(200):
            pids.add(ask(server, "leaky", "leak").pid)
            if len(pids) == 3:
                break
    finally:
        done.set()
    assert ([future.result() for future in others], len(pids)) == ([None] * 3, 3)
    assert "MiB of --max-worker-memory" in server.log
    assert server.metric("modelport_worker_restarts", model=target(ask, "leaky")) == 0
    wait_for(lambda: sum(map(psutil.pid_exists, pids)) == 1)


def test_a_sequence_ends_before_its_leaking_worker_goes(tmp_path):
    body = """
    hoard = []

    def one(self, request):
        self.hoard.append(b"x" * (30 << 20))
        time.sleep(0.06)
        return reply(Y=np.array([os.getpid(), len(self.hoard)], np.int32))
    """
    config = "max_batch_size: 1 sequence_batching { max_sequence_idle_microseconds: 60000000 }"
    with Server(python_model(tmp_path, "m", body, config), "--max-worker-memory=100MB") as server:
        steps = [
            server.y("m", [[1]], sequence_id=1, sequence_start=n == 1, sequence_end=n == 8)
            for n in range(1, 9)
        ]
        assert steps == [[steps[0][0], n] for n in range(1, 9)]
        assert server.y("m", [[1]], sequence_id=2, sequence_start=True, sequence_end=True)[1] == 1


def test_a_model_that_fails_at_every_start_says_why_and_is_taken_once_mended(tmp_path):
    probe(tmp_path, "good")
    probe(tmp_path, "bad", more="def initialize(self, args): os._exit(3)")
    with Server(*paths(tmp_path), *TOLERANT) as server:
        assert "exited with status 3" in server.index("bad")["1"]
        assert not server.ready("bad")
        assert all("status 3" in ask(server, "bad", "x").text for ask in BATCHED)
        assert v2_http(server, "good", "x").echo == "x"
        probe(tmp_path, "bad")
        wait_for(lambda: server.ready("bad"))
        assert v2_http(server, "bad", "x").echo == "x"


GLUTTON = """
def initialize(self, args):
    hoard = [b"x" * (16 << 20) for _ in range(30)]
    time.sleep(600)
"""


def test_rollouts_that_are_good_broken_or_too_large_fail_no_request(tmp_path, pool):
    probe(tmp_path, "m")
    flags = ("--model-control-mode=explicit", "--load-model=*", "--max-worker-memory=200MB")
    done = threading.Event()

    def client(ask):
        for n in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            assert ask(server, "m", str(n)).echo == str(n)

    with Server(*paths(tmp_path), *flags) as server:
        clients = [pool.submit(client, ask) for ask in BATCHED]
        try:
            probe(tmp_path, "m", version=2)
            server.load("m")
            pid = v2_http(server, "m", "x").pid
            probe(tmp_path, "m", version=3, more="def initialize(self, args): os.abort()")
            assert "signal 6" in error(server.control("load", "m"))
            probe(tmp_path, "m", version=3, more=GLUTTON)
            assert "--max-worker-memory" in error(server.control("load", "m"))
            assert (server.index("m")["2"], v2_http(server, "m", "x").pid) == ("READY", pid)
        finally:
            done.set()
        assert [future.result() for future in clients] == [None] * len(BATCHED)


def test_a_signal_to_the_group_lets_every_dialect_and_stream_finish(tmp_path, gate, pool):
    probe(tmp_path, "m")
    python_model(tmp_path, "count", COUNT, DECOUPLED)
    with Server(*paths(tmp_path)) as server, server.stream("count", X=3, gate=gate.name) as stream:
        futures = []
        for ask in (dialects.openai, v2_http):  # which occupy the two workers
            own = Gate(tmp_path / ask.__name__)
            os.symlink(f"{gate.name}.open", f"{own.name}.open")
            futures.append(pool.submit(ask, server, "m", f"gate {own.name}"))
            own.wait_until_reached()
        futures += [pool.submit(ask, server, "m", "queued") for ask in BATCHED]
        wait_for(lambda: server.queued("m") == len(BATCHED))
        os.killpg(server.process.pid, signal.SIGTERM)
        wait_for(lambda: not server.listening())
        gate.open()
        assert {future.result().status for future in futures} == {200}
        assert [event["Y"] for event in events(stream)] == [0, 1, 2]
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("ask", [v2_grpc, dialects.torchserve_grpc])
def test_a_grpc_client_that_gives_up_costs_no_model_time(server, tmp_path, gate, line_up, ask):
    (held,) = line_up(server, ask, "m")
    ask(server, "m", f"mark {tmp_path}/ran", 0.3).fails(504)
    wait_for(lambda: server.queued("m") == 0)
    gate.open()
    assert (held.result().status, ask(server, "m", "x").status) == (200, 200)
    assert not (tmp_path / "ran").exists()


def test_the_torchserve_and_kserve_commands_keep_the_same_promises(tmp_path):
    mar(tmp_path / "store", "m", dialects.HANDLER)
    flags = (*OPEN, "--execution-timeout=1", "--max-worker-failures=2")
    with KServe(tmp_path, *flags, model_snapshot=snapshot("m")) as server:
        grpc_port, own = server.address("gRPC inference"), server.address("inference")
        for ask in (
            lambda text: dialects.over_http(server, f"{own}/predictions/m", 0, content=text),
            lambda text: dialects.predictions(grpc_port, "m", text),
        ):
            first = psutil.Process(ask("break").pid)
            assert 200 not in [ask("x").status, ask("x").status]
            wait_for(lambda first=first: not alive(first))
            assert "its worker died" in ask("crash").text
            assert "--execution-timeout" in ask("hang").text
            assert ask("x").echo == "x"


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (
            {"execution_timeout": "soon"},
            "`modelport_execution_timeout` is `soon`; expected seconds",
        ),
        ({"max_worker_memory": "-1"}, "expected a size such as 4GiB"),
        ({"timeout": 1}, "`modelport_timeout` is none of"),
    ],
)
def test_a_models_own_limit_that_is_wrong(tmp_path, parameters, message):
    line = one_line(probe(tmp_path, "m", **parameters))
    assert message in line
    assert "config.pbtxt:5" in line


def test_workers_that_die_together_cost_a_request_one_try(tmp_path, pool):
    """Their parent's end takes them all, and a rerun must not go to one that is as good as gone."""
    probe(tmp_path, "m", "instance_group { count: 4 kind: KIND_CPU }", replay="true")
    with Server(tmp_path / "m") as server:
        for n in range(2):  # the second while replacements are still loading
            gate = Gate(tmp_path / f"gate{n}")
            held = pool.submit(v2_http, server, "m", f"gate {gate.name}")
            gate.wait_until_reached()
            (parent,) = psutil.Process(server.process.pid).children()
            wait_for(lambda parent=parent: len(parent.children()) == 4)
            workers = parent.children()
            parent.kill()
            wait_for(lambda workers=workers: not any(map(alive, workers)))
            gate.open()
            assert held.result().status == 200
