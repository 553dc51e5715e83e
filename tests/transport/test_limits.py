"""Past each limit the error names its flag, and others are still served."""

import contextlib
import gzip
import http.client
import json
import time

import grpc
import h2.events
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from dialects import paths, probe, v2_http
from endpoints import TARGET, pack
from h2_client import Client, message
from harness import Server, error, failure, one_line, python_model, tensor, times, wait_for
from torchserves import mar

FLAGS = {
    "max-header-size": 2000,
    "max-pipelined-requests": 3,
    "max-streams": 4,
    "max-stream-resets": 20,
    "stall-timeout": 1,
    "max-json-depth": 10,
    "max-form-parts": 3,
    "max-tensor-elements": 5_000_000,
    "http-max-input-size": 30_000_000,
}
INFER = b"POST /v2/models/double/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def server(folder):
    probe(folder, "m")
    python_model(folder, "double", times(2))
    python_model(folder, "wide", "def one(self, r): return reply(Y=np.zeros(8 << 20, np.int32))")
    flags = [f"--{flag}={value}" for flag, value in FLAGS.items()]
    with Server(*paths(folder), mar(folder, "archive"), *flags) as running:
        yield running


def request(**parameters):
    body = json.dumps({"inputs": [tensor("X", "INT32", [1])], "parameters": parameters}).encode()
    return INFER % len(body) + body


def responses(link):
    """The status and body of each, until the server closes."""
    with link.makefile("rb") as file:
        while line := file.readline():
            size = int(http.client.parse_headers(file).get("Content-Length", 0))
            yield int(line.split()[1]), file.read(size).decode()


def goodbye(client):
    while not (client.others and isinstance(client.others[-1], h2.events.ConnectionTerminated)):
        client.step()
    return (client.others[-1].additional_data or b"").decode()


def test_headers(server):
    assert server.web.get("/v2", headers={"a": "b" * 1500}).status_code == 200
    assert "(--max-header-size)" in error(server.web.get("/v2", headers={"a": "b" * 2000}), 431)
    with Client(server) as client:
        client.begin(a="b" * 4000)
        assert "--max-header-size" in goodbye(client)


@pytest.mark.parametrize(
    ("path", "start"),
    [
        ("/v2/models/double/infer", '{"inputs": [{"name": "X", "datatype": "INT32", "data": '),
        ("/v2/models/double/generate", '{"X": '),
        ("/v2/repository/index", '{"ready": '),
        ("/v1/models/double:predict", '{"instances": '),
        ("/v1/models/archive:predict", '{"instances": '),
        ("/invocations", '{"X": '),
        ("/predictions/double", '{"X": '),
        ("/predictions/archive", '{"X": '),
        ("/v1/chat/completions", '{"model": "m-chat", "messages": '),
    ],
)
@pytest.mark.parametrize("depth", [11, 1_000_000])
def test_json_depth(server, path, start, depth):
    body = start + "[" * depth + "1" + "]" * depth + ("}]}" if "inputs" in start else "}")
    headers = {"Content-Type": "application/json", TARGET: "double"}
    response = server.web.post(path, content=body, headers=headers)
    assert (response.status_code, "10 (--max-json-depth)" in response.text) == (400, True)


@pytest.mark.parametrize("field", ["parameters", "unknown"])
def test_json_depth_beside_plain_inputs(server, field):
    inputs = '[{"name": "X", "datatype": "INT32", "shape": [1], "data": [1]}]'
    body = f'{{"inputs": {inputs}, "{field}": ' + '{"a":' * 10 + "1" + "}" * 11
    response = server.web.post("/v2/models/double/infer", content=body)
    assert (response.status_code, "10 (--max-json-depth)" in response.text) == (400, True)


def test_brackets_in_a_text_are_no_depth(server):
    assert v2_http(server, "m", "[" * 50).echo == "[" * 50
    assert v2_http(server, "m", '\\"' + "{" * 50 + "\\").status == 200


@pytest.mark.parametrize("name", ["archive", "double"])
def test_form_parts(server, name):
    parts = {"data": b"[1]", "b": b"", "c": b""}
    assert server.web.post(f"/predictions/{name}", files=parts).status_code == 200
    response = server.web.post(f"/predictions/{name}", files=parts | {"d": b""})
    assert (response.status_code, "3 parts (--max-form-parts)" in response.text) == (413, True)


def test_tensor_elements_are_checked_before_the_data(server):
    claim = {"name": "X", "datatype": "INT32", "shape": [5_000_001]}
    assert (
        "5000000 elements (--max-tensor-elements)"
        in server.post("double", claim | {"data": [1]}).text
    )
    npy = b"\x93NUMPY\1\0\x46\0{'descr': '<i4', 'fortran_order': False, 'shape': (5000001,)}"
    headers = {"Content-Type": "application/x-npy", TARGET: "double"}
    response = server.web.post("/invocations", content=npy.ljust(79) + b"\n", headers=headers)
    assert (response.status_code, "0 bytes of data" in response.text) == (400, True)
    with grpc.insecure_channel(server.grpc_address) as channel:
        request = service_pb2.ModelInferRequest(model_name="double", inputs=[claim])
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(request)
        assert "--max-tensor-elements" in call.details()


