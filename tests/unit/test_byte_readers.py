"""Each reader with a Cython form gives what a general reader gives, or leaves the input to that."""

import codecs
import itertools
import json
import random
import struct
from decimal import Decimal

import hpack
import numpy as np
import pytest

from modelport.codecs.v2 import http_request, plain_request
from modelport.codecs.v2.parameters import nowhere
from modelport.content.body_limits import BodyLimits
from modelport.core.errors import ServingError
from modelport.core.spec import ModelSpec
from modelport.core.tensor import DTYPES
from modelport.transport.http1 import plain_head
from modelport.transport.http1.parser import BadRequestError, BodyLimit, RequestParser
from modelport.transport.http2 import hpack_decoder

# `make test-unit` runs these on the plain source, and `make test` on the compiled build.
IS_COMPILED = not plain_request.__file__.endswith(".py")
read_head, read_request, HpackDecoder = plain_head.read, plain_request.read, hpack_decoder.Decoder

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


def parsed_requests(parts, max_body=1000):
    found = []

    def accept(head, body):
        line = head.method, head.target, head.keep_alive, head.is_http10
        found.append((line, head.headers, list(head.names), bytes(body)))

    parser = RequestParser(BodyLimit(max_body), 300, accept, lambda _: True)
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


USUAL_HEAD = (
    b"POST /a/b?c=d HTTP/1.1\r\nHost: a b\r\nContent-Length: 2\r\nConnection: keep-alive\r\n\r\n"
)


def test_the_usual_head_is_taken():
    headers = {b"host": b"a b", b"content-length": b"2", b"connection": b"keep-alive"}
    names = [b"Host", b"Content-Length", b"Connection"]
    found = read_head(USUAL_HEAD + b"hi", 300)
    assert found == (b"POST", b"/a/b?c=d", headers, names, len(USUAL_HEAD), 2)


def test_a_head_with_any_byte_at_any_place_reads_as_llhttp_reads_it():
    for at in range(2, len(USUAL_HEAD)):
        assert read_head(USUAL_HEAD[:at], 300) is None
        for byte in range(256):
            for skipped in (0, 1):
                data = USUAL_HEAD[:at] + bytes([byte]) + USUAL_HEAD[at + skipped :] + b"hi"
                assert parsed_requests([data]) == parsed_requests([data[:2], data[2:]]), data


@pytest.mark.parametrize(
    "lines",
    [
        b"",
        b"Odd:spacing\r\n",
        b"Expect: 100-continue\r\n",
        b"Connection: Upgrade\r\nUpgrade: h2c\r\n",  # as Java's client and `curl --http2` offer
        b"Connection: Upgrade\r\nUpgrade: h2c\r\nExpect: 100-continue\r\n",
    ],
)
@pytest.mark.parametrize("size", [100, 40_000])
def test_a_body_is_whole_however_its_request_is_cut(lines, size):
    chance = random.Random(0)
    bodies = [chance.randbytes(size), chance.randbytes(size), b""]
    head = b"POST / HTTP/1.1\r\n" + lines + b"Content-Length: %d\r\n\r\n"
    data = b"".join(head % len(body) + body for body in bodies)
    near_heads = [at + step for at in (0, len(head) + size) for step in range(len(head) + 20)]
    for _ in range(500):
        cuts = sorted([0, *chance.sample(near_heads, 2), chance.randrange(len(data)), len(data)])
        parts = [data[start:end] for start, end in itertools.pairwise(cuts)]
        assert [found[-1] for found in parsed_requests(parts, size)] == bodies, cuts


def test_more_header_names_than_are_remembered():
    for number in [*range(3000), *range(3000)]:
        name = b"X-%d" % number
        found = read_head(b"GET / HTTP/1.1\r\n%b: 1\r\n\r\n" % name, 300)
        assert found[2:4] == ({name.lower(): b"1"}, [name])


def test_every_index_of_the_static_table_and_every_huffman_code():
    block = bytes(range(0x81, 0x80 + 62))
    assert HpackDecoder(1 << 20).decode(block) == hpack.Decoder().decode(block, raw=True)
    for byte in range(256):
        fields = [(b"a", b"0" * count + bytes([byte]) * 3) for count in range(9)]
        assert HpackDecoder(1 << 20).decode(hpack.Encoder().encode(fields)) == fields


