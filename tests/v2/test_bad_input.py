"""A bad request gets a 4xx that says what came and what was expected, and never runs."""

import gzip
import json
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import declare, error, outputs, python_model, tensor

COUNTER = """
calls = 0

def one(self, request):
    self.calls += 1
    return reply(Y=np.array([[self.calls]], np.int32))
"""
GOOD = tensor("X", "INT8", [[1, 2]])


@pytest.fixture(scope="module")
def server(folder, door):
    tensors = declare("input", "X", "INT8", "[2]") + declare("output", "Y")
    for name in ("STRING", "BOOL", "UINT64", "INT64", "FP16", "FP32", "BF16"):
        tensors += declare("input", name, name, "[-1]", "optional: true")
    python_model(folder, "strict", COUNTER, "max_batch_size: 2", tensors)
    with door(folder, "--http-max-input-size", 100_000) as running:
        yield running


def rejected(server, status=400, **request):
    before = outputs(server.post("strict", GOOD))["Y"][0]
    message = error(server.web.post("/v2/models/strict/infer", **request), status)
    assert outputs(server.post("strict", GOOD))["Y"] == [before + 1]
    return message


def sized(name, datatype, shape, size):
    return {
        "name": name,
        "datatype": datatype,
        "shape": shape,
        "parameters": {"binary_data_size": size},
    }


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([GOOD, GOOD | {"name": "Z"}], "there is no input `Z`; expected `X`, `STRING`"),
        ([GOOD, GOOD], "input `X` is given twice"),
        ([], "input `X` is missing"),
        ([tensor("BOOL", "BOOL", [[True]])], "input `X` is missing; the request has `BOOL`"),
        ([GOOD | {"datatype": "INT32"}], "input `X` has datatype INT32; expected INT8"),
        ([GOOD | {"datatype": "int8"}], "input `X` has datatype `int8`; expected one of BOOL"),
        ([tensor("X", "INT8", [1, 2])], "input `X` has shape [2]; expected [-1, 2]"),
        ([GOOD | {"shape": [-1, 2]}], "input `X` has shape [-1, 2]; expected"),
        ([GOOD | {"shape": [1] * 40}], "expected at most 32 sizes"),
        ([tensor("X", "INT8", [], [0, 2**62])], "input `X` has shape [0, 4611686018427387904]"),
        ([GOOD | {"shape": [1.0, 2]}], "input `X` is not as the v2 protocol expects"),
        ([tensor("X", "INT8", [[0, 0]] * 3)], "input `X` has a batch size of 3; expected 1 to 2"),
        ([tensor("X", "INT8", [], [0, 2])], "input `X` has a batch size of 0"),
        ([GOOD, tensor("FP32", "FP32", [[1], [2]])], "`FP32` has a batch size of 2; expected 1"),
        ([GOOD | {"data": [1]}], "input `X` has 1 elements; expected 2 for shape [1, 2]"),
        ([GOOD | {"data": [1, 2, 3]}], "input `X` has 3 elements; expected 2"),
        ([GOOD | {"data": 5}], "input `X` has 5 as its data; expected an array"),
        ([GOOD | {"data": None}], "input `X` has no data"),
        ([GOOD | {"data": [1, 128]}], "`X` has 128 at element 1; expected -128 to 127 for INT8"),
        (
            [GOOD | {"parameters": {"shared_memory_region": "r"}}],
            "`X` needs a name as `shared_memory_region`",
        ),
        ([sized("X", "INT8", [1, 2], 2)], "Inference-Header-Content-Length is missing"),
    ],
)
def test_inputs_that_do_not_match(server, inputs, message):
    shown = rejected(server, json={"inputs": inputs})
    assert shown.startswith("Model `strict`: ")
    assert message in shown


