"""A list of texts costs its size, and not its count times the longest."""

import io
import json
import tracemalloc

import numpy as np
import pytest

from modelport.content import array_formats, conversions, media_types
from modelport.content.body_limits import BodyLimits
from modelport.core.errors import ServingError
from modelport.core.spec import ModelSpec, TensorSpec
from modelport.core.tensor import from_array, to_array
from modelport.runtimes.plain import signature

TEXTS = ["good film"] * 2000 + ["word " * 4000]  # padded, they would take 160 MB
ENCODED = [text.encode() for text in TEXTS]
SPEC = ModelSpec("m", 1, "python", {"texts": TensorSpec("texts", "BYTES", (-1,))}, None)


@pytest.fixture(autouse=True)
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


def read(body, kind=media_types.JSON, spec=SPEC):
    request = conversions.to_request(
        body.encode(), media_types.parse(kind), spec, BodyLimits(9, 1, 2**31), 2**20
    )
    return to_array(request.inputs[0]).tolist()


@pytest.mark.parametrize(
    "value", [TEXTS, {"instances": TEXTS}, {"texts": TEXTS}, [{"texts": text} for text in TEXTS]]
)
def test_a_json_body(value):
    assert read(json.dumps(value)) == ENCODED


def test_a_csv_body():
    assert read("\n".join(TEXTS), media_types.CSV) == ENCODED


def test_a_text_among_numbers():
    spec = ModelSpec("m", 1, "python", {"x": TensorSpec("x", "FP32", (-1,))}, None)
    with pytest.raises(ServingError, match="expected a number"):
        read(json.dumps([1.5] * 2000 + TEXTS[-1:]), spec=spec)


def test_a_scripts_input():
    assert array_formats.read(json.dumps(TEXTS), media_types.JSON).tolist() == TEXTS
    assert array_formats.read('["a", 12]', media_types.JSON).dtype == np.array(["a", 12]).dtype


def test_a_models_outputs():
    outputs = [
        from_array("text", signature.as_array("text", TEXTS)),
        from_array("score", np.full(len(TEXTS), 0.1, np.float32)),
    ]
    assert conversions.to_body(outputs, media_types.CSV).splitlines() == [f"{t},0.1" for t in TEXTS]
    assert array_formats.write(TEXTS, media_types.CSV).splitlines() == TEXTS


def test_npy_which_must_pad_is_refused_only_for_uneven_texts():
    with pytest.raises(ServingError, match="accept `application/json`"):
        array_formats.write(TEXTS, media_types.NPY)
    assert (
        np.load(io.BytesIO(array_formats.write(TEXTS[:9], media_types.NPY))).tolist() == TEXTS[:9]
    )
