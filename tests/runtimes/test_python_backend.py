"""What an unchanged Triton model.py may rely on."""

import json

import ml_dtypes
import numpy as np
import pytest

from harness import X_TO_Y, Server, declare, error, outputs, python_model, tensor, write

# The request's `code` parameter is the body of the model.
PROBE = """
def one(self, request):
    scope = {**globals(), "self": self, "request": request, "x": get(request)}
    *statements, last = params(request)["code"].split(";;")
    exec("\\n".join(statements), scope)
    return eval(last, scope)
"""


@pytest.fixture(scope="module")
def server(folder):
    extra = 'parameters { key: "greeting" value { string_value: "hi" } }'
    probe = python_model(
        folder, "probe", PROBE, extra, X_TO_Y + declare("output", "Z"), versions=(3,)
    )
    write(probe / "3/beside.py", "WORD = 'beside'")
    write(probe / "above.py", "WORD = 'above'")
    python_model(
        folder,
        "halves",
        PROBE,
        tensors=declare("input", "X", "BF16") + declare("output", "Y", "BF16"),
    )
    python_model(folder, "short", "def execute(self, requests): return []")
    body = """
    async def execute(self, requests):
        await asyncio.sleep(0)
        return [reply(Y=get(request) + 1) for request in requests]
    """
    python_model(folder, "awaits", body)
    with Server(folder) as running:
        yield running


def run(server, code, data=(1, 2)):
    return server.send("probe", list(data), code=code)


def value(server, code):
    *statements, last = code.split(";;")
    return server.info("probe", (1, 2), code=";;".join([*statements, f"info({last})"]))


def test_initialize_arguments(server, folder):
    args = value(server, "self.args")
    assert json.loads(args.pop("model_config"))["parameters"] == {
        "greeting": {"string_value": "hi"}
    }
    assert args == {
        "model_instance_kind": "CPU",
        "model_instance_name": "probe_0",
        "model_instance_device_id": "0",
        "model_repository": str(folder / "probe"),
        "model_version": "3",
        "model_name": "probe",
    }
    assert value(server, "pb.get_model_dir()") == str(folder / "probe/3")


def test_imports_beside_and_above_the_model(server):
    code = "import beside, above;;from .beside import WORD;;[beside.WORD, above.WORD, WORD]"
    assert value(server, code) == ["beside", "above", "beside"]


@pytest.mark.parametrize("length", [2, 100_000], ids=["inline", "shared memory"])
def test_a_model_may_write_into_its_input_and_keep_it(server, length):
    def call(code, fill):
        sent = {"X": np.full(length, fill, np.int32)}
        return server.infer("probe", sent, parameters={"code": code})["Y"].tolist()

    assert call("x += 1;;self.kept = x;;reply(Y=get(request))", 1) == [2] * length
    assert call("reply(Y=self.kept)", 7) == [2] * length


@pytest.mark.parametrize(
    ("code", "datatype", "shape", "data"),
    [
        ("x.astype('i8')", "INT64", [2], [1, 2]),
        ("x / 2", "FP64", [2], [0.5, 1]),
        ("np.arange(4, dtype='i4').reshape(2, 2).T", "INT32", [2, 2], [0, 2, 1, 3]),
        ("np.array(3.0)", "FP64", [], [3]),
        ("np.array(['a', 3, None, b'x'], object)", "BYTES", [4], ["a", "3", "None", "x"]),
        ("np.array([b'a', b'bcd'])", "BYTES", [2], ["a", "bcd"]),
        # Triton refuses these two.
        ("np.array(['a', 'é'])", "BYTES", [2], ["a", "é"]),
        ("x.astype('>i4')", "INT32", [2], [1, 2]),
    ],
)
def test_outputs_keep_their_own_type_and_shape_whatever_the_config_says(
    server, code, datatype, shape, data
):
    assert run(server, f"reply(Y={code})").json()["outputs"] == [tensor("Y", datatype, data, shape)]


def test_undeclared_outputs_are_dropped_and_absent_ones_are_no_error(server):
    assert outputs(run(server, "reply(Q=x, Z=x)")) == {"Z": [1, 2]}
    assert outputs(run(server, "reply()")) == {}


def test_accessors(server):
    code = (
        "[sorted(request.requested_output_names()), request.flags(), request.correlation_id(), "
        "request.timeout()]"
    )
    reserved = {"sequence_id": 5, "sequence_end": True, "timeout": 77}
    assert server.info("probe", code=f"info({code})", **reserved) == [["Y", "Z"], 2, 5, 77]
    code = "t = request.inputs()[0];;[t.name(), t.shape(), t.is_cpu(), t.triton_dtype()]"
    assert value(server, code) == ["X", [2], True, 8]
    assert value(server, "pb.get_input_tensor_by_name(request, 'absent')") is None


def test_helpers_for_types_and_strings(server):
    assert value(
        server, "[pb.numpy_to_triton_type(t) for t in (bool, np.int8, np.float64, object)]"
    ) == [1, 6, 12, 13]
    assert value(
        server,
        "pb.triton_to_numpy_type(10) is pb.triton_string_to_numpy('TYPE_FP16') is np.float16",
    )
    code = (
        "data = pb.serialize_byte_tensor(np.array(['a', b'bc'], object));;[data.hex(), "
        "len(pb.deserialize_bytes_tensor(data))]"
    )
    assert value(server, code) == ["0100000061020000006263", 2]


