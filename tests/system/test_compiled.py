"""The compiled hot path, and the plain source that stands in for it."""

import json
import os
import shutil
import subprocess
import sys
from enum import Enum
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelport import compiled
from modelport.codecs import json_rows
from modelport.content import conversions, media_types
from modelport.content.body_limits import BodyLimits
from modelport.core.spec import ModelSpec, TensorSpec
from modelport.core.tensor import Tensor

WHERE = "from modelport.engine.scheduling import job; print(job.__file__.endswith('.py'))"


@pytest.mark.parametrize(
    ("edited", "is_stale"),
    [
        ("ipc/frames.py", True),
        ("core/spec.py", True),
        ("core/units.py", True),
        ("cli/main.py", False),
    ],
)
def test_an_edit_is_never_hidden_by_an_older_build(tmp_path, edited, is_stale):
    """The first is compiled, the second is imported by compiled code, and the third indirectly."""
    if not compiled.is_current():
        pytest.skip("needs `make compile`")
    shutil.copytree(compiled.HERE, tmp_path / "modelport")

    def is_source(switch="1"):
        env = os.environ | {"MODELPORT_COMPILED": switch}
        output = subprocess.check_output([sys.executable, "-c", WHERE], cwd=tmp_path, env=env)
        return output == b"True\n"

    assert (is_source(), is_source("0")) == (False, True)
    source = tmp_path / "modelport" / edited
    source.write_bytes(source.read_bytes() + b"\n")
    assert is_source() is is_stale


def test_no_compiled_class_has_a_plain_base_with_fields():
    """mypyc would lay its own fields over the base's, and a garbage collection would crash."""
    names = {f"modelport.{name}" for name in compiled.MODULES}
    values = [value for name in names for value in vars(import_module(name)).values()]
    classes = [value for value in values if isinstance(value, type) and value.__module__ in names]
    assert len(classes) > 40
    for each in classes:
        for base in () if issubclass(each, (Enum, tuple)) else each.__bases__:
            if base.__module__ not in names and base is not Exception:
                assert (base.__basicsize__, base.__dictoffset__) == (object.__basicsize__, 0), each


NUMBERS = st.integers(-300, 300) | st.floats(allow_nan=False) | st.sampled_from([2**40, True, None])


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.lists(st.lists(NUMBERS, min_size=1, max_size=2), max_size=2),
    st.sampled_from(["FP16", "FP32", "FP64", "INT8", "UINT32", "INT64", "BOOL", "BF16", "BYTES"]),
    st.sampled_from([(-1, -1), (-1, 2), (2,), None]),
    st.booleans(),
)
def test_the_quick_reader_of_rows_agrees_with_the_general_one(matrix, datatype, dims, wrapped):
    spec = ModelSpec("m", 1, "", {"X": TensorSpec("X", datatype, dims)}, None)
    body = json.dumps({"instances": matrix} if wrapped else matrix).encode()
    if (quick := json_rows.read(body, spec)) is not None:
        usual = conversions.to_request(
            body, media_types.parse(""), spec, BodyLimits(256, 1, 99), 99
        )
        ours, theirs = ((t.datatype, t.shape, bytes(t.data)) for t in quick.inputs + usual.inputs)
        assert ours == theirs
        assert json.loads(json_rows.write(quick.inputs)) == json.loads(
            conversions.to_rows(usual.inputs)
        )


def test_the_quick_reader_takes_the_usual_body_and_the_writer_leaves_nan():
    spec = ModelSpec("m", 1, "", {"X": TensorSpec("X", "FP32", (2,))}, None, batched=True)
    assert (
        json_rows.write(json_rows.read(b"[[1, 2.5], [3, 4]]", spec).inputs)
        == b"[[1.0, 2.5], [3.0, 4.0]]"
    )
    assert json_rows.write([Tensor("Y", "FP32", (1,), np.float32("nan").tobytes())]) is None
