"""Large inputs stay in shared memory, and each request still gets its own, untouched."""

import http.client
import json
import socket
import sys

import httpx
import numpy as np
import pytest

from harness import Server, declare, ensemble, outputs, python_model, wait_for

SIZE = 50_000
# Y says whether X lies in shared memory, and then has X's first and last values.
WHERE = """
def one(self, request):
    x = get(request)
    ranges = [line.split()[0].split("-") for line in open("/proc/self/maps") if "memfd" in line]
    shared = any(int(low, 16) <= x.ctypes.data < int(high, 16) for low, high in ranges)
    return reply(Y=np.array([shared, x[0], x[-1]], np.int32))
"""
KEEPS = """
kept = []

def one(self, request):
    self.kept.append(get(request)[-2:])
    return reply(Y=np.concatenate(self.kept))
"""
ADDS = """
def one(self, request):
    x = get(request)
    x += 1
    if (marker := params(request).get("die_once")) and not os.path.exists(marker):
        open(marker, "w").close()
        os._exit(1)
    return reply(Y=x)
"""
FORKS = """
def one(self, request):
    x = get(request)
    if (path := params(request).get("path")) and not os.fork():
        while not os.path.exists(path + ".go"):
            time.sleep(0.01)
        with open(path + ".part", "w") as file:
            file.write(str(np.unique(x).tolist()))
        os.rename(path + ".part", path)
        os._exit(0)
    return reply(Y=x[:1].copy())
"""
CHILD_WRITES = """
def one(self, request):
    x = get(request)
    for added in (1, 2):
        x += added
        if not (child := os.fork()):
            x.fill(0)
            os._exit(0)
        os.waitpid(child, 0)
    return reply(Y=x)
"""
REPLAY = 'parameters { key: "modelport_replay" value { string_value: "true" } }'


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "front ends"])
def server(request, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name, body in (("where", WHERE), ("keeps", KEEPS), ("adds", ADDS), ("forks", FORKS)):
        python_model(models, name, body)
    python_model(models, "child", CHILD_WRITES)
    python_model(models, "replayed", ADDS, REPLAY)
    tensors = declare("input", "X") + declare("output", "A") + declare("output", "B")
    ensemble(models, "twice", "adds X=X > Y=A", "adds X=X > Y=B", tensors=tensors)
    with Server(models, f"--http-workers={request.param}") as running:
        for name in ("where", "keeps", "adds", "forks", "child", "replayed", "twice"):
            for _ in range(2):  # so that each front end knows the model
                running.post(name)
        yield running


@pytest.fixture(params=["http", "grpc"])
def infer(request, server):
    def call(model, x, output="Y", **options):
        if request.param == "http":
            return server.infer(model, {"X": x}, **options)[output]
        return server.call(model, {"X": x}, **options).as_numpy(output)

    return call


def full(value):
    return np.full(SIZE, value, np.int32)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_model_gets_a_large_input_in_shared_memory(infer):
    for value in range(3):
        assert infer("where", full(value)).tolist() == [True, value, value]


def test_an_input_that_a_model_keeps_is_never_overwritten(infer):
    kept = [infer("keeps", full(value)) for value in range(6)][-1]
    assert kept[-12:].tolist() == [value for value in range(6) for _ in "ab"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_model_that_keeps_every_input_leaves_shared_memory_for_the_others(tmp_path):
    python_model(tmp_path, "keeps", KEEPS)
    python_model(tmp_path, "where", WHERE)
    x = np.zeros(8 << 20, np.int32)
    with Server(tmp_path) as server:
        for _ in range(17):  # more than a segment
            server.infer("keeps", {"X": x})
        assert server.infer("where", {"X": x})["Y"].tolist() == [True, 0, 0]


def test_a_model_may_write_into_its_input(infer):
    for value in range(3):
        assert np.array_equal(infer("adds", full(value)), full(value + 1))


def test_a_retry_gets_the_input_as_it_came(infer, tmp_path):
    y = infer("replayed", full(1), parameters={"die_once": str(tmp_path / "died")})
    assert (tmp_path / "died").exists()
    assert np.array_equal(y, full(2))


def test_each_step_of_an_ensemble_gets_the_input_as_it_came(infer):
    for output in "AB":
        assert np.array_equal(infer("twice", full(1), output), full(2))


def test_a_forked_process_never_sees_a_later_request(infer, tmp_path):
    path = tmp_path / "seen"
    assert infer("forks", full(7), parameters={"path": str(path)}).tolist() == [7]
    for value in range(4):
        assert infer("forks", full(value)).tolist() == [value]
    (tmp_path / "seen.go").touch()
    wait_for(path.exists)
    assert path.read_text() == "[7]"


def test_what_a_forked_process_writes_into_an_input_stays_its_own(infer):
    for value in range(3):
        assert np.array_equal(infer("child", full(value)), full(value + 3))


def binary_request(x):
    tensor = {"name": "X", "datatype": "INT32", "shape": x.shape}
    text = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": x.nbytes}}]})
    lines = [
        "POST /v2/models/adds/infer HTTP/1.1",
        f"Inference-Header-Content-Length: {len(text)}",
        f"Content-Length: {len(text) + x.nbytes}",
    ]
    return "\r\n".join([*lines, "", text]).encode() + x.tobytes()


@pytest.mark.parametrize("piece", [1000, 70_001, 1 << 30])
def test_large_and_small_requests_follow_each_other_on_a_connection(server, pool, piece):
    sent = [np.arange(size, dtype=np.int32) + size for size in (SIZE, 3, 99_999, 9000, 1, SIZE)]
    data = b"".join(map(binary_request, sent))
    with server.connect() as connection, connection.makefile("rb") as stream:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        pool.submit(
            lambda: [connection.sendall(data[n : n + piece]) for n in range(0, len(data), piece)]
        )
        for x in sent:
            assert stream.readline() == b"HTTP/1.1 200 OK\r\n"
            body = stream.read(int(http.client.parse_headers(stream)["content-length"]))
            assert json.loads(body)["outputs"][0]["data"] == (x + 1).tolist()


def test_bodies_that_are_announced_and_never_sent_do_not_stop_others(server):
    """They fill the shared memory for messages, so the next one is read into the heap."""
    head = b"POST /v2/models/adds/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n{"
    connections = [server.connect() for _ in range(80)]
    for number, connection in enumerate(connections):
        connection.sendall(head % (1 << max(15, 25 - number // 6) if number > 15 else 32 << 20))
    try:
        for value in range(4):
            assert np.array_equal(server.infer("adds", {"X": full(value)})["Y"], full(value + 1))
    finally:
        for connection in connections:
            connection.close()


def test_a_steady_load_of_large_json_gives_each_client_its_own_result(tmp_path, pool):
    def client(number):
        x = (np.arange(200_000) + number).tolist()
        with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as web:
            tensor = {"name": "X", "datatype": "INT32", "shape": [len(x)], "data": x}
            body = json.dumps({"inputs": [tensor]})
            for _ in range(40):
                response = web.post("/v2/models/ends/infer", content=body)
                assert outputs(response) == {"Y": [x[0], x[-1]]}

    python_model(tmp_path, "ends", "def one(self, request): return reply(Y=get(request)[[0, -1]])")
    with Server(tmp_path) as server:
        list(pool.map(client, range(6)))
