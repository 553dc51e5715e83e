"""Each reader of the usual request gives what the general reader gives, or leaves it to that."""

import json
import random

import hpack
import pytest

from modelport.codecs import grpc_schema
from modelport.codecs.v2 import grpc_messages, http_request, plain_numbers
from modelport.codecs.v2.grpc_layouts import Layouts
from modelport.codecs.v2.parameters import nowhere
from modelport.content.body_limits import BodyLimits
from modelport.core.errors import ServingError
from modelport.core.spec import ModelSpec
from modelport.transport.http1.parser import BadRequestError, BodyLimit, RequestParser
from modelport.transport.http2.frames import ProtocolError
from modelport.transport.http2.headers import HeaderReader
from modelport.transport.request_head import fields_of

LINES = [
    b"Host: a", b"X-Request-Id: 1", b"x-request-id: 2", b"A: b: c", b"A:b", b"A:  b", b"A: b ",
    b"A:\tb", b"A: \tb", b"A:", b"A: ", b"A : b", b": b", b" folded", b"A: \xe9", b"A: \0",
    b"A: b\nB: c", b"A: b\rB: c", b"A(: b", b"Content-Length: 2", b"content-length: 02",
    b"Content-Length: 2 ", b"Content-Length: +2", b"Content-Length: 2, 2", b"Content-Length: 3",
    b"Content-Length: 1001", b"Content-Length: " + b"9" * 30, b"Transfer-Encoding: chunked",
    b"Connection: close", b"Connection: Keep-Alive", b"Connection: keep-alive, close",
    b"Proxy-Connection: close", b"Upgrade: h2c", b"Connection: Upgrade", b"Expect: 100-continue",
    b"Long: " + b"a" * 200,
]  # fmt: skip
STARTS = [b"POST /a?b HTTP/1.1"] * 8 + [
    b"GET / HTTP/1.0", b"GET  / HTTP/1.1", b"get / HTTP/1.1", b"CONNECT / HTTP/1.1",
    b"\nGET / HTTP/1.1", b"GET /\x01 HTTP/1.1", b"GET http://a/ HTTP/1.1", b"PRI / HTTP/1.1",
]  # fmt: skip


def parsed_requests(parts):
    found = []

    def accept(head, body):
        line = head.method, head.target, head.keep_alive, head.is_http10
        found.append((line, head.headers, list(head.names), bytes(body)))

    parser = RequestParser(BodyLimit(1000), 300, accept, lambda _: True)
    try:
        for part in filter(None, parts):
            parser.feed(part)
    except BadRequestError as error:
        found.append(error.status)
    return found


def test_a_head_that_arrives_whole_reads_as_llhttp_reads_it():
    """A head that arrives in two pieces is left to llhttp's callbacks."""
    chance, after = random.Random(0), b"GET /next HTTP/1.1\r\n\r\n"
    for _ in range(8000):
        lines = chance.choices(LINES, k=chance.randrange(4))
        head = b"\r\n".join([chance.choice(STARTS), *lines, b"", b""])
        body = chance.choice([b"", b"h", b"hi", b"2\r\nhi\r\n0\r\n\r\n"])
        general = parsed_requests([head[:2], head[2:] + body, after[:2], after[2:]])
        assert parsed_requests([head + body, after]) == general, head + body
        assert parsed_requests([head, body, after]) == general, head + body


def test_header_blocks_read_as_the_hpack_library_wrote_them():
    chance = random.Random(0)
    for _ in range(40):
        encoder, reader = hpack.Encoder(), HeaderReader(1 << 20)
        for _ in range(10):
            if chance.random() < 0.2:
                encoder.header_table_size = chance.choice([0, 200, 4096])
            names = chance.choices(
                [b":path", b"cookie", b"a" * 200, b"x-id"], k=chance.randrange(5)
            )
            sizes = [0, 1, 126, 127, 128, 300]
            fields = [(name, chance.randbytes(chance.choice(sizes))) for name in names]
            block = encoder.encode(fields, huffman=chance.random() < 0.5)
            assert reader.read(block) == fields_of(fields)


def test_a_damaged_header_block_is_a_protocol_error_and_nothing_is_printed(capfd):
    chance, rejected = random.Random(0), 0
    whole = hpack.Encoder().encode([(":method", "POST"), ("x-a", "hello world"), ("b", "1" * 300)])
    for _ in range(10_000):
        block = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, 30)])])
        for _ in range(chance.randrange(3)):
            block[chance.randrange(min(24, len(block)))] = chance.choice([*range(256), 127, 255])
        try:
            HeaderReader(4096).read(bytes(block))
        except ProtocolError:
            rejected += 1
    assert rejected > 2500
    assert capfd.readouterr().err == ""


