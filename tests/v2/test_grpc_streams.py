"""ModelStreamInfer."""

import asyncio
import signal
import time

import pytest
import tritonclient.grpc.aio as triton_aio

from harness import (
    COUNT,
    DECOUPLED,
    Server,
    failure,
    free_port,
    grpc_inputs,
    ints,
    python_model,
    times,
    wait_for,
)


@pytest.fixture(scope="module")
def server(folder):
    python_model(folder, "count", COUNT, DECOUPLED)
    python_model(folder, "double", times(2), "instance_group { count: 2 kind: KIND_CPU }")
    python_model(
        folder,
        "session",
        times(1),
        "sequence_batching { max_sequence_idle_microseconds: 60000000 }",
    )
    with Server(folder, "--max-queue-size=5000") as running:
        yield running


def summary(result):
    response = result.get_response()
    y = result.as_numpy("Y")
    final = response.parameters["triton_final_response"].bool_param
    return response.id, None if y is None else y.item(), final


def test_responses_keep_the_order_of_requests_and_a_decoupled_model_overtakes(server, gate):
    with server.talk() as stream:
        stream.send("double", [1], request_id="slow", parameters={"gate": gate.name})
        stream.send("absent")
        stream.send("double", [2], request_id="quick")
        gate.wait_until_reached()
        stream.send("count", [1], request_id="free")
        assert summary(*stream.take()) == ("free", 0, False)
        gate.open()
        slow, error, quick = stream.take(3)
    assert (summary(slow), summary(quick)) == (("slow", 2, True), ("quick", 4, True))
    assert error.message() == "There is no model `absent`"


def test_the_bare_end_is_sent_only_if_it_is_asked_for(server):
    block = {"parameters": {"block": True}}
    with server.talk() as stream:
        stream.send("count", [0], request_id="a", **block)
        stream.send("count", [1], request_id="b", **block)
        stream.send("count", [1], request_id="c", enable_empty_final_response=True, **block)
        results = [summary(result) for result in stream.take(3)]
    assert results == [("b", 0, False), ("c", 0, False), ("c", None, True)]


def test_a_late_error_is_a_response_or_else_the_status(server):
    with server.talk() as stream:
        stream.send("count", [1], parameters={"fail": True})
        assert stream.take(2)[1].message() == "ran dry"
        stream.send("double", [5])
        assert stream.ys(1) == [[10]]
    with server.talk(headers={"triton_grpc_error": "true"}) as stream:
        stream.send("count", [1], parameters={"fail": True})
        error = stream.take(2)[1]
    assert (error.status(), error.message()) == ("StatusCode.INTERNAL", "ran dry")


def test_a_unary_call_to_a_decoupled_model(server):
    assert failure(server.call, "count").startswith("UNIMPLEMENTED: Model `count`: it is decoupled")


def test_a_quick_sender_waits_and_overflows_no_queue(server, gate):
    with server.talk() as stream:
        for n in range(7000):
            stream.send("double", [n], parameters={"gate": gate.name} if n < 2 else None)
        wait_for(lambda: server.queued("double") > 4000)
        gate.open()
        assert stream.ys(7000) == [[2 * n] for n in range(7000)]


def test_a_half_closed_call_gets_every_response_and_then_ends(server):
    async def requests():
        for model in ("count", "double"):
            yield {"model_name": model, "inputs": grpc_inputs(X=ints(100))}

    async def collect():
        async with triton_aio.InferenceServerClient(server.grpc_address) as client:
            responses = client.stream_infer(requests(), stream_timeout=60)
            return [result.as_numpy("Y").item() async for result, _ in responses]

    assert sorted(asyncio.run(collect())) == [*range(100), 200]


@pytest.mark.parametrize("block", [False, True])
def test_a_reader_that_stalls_holds_the_model_back_and_cancelling_frees_it(server, tmp_path, block):
    progress = tmp_path / "progress"
    options = {"progress": str(progress), "width": 250_000, "block": block}

    async def requests():
        yield {"model_name": "count", "inputs": grpc_inputs(X=ints(2000)), "parameters": options}

    async def stall():
        async with triton_aio.InferenceServerClient(server.grpc_address) as client:
            responses = client.stream_infer(requests())
            await anext(responses)
            await asyncio.to_thread(wait_for, progress.exists)
            sent = -1
            while sent != (sent := progress.stat().st_size):  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            responses.cancel()
            return sent

    assert asyncio.run(stall()) < 100
    wait_for(tmp_path.joinpath("progress.cancelled").exists)


def test_a_signal_lets_responses_and_sequences_finish_and_ends_an_idle_call(folder, server, gate):
    with Server(folder) as fresh, fresh.talk() as idle, fresh.talk() as busy:
        idle.send("double")
        busy.send("session", [7], sequence_id=1, sequence_start=True)
        assert (idle.ys(1), busy.ys(1)) == ([[2]], [[7]])
        busy.send("count", [2], parameters={"gate": gate.name})
        assert busy.ys(1) == [[0]]
        fresh.process.send_signal(signal.SIGTERM)
        assert idle.take()[0].status() == "StatusCode.UNAVAILABLE"
        busy.send("double")
        assert busy.take()[0].message() == "the server is stopping"
        busy.send("session", [8], sequence_id=1, sequence_end=True)
        assert busy.ys(1) == [[8]]
        gate.open()
        assert busy.ys(1) == [[1]]
        assert fresh.process.wait(20) == 0


def test_requests_wait_while_their_model_loads(tmp_path, gate, pool):
    body = f"""
    def initialize(self, args):
        while not os.path.exists({gate.name + ".open"!r}):
            time.sleep(0.01)
    """
    python_model(tmp_path / "models", "slow", body)
    port = free_port()

    class Early(Server):
        grpc_address = f"127.0.0.1:{port}"

    with Early(tmp_path / "models", "--grpc-port", port, port=free_port()) as early:
        wait_for(lambda: early.web.get("/v2/health/live").status_code == 200)
        unary = pool.submit(early.y, "slow", [9])
        with early.talk() as stream:
            for n in range(3):
                stream.send("slow", [n])
            assert not stream.client.is_server_ready()
            time.sleep(0.2)  # the outcome is the same if they come later
            gate.open()
            assert (stream.ys(3), unary.result()) == ([[0], [1], [2]], [9])