@pytest.mark.parametrize("length", [2, 5000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("name", "filler", "bad", "expected"),
    [
        ("INT64", 1, 2**63, "-9223372036854775808 to 9223372036854775807"),
        ("INT64", 1, 10**40, "-9223372036854775808 to"),
        ("INT64", 1, 1.5, "an integer"),
        ("INT64", 1, True, "an integer"),
        ("UINT64", 1, -1, "0 to 18446744073709551615"),
        ("FP16", 1, 1e5, "a magnitude up to 65504"),
        ("FP32", 1, 1e39, "a magnitude up to 3.4"),
        ("BF16", 1, 1e39, "a magnitude up to 3.4"),
        ("FP32", 1, "2", "a number"),
        ("FP32", 1, None, "a number"),
        ("FP32", 1, False, "a number"),
        ("FP32", 1, {}, "a number"),
        ("BOOL", True, 1, "true or false"),
        ("STRING", "a", 1, "a string"),
    ],
)
def test_elements_that_do_not_fit(server, length, name, filler, bad, expected):
    sent = tensor(
        name, name.replace("STRING", "BYTES"), [filler] * (length - 1) + [bad], [1, length]
    )
    message = rejected(server, json={"inputs": [GOOD, sent]})
    assert f"Model `strict`: input `{name}` has " in message
    assert f"at element {length - 1}; expected {expected}" in message


@pytest.mark.parametrize(
    ("inputs", "payload", "message"),
    [
        ([sized("X", "INT8", [1, 2], 3)], b"abc", "`X` has 3 bytes of binary data; expected 2"),
        ([sized("X", "INT8", [1, 2], 2)], b"a", "`X` has 1 bytes left in the body; expected 2"),
        ([sized("X", "INT8", [1, 2], 2)], b"abc", "3 bytes of binary data; expected 2"),
        ([sized("X", "INT8", [1, 2], -2)], b"ab", "`X` has `binary_data_size` -2"),
        ([sized("X", "INT8", [1, 2], 2) | {"data": [1, 2]}], b"ab", "both `data` and"),
        (
            [GOOD, sized("STRING", "BYTES", [1, 1], 6)],
            struct.pack("<I", 5) + b"ab",
            "announces 5 bytes and has 2",
        ),
        ([GOOD, sized("STRING", "BYTES", [1, 1], 8)], bytes(8), "`STRING` has 2 strings"),
    ],
)
def test_wrong_binary_lengths(server, inputs, payload, message):
    head = json.dumps({"inputs": inputs}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    assert message in rejected(server, content=head + payload, headers=headers)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"outputs": [{"name": "Q"}]}, "there is no output `Q`; expected `Y`"),
        ({"outputs": [{"name": "Y", "parameters": {"classification": "2"}}]}, "`classification`"),
        ({"parameters": {"a": [1]}}, "parameter `a` is [1]; expected str"),
        ({"parameters": {"priority": "high"}}, "parameter `priority`"),
        ({"parameters": {"triton_x": 1}}, "reserved"),
        ({"id": 5}, "$.id"),
        ({"id": "\ud800"}, "surrogate"),
        ({"inputs": [GOOD, tensor("STRING", "BYTES", [["\ud800"]])]}, "surrogate"),
    ],
)
def test_other_fields(server, fields, message):
    assert message in rejected(server, content=json.dumps({"inputs": [GOOD]} | fields))


@pytest.mark.parametrize(
    ("body", "headers", "message"),
    [
        (b"", {}, "it is empty"),
        (b'{"inputs":\n [', {}, "line 2 column 3"),
        (b'{"inputs": "\xff"}', {}, "not valid JSON"),
        (b'{"inputs": [{"data": [-1e999]}]}', {}, "-1e999 is too large for any datatype"),
        (b"[]", {}, "Expected `object`"),
        (b'{"instances": []}', {}, "`inputs`"),
        (b'{"parameters": ' + b"[" * 50_000, {}, "nested too deeply"),
        (b"{}", {"Inference-Header-Content-Length": "9"}, "only 2 bytes"),
        (b"{}", {"Inference-Header-Content-Length": "-1"}, "expected a number of bytes"),
        (b"ab", {"Inference-Header-Content-Length": "0"}, "needs a model with one input"),
        (b"{}", {"Content-Encoding": "gzip"}, "not valid gzip"),
        (gzip.compress(b"{}")[:-3], {"Content-Encoding": "gzip"}, "not one whole gzip"),
        (b"{}", {"Content-Encoding": "br"}, "expected gzip or deflate"),
    ],
    ids=lambda value: str(value)[:24] if isinstance(value, str) else "",
)
def test_unreadable_bodies(server, body, headers, message):
    assert message in rejected(server, content=body, headers=headers)


def test_the_body_limit_holds_however_the_body_comes(server):
    big = b" " * 100_001
    for request in (
        {"content": big},
        {"content": iter([big])},
        {"content": gzip.compress(big), "headers": {"Content-Encoding": "gzip"}},
    ):
        assert "--http-max-input-size" in rejected(server, 413, **request)


def test_unknown_model_and_version(server):
    assert "absent" in error(server.post("absent", GOOD), 404)
    assert "no version 9; it serves [1]" in error(server.post("strict/versions/9", GOOD), 404)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "binary_data_size", "a"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([*GOOD, "parameters", "id", "outputs", "inputs"]),
    ANY_JSON,
    st.booleans(),
    st.booleans(),
)
def test_any_value_in_any_field_is_served_or_rejected(server, field, value, inside, large):
    body = {"inputs": [GOOD | {field: value}]} if inside else {"inputs": [GOOD], field: value}
    response = server.web.post(
        "/v2/models/strict/infer", content=json.dumps(body) + " " * 9000 * large
    )
    assert response.status_code == 200 or "strict" in error(response)
