"""Deadlines and overload, on every dialect."""

import pytest

import dialects
import modelport
from dialects import TEXTS, on_every_dialect, paths, probe, target, v2_http
from harness import Server, ensemble, wait_for


@pytest.fixture(scope="module")
def server(folder):
    for name in ("m", "quiet", "changeable", "step"):
        probe(folder, name)
    for number in range(len(dialects.ALL)):
        probe(folder, f"slow{number}")
        probe(folder, f"fresh{number}")
    probe(folder, "brisk", request_timeout=0.2)
    config = probe(folder, "delayed") / "config.pbtxt"
    delay = "{ max_queue_delay_microseconds: 600000000 }"
    config.write_text(config.read_text().replace("{}", delay))
    ensemble(folder, "chain", "step X=X > Y=Y", tensors=TEXTS, extra="max_batch_size: 8")
    with Server(*paths(folder), "--max-queue-size=4") as running:
        yield running


@pytest.fixture
def occupy(server, gate, pool):
    def hold(ask, name):
        future = pool.submit(ask, server, name, f"gate {gate.name}")
        gate.wait_until_reached()
        return future

    return hold


@on_every_dialect
def test_a_deadline_that_passes_in_the_queue_costs_no_model_time(
    server, tmp_path, gate, occupy, ask
):
    name = f"fresh{dialects.ALL.index(ask)}"
    held = occupy(ask, name)
    assert "eadline" in ask(server, name, f"mark {tmp_path}/ran", 0.2).fails(504)
    wait_for(lambda: server.queued(target(ask, name)) == 0)
    gate.open()
    assert (held.result().status, ask(server, name, "x", 60).echo) == (200, "x")
    assert not (tmp_path / "ran").exists()


@on_every_dialect
def test_what_would_be_late_is_rejected_with_a_time_to_retry(server, tmp_path, gate, occupy, ask):
    name = f"slow{dialects.ALL.index(ask)}"
    for _ in range(2):
        ask(server, name, "sleep 0.5")
    held = occupy(ask, name)
    refusal = ask(server, name, f"mark {tmp_path}/ran", 0.55)
    assert "would miss the request's deadline" in refusal.fails(503)
    assert int(refusal.retry_after) >= 1
    assert server.metric("modelport_deadline_refusals", model=target(ask, name)) == 1
    gate.open()
    assert (held.result().status, (tmp_path / "ran").exists()) == (200, False)


def test_an_estimate_that_went_stale_does_not_go_on_rejecting(server):
    for _ in range(3):
        v2_http(server, "changeable", "sleep 0.8")
    wait_for(lambda: v2_http(server, "changeable", "x", 0.5).status == 200)
    assert {v2_http(server, "changeable", "x", 0.5).status for _ in range(20)} == {200}


@pytest.mark.parametrize("ask", [v2_http, dialects.sagemaker, dialects.torchserve_http])
def test_a_model_may_have_a_default_and_the_clients_own_wins(server, ask):
    assert ask(server, "brisk", "sleep 0.3", 60).status == 200
    assert "deadline" in ask(server, "brisk", "sleep 0.4").text


def test_the_servers_default(tmp_path, gate):
    with Server(probe(tmp_path, "m"), "--request-timeout=0.1") as server:
        assert "deadline has passed" in v2_http(server, "m", f"gate {gate.name}").fails(504)
        assert server.metric("modelport_deadline_misses") == 1
        gate.open()


def test_a_queue_delay_ends_in_time_for_the_deadline(server):
    assert v2_http(server, "delayed", "x", 3).echo == "x"


def test_a_step_has_its_ensembles_deadline(server, tmp_path, gate, occupy):
    held = occupy(v2_http, "step")
    v2_http(server, "chain", f"mark {tmp_path}/ran", 0.2).fails(504)
    wait_for(lambda: server.queued("step") == 0)
    gate.open()
    assert (held.result().status, v2_http(server, "chain", "x").echo) == (200, "x")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "1,5"])
def test_a_header_that_is_no_time(server, value):
    told = v2_http(server, "m", "x", value).fails(400)
    assert f"x-request-timeout-seconds is `{value}`; expected a number of seconds" in told


@pytest.mark.parametrize("value", ["30", "30.5", "1e2", "1e30"])
def test_a_header_in_any_notation(server, value):
    assert v2_http(server, "m", "x", value).echo == "x"


@on_every_dialect
def test_a_flooded_model_rejects_and_holds_up_no_other(server, pool, gate, occupy, ask):
    futures = [occupy(ask, "m"), *(pool.submit(ask, server, "m", "x") for _ in range(4))]
    wait_for(lambda: server.queued(target(ask, "m")) == 4)
    refusal = ask(server, "m", "x")
    assert ("--max-queue-size" in refusal.fails(503), refusal.retry_after) == (True, "1")
    assert ask(server, "quiet", "x").echo == "x"
    assert [server.web.get(path).status_code for path in ("/ping", "/v2/health/ready")] == [200] * 2
    gate.open()
    assert {future.result().status for future in futures} == {200}


def test_the_python_apis_timeout_is_a_deadline_too(tmp_path):
    with modelport.Server(probe(tmp_path, "m")) as server:
        for _ in range(2):
            server.infer("m", {"X": [["sleep 0.5"]]})
        with pytest.raises(modelport.DeadlineExceededError, match="would miss"):
            server.infer("m", {"X": [["x"]]}, timeout=0.2)
