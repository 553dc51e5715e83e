"""--http-workers: several processes take the connections, and the server is still one."""

import contextlib
import os
import select
import signal
import ssl
import threading

import httpx
import numpy as np
import pytest
import trustme

from dialects import (
    ALL,
    BATCHED,
    boto3,
    on_every_dialect,
    paths,
    probe,
    raised,
    target,
    v2_grpc,
    v2_http,
)
from gateways import Gateway, complaint, endpoint, text_of
from harness import (
    COUNT,
    DECOUPLED,
    Server,
    alive,
    declare,
    error,
    events,
    failure,
    outputs,
    python_model,
    stop,
    times,
    wait_for,
    write,
)

FRONTENDS = "--http-workers=2"


def frontends(server):
    return [
        each for each in server.descendants() if "frontends.process" in " ".join(each.cmdline())
    ]


def held_of(clients, server):
    """How many of these clients' connections each front end holds."""
    addresses = {client.getsockname() for client in clients}
    return [
        len(addresses & {connection.raddr for connection in each.net_connections("tcp")})
        for each in frontends(server)
    ]


@contextlib.contextmanager
def on_each_frontend(server):
    """Yield two clients, each connected to a different front end."""
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(httpx.Client(base_url=server.url, trust_env=False, timeout=60))
            for _ in range(2)
        ]
        for client in clients:
            client.get("/nowhere")
        yield clients


@pytest.fixture(scope="module")
def server(folder):
    for name in ("m", "counted"):
        probe(folder, name)
    python_model(folder, "count", COUNT, DECOUPLED)
    python_model(folder, "double", times(2))
    python_model(folder, "changing")
    flags = ("--model-control-mode=explicit", "--load-model=*", "--max-queue-size=3")
    with Server(*paths(folder), FRONTENDS, *flags) as running:
        yield running


def test_connections_are_spread_evenly(server):
    server.get("models/m")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.connect()) for _ in range(8)]
        wait_for(lambda: held_of(clients, server) == [4, 4])


def test_it_warns_of_too_few_cores(tmp_path):
    class OnOneCore(Server):
        program = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *Server.program)

    with OnOneCore(python_model(tmp_path, "m"), FRONTENDS) as server:
        assert "4 cores, with the main process and one model, and there are 1" in server.log


@on_every_dialect
def test_responses_and_errors_are_those_of_one_process(server, ask):
    for n in range(5):  # a front end forwards a model's first request to the main process
        assert ask(server, "m", f"text {n}").echo == f"text {n}"
        assert raised(ask) in ask(server, "m", "raise").text
        # As on AWS, InvokeEndpoint reports an unknown endpoint as a ValidationError.
        ask(server, "absent", "x").fails(400 if ask is boto3 else 404)
    ask(server, "m", "sleep 0.4", 0.1).fails(504)
    wait_for(lambda: ask(server, "m", "awake").status == 200)


def test_there_is_one_copy_of_a_model_and_one_count(server):
    pids = {ask(server, "counted", "x").pid for ask in BATCHED for _ in range(4)}
    assert len(pids) == 1
    assert server.stats("counted")["inference_count"] == 4 * len(BATCHED)
    assert server.metric("nv_inference_request_success", model="counted") == 4 * len(BATCHED)


def test_there_is_one_queue(server, gate, pool):
    held = [pool.submit(v2_http, server, "m", f"gate {gate.name}")]
    gate.wait_until_reached()
    held += [pool.submit(ask, server, "m", "x") for ask in (v2_http, v2_grpc, v2_grpc)]
    wait_for(lambda: server.queued("m") == 3)
    for ask in (v2_http, v2_grpc, v2_grpc):
        rejected = ask(server, "m", "x")
        assert ("queue is full" in rejected.fails(503), rejected.retry_after) == (True, "1")
    gate.open()
    assert [future.result().rows for future in held] == [1, 3, 3, 3]