def test_response_parameters(server):
    response = run(server, "pb.InferenceResponse([], parameters={'score': np.float64(0.5)})")
    assert response.json()["parameters"] == {"score": 0.5}


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("INVALID_ARG", 400),
        ("NOT_FOUND", 404),
        ("INTERNAL", 500),
        ("UNSUPPORTED", 501),
        ("UNAVAILABLE", 503),
        ("CANCELLED", 400),
    ],
)
def test_error_codes_become_statuses(server, code, status):
    response = run(
        server, f"pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.{code}))"
    )
    assert error(response, status) == "no"


def test_the_log_gets_the_traceback_and_the_caller_does_not(server):
    assert error(run(server, "{}['weights']"), 500) == "Model `probe`: KeyError: 'weights'"
    assert "Model `probe`: Traceback (most recent call last):" in server.log
    assert 'model.py", line' in server.log


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("None", "returned a NoneType"),
        ("x", "returned a ndarray"),
        ("reply(Y=[1])", "needs a numpy array"),
        ("reply(Y=x * 1j)", "complex128"),
        ("request.get_response_sender() and None", "dropped the request"),
        ("__import__('sys').exit(3)", "SystemExit"),
    ],
)
def test_a_model_that_breaks_the_contract_fails_the_request_and_serves_on(server, code, message):
    assert message in error(run(server, code), 500)
    assert outputs(run(server, "reply(Y=x)")) == {"Y": [1, 2]}


def test_too_few_responses(server):
    assert "returned 0 responses; expected a list of 1" in error(server.send("short", [1]), 500)


def test_a_model_that_is_not_decoupled_may_use_its_sender(server):
    assert outputs(run(server, "request.get_response_sender().send(reply(Y=-x), FINAL)")) == {
        "Y": [-1, -2]
    }


def test_async_execute(server):
    assert outputs(server.send("awaits", [1])) == {"Y": [2]}


def test_dlpack_with_numpy_and_torch(server):
    code = (
        "pb.InferenceResponse([pb.Tensor.from_dlpack('Y', np.from_dlpack(request.inputs()[0]) + "
        "1)])"
    )
    assert outputs(run(server, code)) == {"Y": [2, 3]}
    code = (
        "from torch.utils.dlpack import from_dlpack, to_dlpack;;"
        "y = from_dlpack(request.inputs()[0].to_dlpack()) * 2;;"
        "pb.InferenceResponse([pb.Tensor.from_dlpack('Y', to_dlpack(y))])"
    )
    assert outputs(run(server, code)) == {"Y": [2, 4]}
    sent = {"X": np.array([1.5, -3], ml_dtypes.bfloat16)}
    for way in (code, "reply(Y=x + x)"):
        assert server.infer("halves", sent, parameters={"code": way})["Y"].tolist() == [3, -6]


def test_a_models_text_cannot_pass_for_a_log_record(server):
    value(server, r"pb.Logger.log_verbose('quiet');;pb.Logger.log_warn('one\nE0101 two\x1b[2J')")
    assert "Model `probe`: one\n    E0101 two\\x1b[2J\n" in server.log
    assert "quiet" not in server.log


def test_a_models_own_processes_can_be_terminated(server):
    code = (
        "import multiprocessing;;p = "
        "multiprocessing.get_context('fork').Process(target=time.sleep, args=(60,));;"
        "p.start(); p.terminate(); p.join(20);;p.exitcode"
    )
    assert value(server, code) == -15


def test_a_spawned_process_can_import_the_model(server):
    code = (
        "import multiprocessing;;context = multiprocessing.get_context('spawn');;"
        "p = context.Process(target=info, args=(1,)); p.start(); p.join(60);;p.exitcode"
    )
    assert value(server, code) == 0


def test_bytes_serve_wherever_a_string_does(server):
    code = (
        "call = pb.InferenceRequest(model_name=b'awaits', requested_output_names=[b'Y'], "
        "inputs=[pb.Tensor(b'X', x)]);;"
        "[call.exec().output_tensors()[0].as_numpy().tolist(), pb.is_model_ready(b'awaits', b'1')]"
    )
    assert value(server, code) == [[2, 3], True]


def test_custom_metrics(server):
    code = (
        "F = pb.MetricFamily;;"
        "c = F('seen_total', 'Rows', F.COUNTER).Metric(labels={'who': 'a\"b'}); c.increment(2); "
        "c.increment(3);;"
        "F('level', 'Level', F.GAUGE).Metric().set(-1);;"
        "F('size', 'Size', F.HISTOGRAM).Metric(buckets=[1, 10]).observe(4);;"
        "c.value()"
    )
    assert value(server, code) == 5
    assert (server.metric("seen", who='a"b'), server.metric("level")) == (5, -1)
    assert [server.metric("size_bucket", le=le) for le in ("1", "10", "+Inf")] == [0, 1, 1]
    assert "cannot be the name" in error(
        run(server, "pb.MetricFamily('a b', '', pb.MetricFamily.GAUGE)"), 500
    )


def test_is_model_ready(server):
    assert value(server, "[pb.is_model_ready('short'), pb.is_model_ready('short', '2')]") == [
        True,
        False,
    ]
