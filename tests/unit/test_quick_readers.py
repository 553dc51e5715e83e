"""HTTP/2's header blocks and gRPC's known layouts read as their libraries read them."""

import random

import hpack
import pytest

from modelport.codecs import grpc_schema
from modelport.codecs.v2 import grpc_messages
from modelport.codecs.v2.grpc_layouts import Layouts
from modelport.transport.http2.frames import ProtocolError
from modelport.transport.http2.headers import HeaderReader
from modelport.transport.request_head import fields_of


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
