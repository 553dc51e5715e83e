"""What clients can make a server hold is bounded in sum. An unauthorized body is not kept."""

import contextlib
import gzip
import json
import select
import time

import grpc
import numpy as np
import pytest

from harness import (
    COUNT,
    DECOUPLED,
    Server,
    declare,
    ensemble,
    error,
    events,
    python_model,
    times,
    wait_for,
    write,
)

KEY = "k" * 32
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
SIZE = "import numpy as np\nclass Size:\n    def predict(self, x: np.ndarray): return x.size\n"
ORDERED = f"{DECOUPLED} max_batch_size: 1 dynamic_batching {{ preserve_ordering: true }}"
BYTES = declare("input", "X", "UINT8") + declare("output", "Y", "UINT8")
ADD = "def one(self, request): return reply(Y=get(request) + 1)"


def peak(server):
    """The peak memory of the server's main process, in MiB."""
    with open(f"/proc/{server.process.pid}/status") as file:
        return int(file.read().partition("VmHWM:")[2].split()[0]) >> 10


def begin(server, path, length, **headers):
    link = server.connect()
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    link.sendall(
        f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n{lines}\r\n".encode()
    )
    return link


def status(link):
    return int(link.recv(4096).split()[1])


@pytest.fixture(scope="module")
def keyed(folder, door):
    python_model(folder, "m", times(2))
    with door(folder / "m", env={"MODELPORT_API_KEYS": KEY}) as running:
        yield running


@pytest.mark.parametrize(
    "path",
    [
        "/v2/models/m/infer",
        "/invocations",
        "/endpoints/m/invocations",
        "/predictions/m",
        "/v1/models/m:predict",
        "/v1/chat/completions",
    ],
)
def test_the_key_is_checked_before_the_body_with_the_dialects_own_error(keyed, path):
    with begin(keyed, path, 1 << 20, Expect="100-continue") as link:
        early = link.recv(4096)
        while b"}" not in early:
            early += link.recv(4096)
    whole = keyed.web.post(path)
    assert early.startswith(b"HTTP/1.1 401")
    assert json.loads(early.partition(b"\r\n\r\n")[2]) == whole.json()


def test_a_client_with_a_key_is_asked_for_its_body(keyed):
    headers = AUTHORIZED | {"Expect": "100-continue", "Content-Type": "application/json"}
    with begin(keyed, "/invocations", 3, **headers) as link:
        assert status(link) == 100
        link.sendall(b"[4]")
        assert status(link) == 200


def test_a_body_for_a_path_that_needs_no_key_is_not_kept(keyed):
    before, part = peak(keyed), bytes(1 << 20)
    for path, expected in (("/ping", 200), ("/nowhere", 404)):
        with begin(keyed, path, 100 << 20) as link:
            for _ in range(100):
                link.sendall(part)
            assert status(link) == expected
    assert peak(keyed) - before < 50


@pytest.fixture(scope="module")
def server(folder):
    repository = folder / "bounded"
    python_model(repository, "m", times(2))
    python_model(repository, "two", COUNT, ORDERED + " instance_group { count: 2 kind: KIND_CPU }")
    python_model(repository, "one", COUNT, ORDERED)
    python_model(repository, "add", ADD, tensors=BYTES)
    for count in (40, 1000):
        names = ["X", *(f"t{n}" for n in range(count - 1)), "Y"]
        steps = [f"add X={a} > Y={b}" for a, b in zip(names, names[1:], strict=False)]  # noqa: RUF007
        ensemble(repository, f"chain{count}", *steps, tensors=BYTES)
    files = [write(repository / f"{name}.py", SIZE) for name in ("busy", "calm")]
    flags = "--max-body-memory=48MiB", f"--max-queue-bytes={20 << 20}"
    with Server(*repository.glob("*/"), *files, *flags) as running:
        yield running


def test_an_ensemble_holds_a_tensor_only_until_its_last_reader_has_run(server):
    before = peak(server)
    assert server.infer("chain40", {"X": np.zeros(4 << 20, np.uint8)})["Y"][-1] == 40
    assert peak(server) - before < 80
    assert server.infer("chain1000", {"X": np.zeros(1, np.uint8)})["Y"] == [1000 % 256]