def test_damaged_header_blocks_read_as_the_hpack_library_reads_them():
    chance, counts = random.Random(0), {"taken": 0, "rejected": 0}
    for _ in range(6000):
        encoder, ours, theirs = hpack.Encoder(), HpackDecoder(1000), hpack.Decoder(1000)
        for _ in range(6):
            if chance.random() < 0.2:
                encoder.header_table_size = chance.choice([0, 100, 4096, 4097])
            values = [b"", b"POST", b"hello, world", b"\xff\0", b"1" * 130, b"2" * 500]
            names = chance.choices([b":method", b"x-id", b"cookie"], k=chance.randrange(1, 4))
            fields = [(name, chance.choice(values), chance.random() < 0.2) for name in names]
            block = bytearray(encoder.encode(fields, huffman=chance.random() < 0.7))
            if chance.random() < 0.3:
                at = chance.randrange(len(block))
                block[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
            try:
                expected = theirs.decode(bytes(block), raw=True)
            except hpack.HPACKError as error:
                if not IS_COMPILED and "Huffman" in str(error):  # jh2 takes some wrong padding
                    break
                expected = None
            try:
                found = ours.decode(bytes(block))
            except ValueError:
                found = None
            assert found == expected, block
            counts["rejected" if found is None else "taken"] += 1
            if found is None:
                break
    assert min(counts.values()) > 2000


def decoded(text, binary=None):
    spec, limits = ModelSpec("m", 1, "onnx", None, None), BodyLimits(16, 10, 1 << 20)
    body, size = (text, None) if binary is None else (memoryview(text + binary), len(text))
    try:
        request, options = http_request.decode(body, size, spec, nowhere, limits, True)
    except ServingError:
        return "rejected"
    tensors = [(t.name, t.datatype, t.shape, bytes(t.data)) for t in request.inputs]
    return tensors, request.id, request.parameters, request.outputs, options.all_binary


def assert_readers_agree(text, binary=None):
    """A byte-order mark is left to the general reader. Returns whether the quick one took it."""
    size = -1 if binary is None else len(text)
    if read_request(text + (binary or b""), size, 16, 1 << 20) is None:
        return False
    marked = codecs.BOM_UTF8 + text
    assert read_request(marked, -1, 16, 1 << 20) is None
    assert decoded(text, binary) == decoded(marked, binary), text
    return True


DEEP = json.loads("[" * 20 + "1" + "]" * 20)
VALUES = [0, 1, -1, 300, 2**63, 0.1, 1e-50, 3.4028235e38, 3.5e38, 7e4, True, None, "1", [1], DEEP]


def test_requests_of_many_forms():
    chance, taken = random.Random(0), 0
    pick = chance.choice
    datatypes = ["FP16", "FP32", "FP32", "FP64", "BF16", "INT8", "INT64", "UINT64", "BOOL"]
    shapes = [[2], [1, 2]] * 6 + [[3], [2.0], [True, 2], [-1, -2], 2, [], [2, 0], [2**62, 4]]
    in_tensor = [{}] * 9 + [{"parameters": {"binary_data_size": 8}}, {"name": 1}, {"x": DEEP}]
    beside = [{}, {}, {"id": 'é"]'}, {"id": 1}, {"outputs": [{"name": "y"}]}, {"x": DEEP}]
    for _ in range(10_000):
        data = [pick(VALUES), pick(VALUES[:2] * 8 + VALUES)]
        tensor = {"name": "x", "datatype": pick(datatypes), "shape": pick(shapes), "data": data}
        tensor = dict(chance.sample([*tensor.items()], 4)) | pick(in_tensor)
        fields = pick([*beside, {"parameters": {"a": pick([1, DEEP])}}])
        body = json.dumps(fields | {"inputs": [tensor]}, indent=pick([None, 1])).encode()
        taken += assert_readers_agree(body)
    assert taken > 500


USUAL_BODIES = [
    (
        b'{"id":"a","inputs":[{"name":"x","shape":[2,1],"datatype":"FP32",'
        b'"data":[[-0.123456789],[1e3]]}]}',
        None,
    ),
    (b'{"inputs": [{"data": [10, -2], "datatype": "INT8", "shape": [2], "name": "x"}]} ', None),
    (
        b'{"inputs":[{"name":"x","shape":[2],"datatype":"FP16","parameters":{"binary_data_size":4}},'
        b'{"name":"y","shape":[1],"datatype":"UINT8","data":[7]}],'
        b'"parameters":{"binary_data_output":true}}',
        b"abcd",
    ),
]  # fmt: skip


@pytest.mark.parametrize(("text", "binary"), USUAL_BODIES, ids=["nested", "reordered", "binary"])
def test_the_usual_body_is_taken_and_any_change_to_it_reads_the_same(text, binary):
    assert assert_readers_agree(text, binary) or not (IS_COMPILED or b'"INT8' in text)
    for at in range(len(text) + 1):
        assert_readers_agree(text[:at], binary)
        for byte in [b"", *(bytes([each]) for each in b'\0\t\n\x0b "\\[]{},:+-.019eEax\x7f\xc3')]:
            for skipped in (0, 1):
                assert_readers_agree(text[:at] + byte + text[at + skipped :], binary)
    for other in (None, b"", b"abc", b"abcde"):
        assert_readers_agree(text, other)


@pytest.mark.parametrize("padding", [0, 8000, 40_000])
def test_of_a_repeated_key_the_last_counts_at_every_size(padding):
    tensor = b'{"name":"x","datatype":"INT8","shape":[1],"data":[1],"data":[2]}'
    body = b'{"inputs":[%b],"id":"a","id":"b"}' % tensor + b" " * padding
    assert decoded(body)[:2] == ([("x", "INT8", (1,), b"\2")], "b")


def numbers(datatype, literals):
    """The bytes that the quick reader makes of these numbers, or None if it gives up."""
    text = '{"inputs":[{"name":"x","datatype":"%s","shape":[%d],"data":[%s]}]}'
    body = (text % (datatype, len(literals), ",".join(literals))).encode()
    found = read_request(body, -1, 16, 1 << 20)
    return found and found[0][0][3]


def near_ties(chance, code):
    """Texts of the point between two neighbouring floats, cut to several lengths."""
    size = struct.calcsize(code)
    low = struct.pack(code, chance.uniform(1, 10) * 10.0 ** chance.randint(-44, 37))
    high = (int.from_bytes(low, "little") + 1).to_bytes(size, "little")
    tie = sum(Decimal(struct.unpack(code, each)[0]) for each in (low, high)) / 2
    return [f"{tie:.{digits}e}" for digits in (8, 15, 16, 17, 18, 19, 20, 27)]


@pytest.mark.parametrize(("datatype", "code"), [("FP32", "<f"), ("FP64", "<d")])
def test_floats_have_the_bits_that_python_gives_them(datatype, code):
    chance = random.Random(0)
    edges = ["0", "-0", "-0.0", "0e99", "-0e-99", "1e-46", "1e-320", "1E+2", "16777217", "9" * 30]
    edges += ["9007199254740993", "0." + "0" * 30 + "1", "3.4028235e38", "1.401298464324817e-45"]
    for _ in range(3000):
        value = chance.uniform(-1, 1) * 10.0 ** chance.randint(-50, 37)
        literals = [*edges, *near_ties(chance, code), repr(value), repr(float(np.float32(value)))]
        literals += [f"{chance.uniform(-99, 99):.{chance.randrange(25)}f}"]
        expected = np.array([json.loads(each) for each in literals], float).astype(code)
        assert numbers(datatype, literals) == expected.tobytes(), literals
    assert numbers(datatype, ["1e999"]) is numbers("FP32", ["3.4028236e38"]) is None


@pytest.mark.parametrize("datatype", [name for name in DTYPES if "INT" in name])
def test_integers_are_taken_up_to_their_limits(datatype):
    limits = np.iinfo(DTYPES[datatype])
    values = [limits.min, 0, 100, min(limits.max, 10**19 - 1)]
    assert numbers(datatype, [*map(str, values)]) == np.array(values, limits.dtype).tobytes()
    for wrong in (limits.min - 1, limits.max + 1, 2**64 + 1, 1.0, "1e1", "01", "-"):
        assert numbers(datatype, [str(wrong)]) is None
