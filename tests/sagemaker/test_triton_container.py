"""A Triton repository as a single-model endpoint, and the variables of its container."""

import json
import socket

import numpy as np
import pytest

from endpoints import CSV, TARGET, Endpoint, answer, invoke, pack, refused
from harness import (
    COUNT,
    DECOUPLED,
    Server,
    ensemble,
    error,
    events,
    free_port,
    outputs,
    python_model,
    tensor,
    times,
)

BINARY = "application/vnd.sagemaker-triton.binary+json;json-header-size="
ONE = {"inputs": [tensor("X", "INT32", [1])]}
NAME = "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"


@pytest.fixture
def root(tmp_path):
    python_model(tmp_path / "model", "double", times(2))
    return tmp_path


@pytest.fixture
def several(root):
    python_model(root / "model", "triple", times(3))
    ensemble(root / "model", "graph", "double X=X > Y=a", "double X=a > Y=Y")
    return root


def test_a_lone_model_takes_v2_requests_of_any_type_and_binary_tensors(root):
    with Endpoint(root) as server:
        for kind in (None, "application/octet-stream", CSV):
            assert outputs(server.invoke(ONE, kind)) == {"Y": [2]}
        sized = {
            "name": "X",
            "datatype": "INT32",
            "shape": [2],
            "parameters": {"binary_data_size": 8},
        }
        head = json.dumps({"inputs": [sized], "parameters": {"binary_data_output": True}}).encode()
        body = head + np.int32([5, 6]).tobytes()
        response = server.invoke(body, f"{BINARY}{len(head)}")
        size = int(response.headers["Content-Type"].removeprefix(BINARY))
        assert np.frombuffer(response.content[size:], "<i4").tolist() == [10, 12]
        assert server.invoke(body[-8:], f"{BINARY}0").content.endswith(response.content[size:])
        assert "json-header-size" in error(server.invoke(body, f"{BINARY}-1"))
        assert "only" in error(server.invoke(body, f"{BINARY}9999"))
        assert answer(server.web.get("/execution-parameters"))["BatchStrategy"] == "SINGLE_RECORD"
        assert server.web.get("/v2").status_code == server.web.get("/models").status_code == 404


def test_several_models_need_a_name_that_is_among_them(several):
    assert f"`double`, `graph`, `triple`; set {NAME}" in refused(several)
    assert f"{NAME} is `grpah`" in refused(several, **{NAME: "grpah"})


def test_only_the_named_model_its_steps_and_those_of_the_additional_arguments_load(several):
    python_model(several / "model", "broken", "def initialize(self, args): 1 / 0")
    more = {NAME: "graph", "SAGEMAKER_TRITON_ADDITIONAL_ARGS": "--load-model triple --id=7"}
    with Endpoint(several, SAGEMAKER_TRITON_THREAD_COUNT=8, **more) as server:
        assert outputs(server.invoke(ONE, **{TARGET: "triple"})) == {"Y": [4]}
        assert outputs(server.invoke(ONE, path="/endpoints/triple/invocations")) == {"Y": [3]}
        assert "no effect here: SAGEMAKER_TRITON_THREAD_COUNT" in server.log


def test_a_model_at_the_very_top_and_an_archive_that_was_left_packed(tmp_path):
    folder = python_model(tmp_path, "scorer", times(2), 'name: "scorer"')
    pack(tmp_path / "packed/model/model.tar.gz", folder)
    folder.rename(tmp_path / "model")
    for root in (tmp_path, tmp_path / "packed"):
        with Endpoint(root, "--model-name", "churn") as server:
            assert answer(server.invoke(ONE))["model_name"] == "churn"


def test_generate(root):
    with Endpoint(root, SAGEMAKER_TRITON_INFERENCE_TYPE="generate") as server:
        assert answer(server.invoke({"X": [1, 2]}))["Y"] == [2, 4]


@pytest.mark.parametrize("kind", ["generate_stream", ""])
def test_a_decoupled_model_streams(tmp_path, kind):
    python_model(tmp_path / "model", "count", COUNT, DECOUPLED)
    with Endpoint(tmp_path, SAGEMAKER_TRITON_INFERENCE_TYPE=kind) as server:
        assert [event["Y"] for event in events(server.invoke({"X": 3}))] == [0, 1, 2]


def test_other_ports_move_into_the_safe_range(root):
    port = free_port()
    given = {"SAGEMAKER_TRITON_ALLOW_GRPC": "true", "SAGEMAKER_SAFE_PORT_RANGE": f"{port}-{port}"}
    with Endpoint(root, **given) as server:
        assert (server.grpc_address, server.y("double")) == (f"127.0.0.1:{port}", [2])
    assert "9 is outside" in refused(root, SAGEMAKER_TRITON_GRPC_PORT=9, **given)


def test_it_binds_every_address_as_the_platform_needs(root):
    with Endpoint(
        root, MODELPORT_HOST="", SAGEMAKER_TRITON_ALLOW_METRICS=1, SAGEMAKER_TRITON_METRICS_PORT=0
    ) as server:
        socket.create_connection(("127.0.0.2", int(server.url.rpartition(":")[2]))).close()
        assert "metrics: http://0.0.0.0:" in server.log


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SAGEMAKER_BIND_TO_PORT", "http"),
        ("SAGEMAKER_SAFE_PORT_RANGE", "9-1"),
        ("SAGEMAKER_MULTI_MODEL", "maybe"),
        ("SAGEMAKER_MODEL_SERVER_WORKERS", "-1"),
        ("SAGEMAKER_TRITON_OVERRIDE_PING_MODE", "fast"),
        ("SAGEMAKER_TRITON_INFERENCE_TYPE", "chat"),
        ("SAGEMAKER_TRITON_ADDITIONAL_ARGS", "--no-such-flag"),
        ("SAGEMAKER_TRITON_ADDITIONAL_ARGS", "'open"),
        ("SAGEMAKER_INFERENCE_OUTPUT", "label"),
        ("MODELPORT_SAGEMAKER_FRAMEWORK", "mxnet"),
        ("MODELPORT_ML_ROOT", "/no/such/place"),
    ],
)
def test_a_wrong_variable_is_named_in_one_line(root, name, value):
    (line,) = refused(root, **{name: value}).splitlines()
    assert name in line


def test_an_empty_folder_says_what_belongs_there(tmp_path):
    (tmp_path / "model").mkdir()
    assert "holds no model; expected" in refused(tmp_path)


def test_serve_answers_invocations_by_its_only_way_in_or_by_the_header(several):
    with Server(several / "model") as server:
        assert "`graph`, `triple`; name a model" in error(invoke(server, ONE))
        assert outputs(invoke(server, ONE, **{TARGET: "triple.tar.gz"})) == {"Y": [3]}
    flags = ("--model-control-mode=explicit", "--load-model=graph")
    with Server(pack(several / "model.tar.gz", several / "model"), *flags) as server:
        assert (server.web.get("/ping").status_code, outputs(invoke(server, ONE))) == (
            200,
            {"Y": [4]},
        )
