"""Our HTTP/2 against the h2 library, which checks every frame and window that we send."""

import gzip
import random
import struct

import h2.connection
import h2.events
import numpy as np
import pytest
from h2.settings import SettingCodes
from hyperframe import frame as wire

from h2_client import Client, message
from harness import Server, python_model, times
from modelport.transport.http2 import frames


@pytest.fixture(scope="module")
def server(folder):
    python_model(folder, "double", times(2))
    with Server(folder, "--grpc-infer-response-compression-level=low") as running:
        yield running


def doubled(count):
    return (np.arange(count, dtype=np.int32) * 2).tobytes()


@pytest.mark.parametrize(
    "settings",
    [{}, {"INITIAL_WINDOW_SIZE": 100, "HEADER_TABLE_SIZE": 0}, {"INITIAL_WINDOW_SIZE": 2**30}],
    ids=["usual", "tiny windows", "only the connection's window"],
)
def test_responses_share_a_connection_within_the_clients_windows(server, settings):
    with Client(server, **settings) as client:
        client.answer(client.call(message()))
        counts = {client.call(message(count)): count for count in (30000, 1, 20000, 4090)}
        for id, count in counts.items():
            headers, data = client.answer(id)
            assert (headers[b"grpc-status"], data[-4 * count :]) == (b"0", doubled(count))


def test_a_window_of_nothing_holds_a_response_until_the_settings_change(server):
    with Client(server, INITIAL_WINDOW_SIZE=0) as client:
        id = client.call(message(5))
        while not client.answers[id][0]:
            client.step()
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1000})
        assert client.answer(id)[1].endswith(doubled(5))


def test_padding_small_frames_long_headers_and_single_bytes(server):
    with Client(server) as client:
        id = client.call(message(3), piece=2, pad=3, long="x" * 30000)
        client.h2.ping(b"12345678")
        data = client.h2.data_to_send()
        for at in [*range(200), *range(len(data) - 600, len(data))]:
            client.socket.sendall(data[at : at + 1] if at != 199 else data[199:-600])
        assert client.answer(id)[1].endswith(doubled(3))
        while not any(isinstance(event, h2.events.PingAckReceived) for event in client.others):
            client.step()


def test_a_header_block_that_repeats_may_mean_something_else(server):
    """Each new value pushes the table along, so the same bytes then name another path."""
    with Client(server) as client:
        paths = [f"/no.Such/Method{n // 3}" for n in range(300)]
        for path in paths:
            assert client.answer(client.call(message(), path=path))[0][b"grpc-message"].endswith(
                path.encode()
            )


def test_one_connection_serves_many_thousands_of_calls(server):
    with Client(server) as client:
        for _ in range(60):
            ids = [client.call(message()) for _ in range(100)]
            assert {client.answer(id)[0][b"grpc-status"] for id in ids} == {b"0"}


def test_responses_are_compressed_only_for_a_client_that_takes_gzip(server):
    with Client(server) as client:
        headers, data = client.answer(client.call(message(1000), grpc_accept_encoding="gzip"))
        assert (headers[b"grpc-encoding"], data[0]) == (b"gzip", 1)
        assert gzip.decompress(data[5:]).endswith(doubled(1000))
        assert client.answer(client.call(message(1000)))[1][0] == 0


def test_the_server_keeps_a_deadline_itself(server, gate):
    with Client(server) as client:
        headers, _ = client.answer(client.call(message(gate=gate.name), grpc_timeout="50m"))
    assert headers[b"grpc-status"] == b"4"


@pytest.mark.parametrize(
    ("data", "headers", "expected"),
    [
        (b"", {}, b"got none"),
        (message() * 2, {}, b"got more"),
        (message()[:-1], {}, b"middle of a message"),
        (b"\1" + message()[1:], {}, b"does not go with grpc-encoding"),
        (b"\1" + message()[1:], {"grpc_encoding": "gzip"}, b"not valid gzip"),
        (b"\1" + message()[1:], {"grpc_encoding": "zstd"}, b"expected gzip or deflate"),
        (b"\0\xff\xff\xff\xff", {}, b"--grpc-max-input-size"),
        (message(), {"grpc_timeout": "soon"}, b"grpc-timeout `soon`"),
        (message(), {"content_type": "text/plain"}, b"415"),
    ],
    ids=lambda value: value.decode() if isinstance(value, bytes) and value[:1] > b"\1" else "",
)
def test_a_bad_call_fails_alone(server, data, headers, expected):
    with Client(server) as client:
        trailers, _ = client.answer(client.call(data, **headers))
        assert expected in trailers.get(b"grpc-message", trailers[b":status"])
        assert client.answer(client.call(message()))[0][b"grpc-status"] == b"0"


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (wire.DataFrame(5, b"x").serialize(), 1),
        (wire.HeadersFrame(2, b"", flags=["END_HEADERS"]).serialize(), 1),
        (wire.HeadersFrame(1, b"\xff\xff", flags=["END_HEADERS"]).serialize(), 9),
        (wire.HeadersFrame(1, b"").serialize() + wire.PingFrame(0).serialize(), 1),
        (
            wire.HeadersFrame(1).serialize()
            + wire.ContinuationFrame(1, bytes(16000)).serialize() * 5,
            11,
        ),
        (wire.DataFrame(1, bytes(20000)).serialize(), 6),
        (wire.WindowUpdateFrame(0, 2**31 - 1).serialize(), 3),
        (frames.frame(frames.SETTINGS, 0, 0, struct.pack(">HI", 5, 10)), 1),
    ],
    ids=["idle", "even", "hpack", "interleaved", "endless", "long", "window", "frame size"],
)
def test_a_broken_connection_gets_the_reason_and_others_go_on(server, sent, code):
    with Client(server) as client:
        client.step()
        client.socket.sendall(client.h2.data_to_send() + sent)
        while not isinstance(client.others[-1], h2.events.ConnectionTerminated):
            client.step()
        assert client.others[-1].error_code == code
        assert client.others[-1].additional_data
    assert server.y("double") == [2]


def test_http_on_the_grpc_port_names_the_right_one(server):
    response = server.web.get(f"http://{server.grpc_address}/v2")
    assert (response.status_code, "--http-port" in response.json()["error"]) == (400, True)


@pytest.mark.parametrize("seed", range(20))
def test_frames_are_the_same_however_the_bytes_are_split(seed):
    chance = random.Random(seed)
    sent = [
        (chance.choice([0, 0, 1]), 0, chance.choice([1, 1, 3]), chance.randbytes(size))
        for size in chance.choices([0, 5, 16384, 16384], k=30)
    ]
    data = frames.PREFACE + b"".join(frames.frame(*item) for item in sent)
    reader, parsed, at = frames.FrameReader(), [], 0
    while at < len(data):
        size = chance.choice([1, 3, 9, 16393, 20000, 70000])
        for frame_type, flags, id, payload in reader.feed(data[at : at + size]):
            pieces = payload if frame_type == frames.RUN else [payload]
            parsed += [(max(frame_type, 0), flags, id, bytes(piece)) for piece in pieces]
        at += size
    assert parsed == sent