def test_large_tensors(server):
    x = np.arange(1_500_000, dtype=np.int32)
    for _ in range(2):
        assert np.array_equal(server.call("double", {"X": x}).as_numpy("Y"), 2 * x)
        assert np.array_equal(server.infer("double", {"X": x})["Y"], 2 * x)
        assert np.array_equal(outputs(server.send("double", x.tolist()))["Y"], 2 * x)


def test_streams_flow_past_their_windows(server):
    with server.stream("count", X=100) as stream:
        assert [event["Y"] for event in events(stream)] == list(range(100))
    for _ in range(2):
        with server.web.stream("POST", "/predictions/count", json={"X": 100}) as stream:
            assert [event["Y"] for event in events(stream)] == list(range(100))
    with server.talk() as stream:
        stream.send("count", [100])
        assert stream.ys(100) == [[n] for n in range(100)]
        stream.send("absent")
        assert "There is no model" in stream.take()[0].message()


def test_a_client_that_disconnects_cancels_its_request(server, tmp_path):
    with server.stream("count", X=10**6, progress=f"{tmp_path}/http") as stream:
        next(events(stream))
    with server.talk() as stream:
        stream.send("count", [10**6], parameters={"progress": f"{tmp_path}/grpc"})
        stream.take()
    wait_for(lambda: len([*tmp_path.glob("*.cancelled")]) == 2)


def test_every_front_end_follows_a_load_and_an_unload_at_once(server, folder):
    def responses():
        return [client.post("/predictions/changing", json=[1, 2]) for client in clients * 2]

    with on_each_frontend(server) as clients:
        assert [response.json() for response in responses()] == [[1, 2]] * 4
        floats = declare("input", "X", "FP32") + declare("output", "Y", "FP32")
        python_model(folder, "changing", times(0.5), tensors=floats, versions=[2])
        with server.grpc() as client:
            client.load_model("changing")
        assert [response.json() for response in responses()] == [[0.5, 1]] * 4
        assert server.control("unload", "changing").status_code == 200
        assert [response.status_code for response in responses()] == [404] * 4


def test_a_front_end_that_dies_is_replaced_and_its_requests_are_cancelled(tmp_path, gate, pool):
    probe(tmp_path, "m")
    with Server(*paths(tmp_path), FRONTENDS) as server:
        held = [pool.submit(v2_grpc, server, "m", f"gate {gate.name}")]
        gate.wait_until_reached()
        held += [pool.submit(v2_grpc, server, "m", f"mark {tmp_path}/ran") for _ in range(3)]
        wait_for(lambda: server.queued("m") == 3)
        for each in (killed := frontends(server)):
            each.kill()
        assert {future.result().status for future in held} == {503}
        wait_for(lambda: server.queued("m") == 0)
        gate.open()
        assert {ask(server, "m", "x").status for ask in ALL} == {200}
        wait_for(lambda: len(set(frontends(server)) - set(killed)) == 2)
        assert not (tmp_path / "ran").exists()
        assert "A process of --http-workers ended" in server.log

        processes = server.descendants()
        server.process.kill()
        wait_for(lambda: not any(map(alive, processes)))


@pytest.mark.parametrize("survivors", [1, 0])
def test_connections_that_a_dead_front_end_never_took_go_to_another(tmp_path, survivors):
    with Server(python_model(tmp_path, "m"), FRONTENDS) as server, contextlib.ExitStack() as stack:
        for process in (doomed := frontends(server)[survivors:]):
            stack.callback(lambda process=process: alive(process) and process.kill())
            stop(process.pid)
        clients = [stack.enter_context(server.connect()) for _ in range(4)]
        for client in clients:
            client.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: a\r\n\r\n")
        server.metrics_text()  # a round trip, in which the main process hands them over
        wait_for(lambda: len(select.select(clients, [], [], 0)[0]) == 2 * survivors)
        for process in doomed:
            process.kill()
        assert [client.recv(12) for client in clients] == [b"HTTP/1.1 200"] * 4


