"""HTTP/1.1 itself, over bare sockets and curl."""

import http.client
import json
import shutil
import socket
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Server, python_model, tensor
from modelport.transport.http1.parser import BodyLimit, RequestParser


@pytest.fixture(scope="module")
def server(folder):
    python_model(folder, "echo")
    with Server(folder) as running:
        yield running


def body(*values):
    return json.dumps({"inputs": [tensor("X", "INT32", list(values))]}).encode()


def request(value, headers=b"", version=b"1.1"):
    head = b"POST /v2/models/echo/infer HTTP/%b\r\nHost: x\r\n%bContent-Length: %d\r\n\r\n"
    return head % (version, headers, len(body(value))) + body(value)


def read(file):
    status = int(file.readline().split()[1])
    headers = http.client.parse_headers(file)
    return status, headers, file.read(int(headers.get("Content-Length", 0)))


def read_response(file):
    status, _, content = read(file)
    assert status == 200, content
    return json.loads(content)["outputs"][0]["data"][0]


@pytest.fixture
def link(server):
    with server.connect() as connection, connection.makefile("rb") as file:
        yield connection, file


def test_equal_heads_with_different_bodies_get_their_own_responses(link):
    connection, file = link
    for value in (1, 2, 30, 3, 40):
        connection.sendall(request(value))
        assert read_response(file) == value


def test_pipelined_requests_are_served_in_order_up_to_a_broken_one(link):
    connection, file = link
    connection.sendall(b"".join(map(request, range(300))) + b"nonsense\r\n\r\n")
    assert [read_response(file) for _ in range(300)] == list(range(300))
    status, _, content = read(file)
    assert (status, "not valid HTTP" in json.loads(content)["error"], file.read()) == (
        400,
        True,
        b"",
    )


def test_expect_100_continue(link):
    connection, file = link
    head, _, rest = request(5, b"Expect: 100-continue\r\n").partition(b"\r\n\r\n")
    for _ in range(2):
        connection.sendall(head + b"\r\n\r\n")
        assert read(file)[0] == 100
        connection.sendall(rest)
        assert read_response(file) == 5


def test_an_offer_to_upgrade_is_ignored(link):
    connection, file = link
    for value in (1, 2):
        connection.sendall(
            request(value, b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n")
        )
        assert read_response(file) == value


def test_http_1_0_keeps_the_connection_only_if_asked(link):
    connection, file = link
    connection.sendall(request(1, b"Connection: keep-alive\r\n", b"1.0"))
    assert read(file)[1]["Connection"] == "keep-alive"
    connection.sendall(request(2, version=b"1.0"))
    assert (read_response(file), file.read()) == (2, b"")


def test_head_has_no_body(link):
    connection, file = link
    connection.sendall(b"HEAD /v2?x=1 HTTP/1.1\r\nConnection: close\r\n\r\n")
    whole = file.read()
    assert whole.startswith(b"HTTP/1.1 200")
    assert whole.endswith(b"\r\n\r\n")


def test_a_probe_that_closes_its_side_is_still_served(link):
    connection, file = link
    connection.sendall(b"GET /v2/health/live HTTP/1.0\r\n\r\n")
    connection.shutdown(socket.SHUT_WR)
    assert read(file)[0] == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (
            b"POST /v2/models/echo/infer HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"
            + bytes(1 << 22),
            413,
        ),
        (b"GET /v2 HTTP/1.1\r\nCookie: " + b"a" * 200_000, 431),
        (b"GET /v2 HTTP/1.1\r\n" + b"A: b\r\n" * 20_000 + b"\r\n", 431),
        (b"GET /" + b"a" * 200_000, 431),
        (request(1, b"Transfer-Encoding: chunked\r\n"), 400),
    ],
    ids=["body", "one header", "many headers", "path", "two framings"],
)
def test_rejections_reach_a_client_that_is_still_sending(link, sent, status):
    connection, file = link
    connection.sendall(sent)
    assert read(file)[0] == status


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize(
    "flags", [[], ["--http2"], ["--compressed"], ["-H", "Transfer-Encoding: chunked"]]
)
def test_curl_with_a_large_body(server, flags):
    values = list(range(300_000))
    command = [
        "curl",
        "-sS",
        "--noproxy",
        "*",
        *flags,
        "--data-binary",
        "@-",
        f"{server.url}/v2/models/echo/infer",
    ]
    output = subprocess.run(command, input=body(*values), capture_output=True, check=True).stdout
    assert json.loads(output)["outputs"][0]["data"] == values


CHUNKED = b"POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
MESSAGES = [
    (b"GET /a HTTP/1.1\r\n\r\n", b""),
    (b"\r\nGET /a HTTP/1.1\r\n\r\n", b""),
    (CHUNKED, b"hi"),
    (request(1), body(1)),
    (request(2), body(2)),
    (request(3, b"Connection: Upgrade\r\nUpgrade: h2c\r\n"), body(3)),
    (
        b"POST /a HTTP/1.1\r\nContent-Length: 19\r\n\r\nGET /a HTTP/1.1\r\n\r\n",
        b"GET /a HTTP/1.1\r\n\r\n",
    ),
]


@settings(max_examples=500, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(MESSAGES), st.sets(st.integers(0, 60), max_size=2), st.booleans()
        ),
        max_size=12,
    )
)
def test_requests_read_the_same_however_the_bytes_are_split(plan):
    bodies, pending = [], b""
    reader = RequestParser(
        BodyLimit(1000), 1000, lambda _, content: bodies.append(content), lambda _: True
    )
    for (message, _), cuts, whole in plan:
        start = 0
        for cut in [*sorted(cuts), *([len(message)] if whole else [])]:
            if piece := pending + message[start:cut]:
                reader.feed(piece)
            start, pending = max(start, cut), b""
        pending += message[start:]
    reader.feed(pending)
    assert bodies == [content for (_, content), _, _ in plan]
