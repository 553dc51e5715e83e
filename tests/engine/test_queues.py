"""Priorities, queue policies, ordering, and the response cache."""

import numpy as np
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
    failure,
    ints,
    python_model,
    wait_for,
)

# Y is how many requests the model had run before this one.
NUMBERED = """
runs = 0

def one(self, request):
    pause(request)
    if get(request).flat[0] < 0:
        raise ValueError("negative")
    self.runs += 1
    wide = np.zeros(params(request).get("width", 1), np.int32)
    return reply(Y=np.array([self.runs - 1], np.int32), WIDE=wide)
"""
TWO = "instance_group { count: 2 kind: KIND_CPU }"
CACHED = "response_cache { enable: true }"
MODELS = {
    "ranked": """dynamic_batching { priority_levels: 3 default_priority_level: 2
        priority_queue_policy { key: 3 value { max_queue_size: 2 } } }""",
    "impatient": """dynamic_batching { default_queue_policy {
        default_timeout_microseconds: 300000 allow_timeout_override: true } }""",
    "deaf": "dynamic_batching { default_queue_policy { max_queue_size: 9 } }",
    "lenient": """dynamic_batching { default_queue_policy {
        timeout_action: DELAY allow_timeout_override: true } }""",
    "ordered": f"{TWO} dynamic_batching {{ preserve_ordering: true }}",
    "cached": CACHED,
    "no_default": "dynamic_batching { priority_levels: 2 }",
    "cached_stream": CACHED + DECOUPLED,
}


@pytest.fixture(scope="module")
def server(folder):
    tensors = (
        declare("input", "X", dims="[-1, -1]") + declare("output", "Y") + declare("output", "WIDE")
    )
    for name, extra in MODELS.items():
        python_model(folder, name, NUMBERED, extra, tensors)
    python_model(folder, "plain", NUMBERED)
    python_model(folder, "ordered_stream", COUNT, MODELS["ordered"] + DECOUPLED)
    ensemble(folder, "cached_graph", "plain X=X > Y=Y", tensors=X_TO_Y, extra=CACHED)
    flags = ["--cache-config=local,size=100000", "--model-control-mode=explicit", "--load-model=*"]
    with Server(folder, *flags, *TOLERANT) as running:
        yield running


@pytest.fixture
def line_up(server, gate, pool):
    """Keep a model busy, and queue a request for each set of options."""

    def send(model, *options):
        pool.submit(server.y, model, [[0]], parameters={"gate": gate.name})
        gate.wait_until_reached()
        futures = []
        for given in options:
            futures.append(pool.submit(server.y, model, [[0]], **given))
            wait_for(lambda: server.queued(model) == len(futures))
        return futures

    return send


def order(futures):
    return np.argsort([future.result()[0] for future in futures]).tolist()


def test_levels_run_in_order_and_each_has_its_own_bound(server, gate, line_up):
    futures = line_up("ranked", *({"priority": level} for level in (3, 0, 1, 3, 99, 1, 2)))
    assert "UNAVAILABLE: Model `ranked`: its queue is full" in failure(
        server.y, "ranked", [[0]], priority=3
    )
    gate.open()
    assert order(futures) == [2, 5, 1, 4, 6, 0, 3]
    assert server.y("ranked", [[0]], priority=3)


@pytest.mark.parametrize(("asked", "given"), [(None, 300000), (1, 1), (10**8, 300000)])
def test_a_request_may_only_shorten_its_time_in_the_queue(server, line_up, asked, given):
    line_up("impatient")
    before = server.metric("nv_inference_request_failure", model="impatient", reason="REJECTED")
    told = failure(server.y, "impatient", [[0]], timeout=asked)
    assert told.startswith("UNAVAILABLE")
    assert f"timeout expired after {given} microseconds" in told
    assert server.queued("impatient") == 0
    after = server.metric("nv_inference_request_failure", model="impatient", reason="REJECTED")
    assert after == before + 1