def test_a_signal_to_every_process_lets_requests_and_streams_finish(tmp_path, gate, pool):
    probe(tmp_path, "m")
    python_model(tmp_path, "count", COUNT, DECOUPLED)
    with Server(*paths(tmp_path), FRONTENDS) as server, server.talk() as stream:
        futures = [pool.submit(v2_http, server, "m", f"gate {gate.name}")]
        gate.wait_until_reached()
        futures += [pool.submit(ask, server, "m", "queued") for ask in BATCHED]
        wait_for(lambda: server.queued(target(v2_http, "m")) == len(BATCHED))
        stream.send("count", [3], parameters={"gate": gate.name})
        assert stream.ys(1) == [[0]]
        for pid in (server.process.pid, *(each.pid for each in frontends(server))):
            os.kill(pid, signal.SIGTERM)
        processes = server.descendants()
        wait_for(lambda: not server.listening())
        gate.open()
        assert {future.result().status for future in futures} == {200}
        assert stream.ys(2) == [[1], [2]]
        assert server.process.wait(60) == 0
        wait_for(lambda: not any(map(alive, processes)))
        assert "is replaced" not in server.log


def test_keys_and_tls_hold_in_the_front_ends(tmp_path):
    authority = trustme.CA()
    identity = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    root = write(tmp_path / "root.pem", authority.cert_pem.bytes())
    flags = FRONTENDS, f"--tls-cert={write(tmp_path / 'server.pem', identity)}"
    with (
        Server(python_model(tmp_path, "m"), *flags, env={"MODELPORT_API_KEYS": "k"}) as server,
        httpx.Client(
            base_url=server.url, verify=ssl.create_default_context(cafile=root), trust_env=False
        ) as web,
        server.grpc(ssl=True, root_certificates=root) as client,
    ):
        key = {"authorization": "Bearer k"}
        for _ in range(3):
            assert web.post("/predictions/m", json=[1], headers=key, timeout=60).json() == [1]
            assert web.post("/predictions/m", json=[1]).status_code == 401
            assert "MODELPORT_API_KEYS" in error(web.post("/v2/repository/index"), 401)
            assert client.get_model_metadata("m", headers=key).name == "m"
            assert failure(client.infer, "m", []).startswith("UNAUTHENTICATED")
            assert failure(client.infer, "m", [], headers=key).startswith("INVALID_ARGUMENT")


def test_the_gateway_counts_limits_and_metrics_once(tmp_path, upstream, pool):
    keys = [
        {"name": "few", "key": "few", "requests_per_minute": 3},
        {"name": "short", "key": "short", "tokens_per_minute": 10},
        {"name": "free", "key": "none"},
    ]

    def ask(client, key):
        body = {"model": "a", "messages": []}
        return client.post(
            "/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"}
        )

    def served():
        page = httpx.get(f"{gateway.url}/metrics", headers=headers, trust_env=False).text
        gateway.metrics_text = lambda: page
        return gateway.metric("modelport_gateway_requests_total", status="200")

    headers, sections = (
        {"Authorization": "Bearer none"},
        {"modelport": {"version": 1, "keys": keys}},
    )
    with Gateway(tmp_path, upstream, endpoint("a"), flags=[FRONTENDS], **sections) as gateway:
        with on_each_frontend(gateway) as clients:
            responses = [ask(client, "few") for client in clients * 2]
            assert [response.status_code for response in responses] == [200, 200, 200, 429]
            assert "3 requests per minute" in complaint(responses[3], 429)
            assert [gateway.line(response)["key"] for response in responses] == ["few"] * 4
            assert gateway.line(ask(clients[0], "short"))["status"] == "200"
            assert "10 tokens per minute" in complaint(ask(clients[1], "short"), 429)
        assert served() == 4
        frontends(gateway)[0].kill()
        wait_for(lambda: "is replaced" in gateway.log)
        assert served() == 4
        assert text_of(gateway.chat("a", stream=True)) == "a"
        assert served() == 5

        upstream.play("a", release := threading.Event())
        held = pool.submit(gateway.ask, "a", "none")
        wait_for(lambda: upstream.calls["a"])
        gateway.process.terminate()
        wait_for(lambda: not gateway.listening())
        release.set()
        assert (held.result().status_code, gateway.process.wait(60)) == (200, 0)
        assert gateway.line(held.result())["status"] == "200"