@pytest.mark.parametrize(
    "path", ["/v2/models/double/infer", "/invocations", "/v1/chat/completions", "/predictions/m"]
)
def test_inflated_size(server, path):
    headers = {"Content-Encoding": "gzip", "Content-Type": "application/json", TARGET: "double"}
    response = server.web.post(path, content=gzip.compress(b" " * 30_000_001), headers=headers)
    assert (response.status_code, "--http-max-input-size" in response.text) == (413, True)


def test_archive_entries(tmp_path):
    archive = pack(tmp_path / "m.tar.gz", {f"{n}.txt": "" for n in range(6)})
    assert "--max-archive-entries" in one_line(archive, "--max-archive-entries=5")


def test_pipelined_requests_up_to_the_limit_are_served(server):
    with server.connect() as link:
        link.sendall(request() * 6)
        *served, (status, text) = responses(link)
    assert [status for status, _ in served] == [200] * 4
    assert (status, "--max-pipelined-requests" in text) == (429, True)


def test_streams_past_the_limit_are_rejected_so_that_they_can_be_sent_again(server, gate):
    with Client(server) as client:  # it sends before it has read our settings
        *taken, surplus = [client.call(message(gate=gate.name)) for _ in range(5)]
        assert client.answer(surplus) == ({}, b"")
        gate.open()
        assert [client.answer(id)[0][b"grpc-status"] for id in taken] == [b"0"] * 4
    wait_for(lambda: "--max-streams" in server.log)


def test_a_real_client_waits_for_a_free_stream(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        calls = [call.future(message()[5:], timeout=60) for _ in range(50)]
        assert {each.code() for each in calls} == {grpc.StatusCode.OK}


def test_stream_resets(server):
    with Client(server) as client:
        for _ in range(15):
            client.h2.reset_stream(client.begin())
        assert client.answer(client.call(message()))[0][b"grpc-status"] == b"0"
        for _ in range(15):
            client.h2.reset_stream(client.begin())
        assert "--max-stream-resets" in goodbye(client)


@pytest.mark.parametrize("sent", [b"GET /v2 HT", INFER % 1000 + b"{"], ids=["head", "body"])
def test_a_sender_that_is_too_slow(server, sent):
    with server.connect() as link:
        link.sendall(sent)
        if sent.endswith(b"{"):
            for _ in range(20):
                link.sendall(b" ")
                time.sleep(0.1)
        ((status, text),) = responses(link)
    assert (status, "--stall-timeout" in text) == (408, True)


def test_a_sender_that_is_slow_and_steady_is_served(server):
    head, _, body = request(padding="x" * 40_000).partition(b"\r\n\r\n")
    with server.connect() as link:
        link.sendall(head + b"\r\nConnection: close\r\n\r\n")
        for at in range(0, len(body), 1000):
            link.sendall(body[at : at + 1000])
            time.sleep(0.06)
        assert [status for status, _ in responses(link)] == [200]


def test_a_call_whose_message_never_ends(server):
    with Client(server) as client:
        client.h2.send_data(id := client.begin(), message()[:-1])
        assert b"--stall-timeout" in client.answer(id)[0][b"grpc-message"]


def test_waiting_for_a_model_or_on_an_open_stream_is_no_stall(server):
    with server.talk() as stream:
        assert v2_http(server, "m", "sleep 2").status == 200
        stream.send("double")
        assert stream.ys(1) == [[2]]


def test_a_reader_that_stops_is_disconnected(server):
    with server.connect() as link:
        link.sendall(request().replace(b"double", b"wide"))
        wait_for(lambda: "has stopped reading" in server.log)
        with contextlib.suppress(ConnectionResetError):
            assert len(next(responses(link))[1]) < 16 << 20
    with Client(server, INITIAL_WINDOW_SIZE=0) as client:
        assert b"grpc-status" not in client.answer(client.call(message()))[0]


def test_an_idle_connection_is_closed(tmp_path):
    with Server(python_model(tmp_path, "double"), "--keep-alive=0.5") as server:
        with server.connect() as link:
            link.sendall(request())
            assert [status for status, _ in responses(link)] == [200]
        with Client(server) as client:
            assert goodbye(client) == ""


def test_connections_past_the_limit_get_only_health_checks(tmp_path):
    with Server(python_model(tmp_path, "double"), "--max-connections=3") as server:
        with contextlib.ExitStack() as held:
            for _ in range(3):
                held.enter_context(server.connect())
                held.enter_context(Client(server)).step()
            rejection = server.send("double", [1])
            assert "3 connections (--max-connections)" in error(rejection, 503)
            assert rejection.headers["Retry-After"] == "1"
            assert server.web.get("/v2/health/ready").status_code == 200
            with server.grpc() as client:
                assert client.is_server_ready()
            assert "--max-connections" in failure(server.call, "double")
        wait_for(lambda: server.send("double", [1]).status_code == 200)