def test_a_timeout_counts_only_where_the_config_allows_it(gate, line_up):
    futures = line_up("deaf", {"timeout": 1}, {})
    gate.open()
    assert order(futures) == [0, 1]


def test_a_request_that_times_out_may_go_behind_the_others(gate, line_up):
    futures = line_up("lenient", {"timeout": 1}, {}, {"timeout": 1}, {})
    gate.open()
    assert order(futures) == [1, 3, 0, 2]


@pytest.mark.parametrize("first_leaves", [False, True])
def test_an_ordered_response_waits_for_an_earlier_one(server, gate, pool, tmp_path, first_leaves):
    before = server.stats("ordered")["execution_count"]
    with server.talk() as stream:
        stream.send("ordered", [[0]], parameters={"gate": gate.name})
        gate.wait_until_reached()
        second = pool.submit(server.y, "ordered", [[0]])
        wait_for(lambda: server.stats("ordered")["execution_count"] > before)
        with pytest.raises(TimeoutError):
            second.result(0.2)
        if not first_leaves:
            gate.open()
            assert stream.ys(1)
    assert second.result()
    gate.open()
    wait_for(lambda: not server.queued("ordered"))


def test_ordered_streams_do_not_mix(server, gate, tmp_path):
    progress = tmp_path / "progress"
    with server.talk() as stream:
        stream.send("ordered_stream", [30], parameters={"gate": gate.name})
        stream.send("ordered_stream", [50], parameters={"progress": str(progress)})
        wait_for(lambda: progress.exists() and progress.stat().st_size == 50)
        gate.open()
        assert stream.ys(80) == [[n] for n in (*range(30), *range(50))]


def test_the_cache_tells_apart_all_that_could_change_an_response(server):
    only_y = [triton.InferRequestedOutput("Y")]
    requests = [
        ([[1, 2]], {}),
        ([[1, 3]], {}),
        ([[1], [2]], {}),
        ([[1, 2]], {"parameters": {"a": 1}}),
        ([[1, 2]], {"parameters": {"a": True}}),
        ([[1, 2]], {"outputs": only_y}),
    ]
    before = server.stats("cached")
    first = [server.y("cached", x, **options)[0] for x, options in requests]
    assert len(set(first)) == len(requests)
    again = [server.y("cached", x, priority=1, request_id="r", **given)[0] for x, given in requests]
    assert again == first
    assert server.infer("cached", {"X": ints([1, 2])})["Y"].tolist() == first[:1]
    after = server.stats("cached")
    grown = {
        name: after["inference_stats"][name]["count"] - before["inference_stats"][name]["count"]
        for name in ("cache_hit", "cache_miss", "success")
    }
    assert grown == {"cache_hit": 7, "cache_miss": 6, "success": 13}
    assert after["inference_count"] - before["inference_count"] == 6
    assert server.metric("nv_cache_num_hits_per_model", model="cached") >= 7


def test_the_cache_keeps_no_error_and_forgets_what_was_used_longest_ago(server):
    for _ in range(2):
        assert "negative" in failure(server.y, "cached", [[-1]])

    def run(x, width=10000):
        return server.y("cached", [[x]], parameters={"width": width})

    a, b = run(10), run(11)
    assert run(10) == a
    run(12)
    assert (run(10) == a, run(11) == b) == (True, False)
    assert run(13, 30000) != run(13, 30000)


def test_an_ensemble_is_cached_until_a_step_is_reloaded(server):
    assert [server.y("cached_graph", [x]) for x in (1, 2, 2, 1)] == [[0], [1], [1], [0]]
    server.load("plain")
    assert server.y("cached_graph", [2]) == [0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_default", "`default_priority_level` has level 0; expected 1 to `priority_levels`"),
        ("cached_stream", "a decoupled model cannot use the `response_cache`"),
    ],
)
def test_a_config_that_cannot_work(server, name, message):
    assert message in server.index(name)["1"]
