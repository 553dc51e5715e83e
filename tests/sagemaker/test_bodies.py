"""Bodies as people really send them: the clean form's answer, or a 4xx that names the cause."""

import gzip
import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endpoints import CSV, DOUBLER, JSON, NPY, NPZ, MultiModel, answer, npy, script
from harness import declare, error, python_model
from modelport.content.body_limits import BodyLimits
from modelport.content.conversions import to_request
from modelport.content.media_types import parse
from modelport.core.errors import ServingError
from modelport.core.spec import ModelSpec, TensorSpec

LIBSVM = "text/libsvm"
CLEAN = "1.5,2\n3,4\n"
MATRIX = declare("input", "X", "FP32", "[2]") + declare("output", "Y", "FP32", "[2]")


@pytest.fixture(scope="module")
def server(folder):
    with MultiModel(folder) as server:
        script(server.folder("script"), "import joblib\n" + DOUBLER)
        twice = "def one(self, request): return reply(Y=get(request) * 2)"
        python_model(server.folder("tensors"), "m", twice, "max_batch_size: 2000", MATRIX)
        python_model(server.folder("whole"), "m", twice)
        server.must_add("script", "tensors", "whole")
        yield server


@pytest.fixture(params=["script", "tensors"])
def model(request):
    """One reads its bodies in its worker, and the other has them read by the server."""
    return request.param


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (CLEAN.rstrip(), CSV),
        (CLEAN.replace("\n", "\r\n") + "\r\n", CSV),
        (CLEAN.replace("\n", "\r"), CSV),
        (CLEAN.replace("\n", "\n \n"), CSV),
        (CLEAN.encode("utf-8-sig"), "Text/CSV;charset=ISO-8859-1"),
        (CLEAN.encode("utf-16"), CSV),
        (CLEAN.encode("utf-16-le"), "text/csv; header=absent; charset=utf-16le"),
        (CLEAN.replace(",", " , "), CSV),
        (CLEAN.replace(",", ";"), CSV),
        (CLEAN.replace(",", "\t"), CSV),
        ('"1.5","2"\n"3", "4"', CSV),
        ("+15E-1,2.\n3,.4e1", CSV),
        ("\ufeff [[1.5, 2],\r\n [3, 4]]\r\n\r\n", "APPLICATION/JSON ; charset=utf-8"),
        ("[[1.5, 2], [3, 4]]".encode("utf-16"), JSON),
        ('[["1.5", 2], [3, 4]]', JSON),
    ],
)
def test_other_forms_of_the_same_rows(server, model, body, kind):
    assert answer(server.ask(model, body, kind)) == [[3, 4], [6, 8]]


def test_one_row_many_rows_missing_values_and_gzip(server, model):
    assert answer(server.ask(model, "1,2", CSV)) == [[2, 4]]
    assert answer(server.ask(model, CLEAN * 1000, CSV)) == [[3, 4], [6, 8]] * 1000
    assert server.ask(model, "1,\nNaN,2", CSV).text == "[[2.0, NaN], [NaN, 4.0]]"
    assert server.ask(model, "[[1, null]]").text == "[[2.0, NaN]]"
    packed = {"Content-Encoding": "gzip"}
    assert answer(server.ask(model, gzip.compress(b"1,2"), CSV, **packed)) == [[2, 4]]


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        ("height,weight\n1,2", CSV, "the header `height`, `weight`"),
        ("height;weight\n1;2", CSV, "the header `height`, `weight`"),
        (",0\n0,1", CSV, "the header ``, `0`"),
        ("0,1,2\n0.5,1.0,2.5", CSV, "the header `0`, `1`, `2`"),
        ("height,weight", CSV, "`height` in field 1"),
        ("1,2\n3,n/a\n5,6", CSV, "line 2 of the CSV has `n/a` in field 2"),
        ("1,2\n3,1_000", CSV, "`1_000`"),
        ("1,2\n\n3", CSV, "line 2 of the CSV has no values"),
        ("1,2\n3,4,5", CSV, "line 2 of the CSV has 3 fields; expected 2"),
        ("1,2\n,\n", CSV, "line 2 of the CSV has no values"),
        ("1,5;2\n3;4", CSV, "commas in its numbers"),
        ('1,"2', CSV, "not valid CSV"),
        ("\r\n", CSV, "no rows"),
        (b"1,\xe9", CSV, "not utf-8 text"),
        ("", JSON, "it is empty"),
        ("[[1, 2],]", JSON, "column 9"),
        ("[[1, 2], [3]]", JSON, "differ in length"),
        ("[" * 100_000, JSON, "nested too deeply"),
        ("[[1, 1e39]]", JSON, "does not fit float32"),
        (npy(np.array([1, 2], object)), NPY, "pickled"),
        (pickle.dumps([1, 2]), NPY, "not valid NPY"),
        (npy(np.ones((2, 2)))[:-1], NPY, "31 bytes of data"),
        (
            npy(np.ones((1, 2))).replace(b"(1, 2), }         ", b"(9999999999, 2), }"),
            NPY,
            "16 bytes",
        ),
        (b"PK\3\4", NPZ, "scipy.sparse.save_npz"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_read_safely_is_refused_with_its_cause(server, model, body, kind, message):
    assert message in error(server.ask(model, body, kind))


def test_an_npz_is_never_unpickled(server, model):
    file = io.BytesIO()
    np.savez(file, format=np.array("csr", object))
    assert "pickled" in error(server.ask(model, file.getvalue(), NPZ))


def test_an_unknown_charset(server, model):
    assert "`klingon`" in error(server.ask(model, "1,2", "text/csv; charset=klingon"), 415)


def test_integers_are_never_rounded_or_wrapped(server):
    assert answer(server.ask("whole", "1,2.0,3", CSV)) == [2, 4, 6]
    assert answer(server.ask("script", "0,1,2\n3,4,5", CSV)) == [[0, 2, 4], [6, 8, 10]]
    for body in ([1.5], [2**31], [10**30], [None]):
        assert "does not fit int32" in error(server.ask("whole", body))


@pytest.mark.parametrize(
    ("body", "kind", "status"),
    [
        ("1e3,-2\r\n", CSV, 200),
        ('"1,\0', CSV, 400),
        ("1,2,3", CSV, 400),
        ("[[1,null]]", JSON, 200),
        ("{}", JSON, 400),
        ("[[]]", JSON, 400),
        ("3 0:1 1:2", LIBSVM, 200),
        ("2:1", LIBSVM, 400),
        ("0:", LIBSVM, 400),
    ],
)
def test_the_status_of_an_odd_text(server, body, kind, status):
    assert server.ask("tensors", body, kind).status_code == status


def holds_rows_of_two(body, kind):
    """By the reader alone, which may raise nothing but ServingError."""
    inputs = {"X": TensorSpec("X", "FP32", (2,))}
    spec = ModelSpec("m", 1, "python", inputs=inputs, outputs=None, batched=True, max_rows=2000)
    try:
        request = to_request(body.encode(), parse(kind), spec, BodyLimits(64, 1, 4000), 1 << 20)
    except ServingError:
        return False
    return [tensor.shape[1:] for tensor in request.inputs] == [(2,)]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    body=st.text('0123.,;\t\r\n "e-[]{}:anul\ufeff\0', max_size=14),
    kind=st.sampled_from([CSV, JSON, LIBSVM]),
)
def test_any_text_is_served_if_it_holds_rows_and_is_otherwise_a_400(server, body, kind):
    expected = 200 if holds_rows_of_two(body, kind) else 400
    assert server.ask("tensors", body, kind).status_code == expected