def test_bodies_that_are_arriving_and_waiting_share_one_limit_on_every_port(server):
    def over_grpc():
        with grpc.insecure_channel(server.grpc_address) as channel:
            call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            with pytest.raises(grpc.RpcError) as caught:
                call(bytes(12 << 20), timeout=60)
        return caught.value.details()

    def inflated():
        packed = {"Content-Encoding": "gzip"}
        body = gzip.compress(bytes(12 << 20))
        return server.web.post("/v2/models/m/infer", content=body, headers=packed)

    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(begin(server, "/invocations", 11 << 20)).sendall(bytes(10 << 20))
        wait_for(lambda: "--max-body-memory" in over_grpc())
        rejected = server.web.post("/v2/models/m/infer", content=bytes(12 << 20))
        assert ("--max-body-memory" in error(rejected, 503), rejected.headers["Retry-After"]) == (
            True,
            "1",
        )
        assert "--max-body-memory" in error(inflated(), 503)
        assert server.y("m", [1]) == [2]
    wait_for(lambda: inflated().status_code == 400)
    for _ in range(6):  # each gives its bytes back
        assert "--max-body-memory" not in over_grpc()
        assert server.web.post("/v2/models/m/infer", content=bytes(12 << 20)).status_code == 400


def test_a_flood_waits_for_parsing_in_its_own_models_queue(server):
    body = json.dumps([[0.5] * 10] * 20_000).encode()  # 1 MB
    with contextlib.ExitStack() as stack:
        flood = [
            stack.enter_context(begin(server, "/predictions/busy", len(body))) for _ in range(30)
        ]
        for link in flood:
            link.sendall(body)
        assert server.web.post("/predictions/calm", json=[[0.5] * 10] * 4000).json() == [40_000]
        done = select.select(flood, [], [], 0)[0]
        statuses = {link: status(link) for link in flood}
    assert set(statuses.values()) == {200, 503}
    assert sum(statuses[link] == 200 for link in done) < list(statuses.values()).count(200)


def test_a_held_stream_pauses_and_then_comes_complete(server, tmp_path, gate, pool):
    def later():
        with server.stream("two", X=[[60]], width=250_000, progress=str(progress)) as response:
            return [event["Y"][0] for event in events(response)]

    progress = write(tmp_path / "progress", "")
    with server.stream("two", X=[[2]], gate=gate.name) as first:
        held = pool.submit(later)
        wait_for(lambda: len(progress.read_text()) > 20)
        time.sleep(0.3)
        assert len(progress.read_text()) < 40
        gate.open()
        assert [event["Y"] for event in events(first)] == [0, 1]
    assert held.result() == list(range(60))


def test_one_that_may_block_the_first_fails_at_the_limit(server, gate):
    with server.stream("one", X=[[2]], gate=gate.name) as first:
        with server.stream("one", X=[[60]], width=250_000) as second:
            assert "preserve_ordering" in json.loads(second.read())["error"]
        gate.open()
        assert [event["Y"] for event in events(first)] == [0, 1]


def test_a_recording_has_a_size_and_no_keys(tmp_path):
    path = tmp_path / "traffic.jsonl"
    flags = "--record", path, "--max-record-size=1000"
    with Server(python_model(tmp_path, "m"), *flags) as server:
        query = (
            "api_key=s3cret&top=3;token=s3cret&X-Amz-Signature=s3cret&access%5Ftoken=s3cret&s3cret"
        )
        referer = {"Referer": "http://a/?key=s3cret"}
        for _ in range(20):
            assert server.web.post(f"/invocations?{query}", json=[1], headers=referer).is_success
        assert "--max-record-size" in server.log
    text = path.read_text()
    assert (500 < len(text) <= 1000, "s3cret" in text) == (True, False)
    assert {json.loads(line)["path"] for line in text.splitlines()[1:]} == {"/invocations?top=3"}