def described(request):
    tensors = [(t.name, t.datatype, t.shape, bytes(t.data)) for t in request.inputs]
    return tensors, request.id, request.parameters, request.outputs


def infer_request(rows=1, width=2, fill=0, **more):
    inputs = [{"name": name, "datatype": "INT16", "shape": [rows, width]} for name in "ab"]
    raw = [bytes([fill + n]) * (2 * rows * width) for n in (0, 1)]
    message = grpc_schema.message_class("inference.ModelInferRequest")
    fields = {"model_name": "m", "inputs": inputs, "raw_input_contents": raw} | more
    return message(**fields).SerializeToString()


def learned(*messages):
    layouts = Layouts()
    for data in messages:
        layouts.add(grpc_messages.parse(data), grpc_messages.decode_blocking(data, 1 << 20)[0])
    return layouts


@pytest.mark.parametrize("width", [2, 100, 50_000])
@pytest.mark.parametrize("id", ["", "a", "b" * 300])
def test_a_known_layout_is_read_with_another_id_and_other_data(width, id):
    more = {"width": width, "model_version": "3", "outputs": [{"name": "y"}]}
    data = infer_request(fill=7, id=id, **more)
    layout, request = learned(infer_request(id="first", **more)).read(memoryview(data))
    assert (layout.model, layout.version) == ("m", 3)
    assert described(request) == described(grpc_messages.decode_blocking(data, 1 << 20)[0])


def test_a_changed_message_reads_as_protobuf_reads_it_or_is_left_to_that():
    known = [
        infer_request(id="ab"),
        infer_request(rows=2),
        infer_request(parameters={"a": {"bool_param": True}}),
    ]
    chance, layouts, count = random.Random(0), learned(*known), 0
    for _ in range(10_000):
        data = bytearray(chance.choice(known))
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.randrange(3)] = chance.choice(
            [b"", b"\x1a\x01c", b"\x0a\x01n", b"\x3a\x00", chance.randbytes(1), chance.randbytes(2)]
        )
        if (found := layouts.read(bytes(data))) is not None:
            count += 1
            assert found[0].model == grpc_messages.parse(bytes(data))[0].model_name
            general = grpc_messages.decode_blocking(bytes(data), 1 << 20)[0]
            assert described(found[1]) == described(general)
    assert count > 200


def decoded(body):
    spec, limits = ModelSpec("m", 1, "onnx", None, None), BodyLimits(16, 10, 1 << 20)
    try:
        return described(http_request.decode(body, None, spec, nowhere, limits, True)[0])
    except ServingError as error:
        return error.message


DEEP = json.loads("[" * 20 + "1" + "]" * 20)
VALUES = [0, 1, -1, 300, 2**63, 0.1, 1e-50, 3.4028235e38, 3.5e38, 7e4, True, None, "1", [1], DEEP]


def test_json_reads_the_same_at_every_size():
    pick = random.Random(0).choice
    datatypes = ["FP16", "FP32", "FP32", "FP64", "BF16", "INT8", "INT64", "UINT64", "BOOL"]
    shapes = [[2], [1, 2]] * 6 + [[3], [2.0], [True, 2], [-1, -2], 2]
    in_tensor = [{}] * 9 + [{"parameters": {"binary_data_size": 8}}, {"name": 1}, {"x": DEEP}]
    beside = [{}, {}, {"id": "a"}, {"id": 1}, {"outputs": [{"name": "y"}]}, {"x": DEEP}]
    for _ in range(2500):
        data = [pick(VALUES), pick(VALUES[:2] * 8 + VALUES)]
        tensor = {"name": "x", "datatype": pick(datatypes), "shape": pick(shapes), "data": data}
        fields = pick([*beside, {"parameters": {"a": pick([1, DEEP])}}])
        body = json.dumps({"inputs": [tensor | pick(in_tensor)]} | fields).encode()
        general = decoded(body + b" " * plain_numbers.MAX_SIZE)
        assert decoded(body) == decoded(body + b" " * 2000) == general, body


def test_objects_that_are_nested_too_deeply_are_rejected_at_every_size():
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    nested = json.loads('{"a":' * 300 + "1" + "}" * 300)
    body = json.dumps({"inputs": [tensor], "unknown": nested}).encode()
    spec, limits = ModelSpec("m", 1, "onnx", None, None), BodyLimits(256, 10, 1 << 20)
    for padding in (0, plain_numbers.MAX_SIZE):
        with pytest.raises(ServingError, match="nested too deeply"):
            http_request.decode(body + b" " * padding, None, spec, nowhere, limits)
