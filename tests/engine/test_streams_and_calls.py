"""The duplex channel: streamed responses, and calls from one model to another."""

import numpy as np
import pytest

from harness import COUNT, DECOUPLED, error, events, outputs, python_model, wait_for

CALLER = """
def inner(self, request, model, **given):
    return pb.InferenceRequest(
        model_name=model, requested_output_names=["Y"], inputs=request.inputs(), parameters=given
    )

def one(self, request):
    options = params(request)
    if "streams" in options:
        call = self.inner(request, "count", block=True)
        streams = [call.exec(decoupled=True) for _ in range(options["streams"])][::-1]
        return info([[t.as_numpy().item() for r in s for t in r.output_tensors()] for s in streams])
    model, _, rest = options["via"].partition(" ")
    response = self.inner(request, model, via=rest).exec()
    if response.has_error():
        return pb.InferenceResponse(error=response.error())
    return pb.InferenceResponse(response.output_tensors())
"""
FAN_OUT = """
async def execute(self, requests):
    x = get(requests[0])
    calls = [
        pb.InferenceRequest(
            model_name="double", requested_output_names=["Y"], inputs=[pb.Tensor("X", x + n)]
        ).async_exec()
        for n in range(5)
    ]
    responses = await asyncio.gather(*calls)
    return [reply(Y=np.hstack([r.output_tensors()[0].as_numpy() for r in responses]))]
"""


@pytest.fixture(scope="module")
def server(folder, door):
    python_model(folder, "count", COUNT, DECOUPLED)
    python_model(folder, "double", "def one(self, request): return reply(Y=get(request) * 2)")
    python_model(folder, "dies", "def one(self, request): os._exit(1)")
    python_model(folder, "a", CALLER)
    python_model(folder, "b", CALLER)
    python_model(folder, "pair", CALLER, "instance_group { count: 2 kind: KIND_CPU }")
    python_model(folder, "fan_out", FAN_OUT)
    with door(folder) as running:
        yield running


def test_each_event_is_sent_as_it_is_made(server, gate):
    with server.stream("count", X=100, gate=gate.name) as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        arriving = events(response)
        assert next(arriving) == {"model_name": "count", "model_version": "1", "Y": 0}
        with server.stream("count", X=2) as other:
            assert [event["Y"] for event in events(other)] == [0, 1]
        gate.open()
        assert [event["Y"] for event in arriving] == list(range(1, 100))


def test_a_stream_of_nothing(server):
    with server.stream("count", X=0) as response:
        assert (response.status_code, list(events(response))) == (200, [])


@pytest.mark.parametrize(
    ("how", "message"), [("fail", "ran dry"), ("forget", "without a final response")]
)
def test_a_late_error_is_the_last_event(server, how, message):
    with server.stream("count", X=1, **{how: True}) as response:
        first, last = events(response)
    assert first["Y"] == 0
    assert message in last["error"]


def test_an_early_error_is_the_status(server):
    with server.stream("count", X=1, **{"raise": True}) as response:
        response.read()
    assert "KeyError" in error(response, 500)


def test_one_response_routes_on_a_streaming_model(server, tmp_path):
    assert "generate_stream" in error(server.send("count", [1]), 501)
    assert server.generate("count", X=1).json()["Y"] == 0
    assert "more than one" in error(server.generate("count", X=2), 501)


@pytest.mark.parametrize("block", [False, True], ids=["from a thread", "from execute"])
def test_a_reader_that_stalls_holds_the_model_back_and_leaving_frees_it(server, tmp_path, block):
    progress = tmp_path / "progress"
    with server.stream("count", X=100_000, width=100_000, progress=str(progress), block=block):
        sizes = []

        def stalled():
            sizes.append(progress.stat().st_size if progress.exists() else 0)
            return len(sizes) > 50 and sizes[-50] == sizes[-1] > 0

        wait_for(stalled)
        assert sizes[-1] < 500
    assert wait_for(progress.with_suffix(".cancelled").exists)


@pytest.mark.parametrize("length", [2, 200_000])
def test_a_call_through_two_models(server, length):
    x = np.arange(length, dtype=np.int32)
    assert np.array_equal(server.infer("a", {"X": x}, parameters={"via": "b double"})["Y"], x * 2)


def test_a_failed_call_is_an_error_response(server):
    assert "absent" in error(server.send("a", [1], via="absent"), 404)
    assert "decoupled=True" in error(server.send("a", [1], via="count"))
    assert "`dies`: its worker died" in error(server.send("a", [1], via="dies"), 503)


def test_concurrent_calls(server):
    assert outputs(server.send("fan_out", [10])) == {"Y": [20, 22, 24, 26, 28]}


def test_streams_from_one_instance_may_be_read_in_any_order(server):
    assert server.info("a", [100], streams=2) == [list(range(100))] * 2


@pytest.mark.parametrize(
    ("model", "via"), [("a", "a double"), ("a", "b a double"), ("pair", "pair pair double")]
)
def test_a_cycle_with_no_free_instance_fails_at_once(server, model, via):
    assert "every instance of it is waiting" in error(server.send(model, [1], via=via), 503)


def test_a_cycle_with_a_free_instance_works(server):
    assert outputs(server.send("pair", [1], via="a pair double")) == {"Y": [2]}
