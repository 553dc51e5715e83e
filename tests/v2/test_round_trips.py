"""Any tensor comes back as it went, in every encoding."""

import gzip
import io
import json

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from endpoints import CSV, JSON, NPY, TARGET, invoke, npy
from harness import Server, declare, outputs, python_model, tensor
from torchserves import predictions

NUMBERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
NUMBERS += ["float16", "float32", "float64"]
SHAPES = arrays.array_shapes(min_dims=2, max_dims=2, max_side=4)
TEXTS = arrays.arrays(object, SHAPES, elements=st.text(max_size=8).map(str.encode))
BLOBS = arrays.arrays(object, SHAPES, elements=st.binary(max_size=8))
FIELDS = {"BOOL": "bool", "FP32": "fp32", "FP64": "fp64", "INT64": "int64", "UINT64": "uint64"}


def datatype_of(x):
    return np_to_triton_dtype(x.dtype)


@pytest.fixture(scope="module")
def server(folder):
    for name in (np_to_triton_dtype(np.dtype(each)) for each in (*NUMBERS, object)):
        declared = name.replace("BYTES", "STRING")
        sides = (declare(s, n, declared, "[-1, -1]") for s, n in (("input", "X"), ("output", "Y")))
        python_model(folder, name, tensors="".join(sides))
    with Server(folder) as running, grpc.insecure_channel(running.grpc_address) as running.channel:
        yield running


def plain(x):
    return np.vectorize(bytes.decode, [object])(x).tolist() if x.dtype == object else x.tolist()


def v2_json(server, x):
    return outputs(
        server.post(datatype_of(x), tensor("X", datatype_of(x), plain(x), list(x.shape)))
    )["Y"]


def v2_flat_gzip(server, x):
    flat = [value for row in plain(x) for value in row]
    body = json.dumps({"inputs": [tensor("X", datatype_of(x), flat, list(x.shape))]}).encode()
    path, headers = f"/v2/models/{datatype_of(x)}/infer", {"Content-Encoding": "gzip"}
    return outputs(server.web.post(path, content=gzip.compress(body), headers=headers))["Y"]


def v2_binary(server, x):
    return server.infer(datatype_of(x), {"X": x})["Y"]


def grpc_raw(server, x):
    return server.call(datatype_of(x), {"X": x}).as_numpy("Y")


def grpc_typed(server, x):
    if x.dtype == np.float16:  # it has no field
        return grpc_raw(server, x)
    field = FIELDS.get(datatype_of(x), datatype_of(x).rstrip("0123456789").lower())
    fields = {"name": "X", "datatype": datatype_of(x), "shape": x.shape}
    fields["contents"] = {f"{field}_contents": x.ravel().tolist()}
    request = service_pb2.ModelInferRequest(model_name=datatype_of(x), inputs=[fields])
    reply = service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelInfer(request)
    return InferResult(reply).as_numpy("Y")


def generate(server, x):
    return server.web.post(
        f"/v2/models/{datatype_of(x)}/generate", content=json.dumps({"X": plain(x)})
    ).json()["Y"]


def kserve_v1(server, x):
    body = json.dumps({"instances": plain(x)})
    return server.web.post(f"/v1/models/{datatype_of(x)}:predict", content=body).json()[
        "predictions"
    ]


def sagemaker_json(server, x):
    return invoke(server, plain(x), JSON, **{TARGET: datatype_of(x)}).json()


def torchserve_grpc(server, x):
    return json.loads(
        *predictions(server.channel, datatype_of(x), data=json.dumps(plain(x)).encode())
    )


def sagemaker_npy(server, x):
    return np.load(io.BytesIO(invoke(server, npy(x), NPY, NPY, **{TARGET: datatype_of(x)}).content))


def sagemaker_csv(server, x):
    """There and back, and then there again."""
    text = invoke(server, npy(x), NPY, CSV, **{TARGET: datatype_of(x)}).text
    response = invoke(server, text, CSV, NPY, **{TARGET: datatype_of(x)})
    assert response.status_code == 200, (text, response.text)
    return np.load(io.BytesIO(response.content))


BINARY = [v2_binary, grpc_raw, grpc_typed]
TEXTUAL = [v2_json, v2_flat_gzip, generate, kserve_v1, sagemaker_json, torchserve_grpc]
seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize("send", [*BINARY, *TEXTUAL, sagemaker_npy, sagemaker_csv])
@seeded
@given(x=arrays.arrays(st.sampled_from(NUMBERS), SHAPES), repeat=st.sampled_from([1] * 9 + [1500]))
def test_numbers(server, send, x, repeat):
    x = np.tile(x, (repeat, 1))
    returned = np.array(send(server, x), x.dtype).reshape(x.shape)
    np.testing.assert_array_equal(returned, x, strict=True)
    assert np.array_equal(np.signbit(returned[returned == 0]), np.signbit(x[x == 0]))


@pytest.mark.parametrize("send", TEXTUAL)
@seeded
@given(x=TEXTS)
def test_texts(server, send, x):
    assert np.array(send(server, x), object).reshape(x.shape).tolist() == plain(x)


@pytest.mark.parametrize("send", BINARY)
@seeded
@given(x=BLOBS)
def test_bytes(server, send, x):
    assert send(server, x).tolist() == x.tolist()
