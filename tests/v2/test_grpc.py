"""Unary gRPC calls, through tritonclient and through bare stubs."""

import asyncio
import json
import queue
import shutil
import signal
import subprocess

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from google.protobuf import descriptor_pool, json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

from harness import (
    Server,
    declare,
    failure,
    grpc_inputs,
    ints,
    python_model,
    times,
    wait_for,
    write,
)

TYPED = {
    "BOOL": ("bool_contents", np.array([False, True])),
    **{
        f"{sign}INT{bits}": (
            f"{sign.lower()}int{64 if bits == 64 else ''}_contents",
            np.array([limits.min, limits.max], limits.dtype),
        )
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
        for limits in [np.iinfo(f"{sign.lower()}int{bits}")]
    },
    "FP16": (None, np.array([0.5, -np.inf], np.float16)),
    "FP32": ("fp32_contents", np.array([1e-40, np.inf], np.float32)),
    "FP64": ("fp64_contents", np.array([1 / 3, -1e308])),
    "BYTES": ("bytes_contents", np.array([b"\xfe\0", b""], object)),
}
ECHO = """
def one(self, request):
    tensors = [pb.Tensor(t.name().lower(), t.as_numpy()) for t in request.inputs()]
    return pb.InferenceResponse(tensors, parameters=params(request))
"""
WATCHFUL = """
def one(self, request):
    options = params(request)
    if "error" in options:
        code = getattr(pb.TritonError, options["code"])
        return pb.InferenceResponse(error=pb.TritonError(options["error"] * options["n"], code))
    open(options["mark"] + ".began", "w").close()
    until = time.monotonic() + 60
    while not request.is_cancelled() and time.monotonic() < until:
        time.sleep(0.005)
    open(options["mark"] + ".cancelled", "w").close()
    return reply(Y=get(request))
"""


@pytest.fixture(scope="module")
def server(folder):
    datatypes = {name: name.replace("BYTES", "STRING") for name in TYPED}
    tensors = "".join(
        declare("input", name, datatype, extra="optional: true")
        + declare("output", name.lower(), datatype)
        for name, datatype in datatypes.items()
    )
    python_model(folder, "echo", ECHO, tensors=tensors)
    python_model(folder, "double", times(2), "version_policy { all {} }", versions=(1, 3))
    python_model(folder, "watchful", WATCHFUL)
    labelled = declare("input", "X") + declare("output", "Y", extra='label_filename: "names"')
    write(python_model(folder, "ranked", tensors=labelled) / "names", "a\nb\nc\n")
    with Server(folder, "--grpc-header-forward-pattern=^x-") as running:
        yield running


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as opened:
        yield opened


def infer(channel, **fields):
    request = service_pb2.ModelInferRequest(**{"model_name": "echo", **fields})
    return service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, timeout=60)


def grpc_error(function, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    return f"{caught.value.code().name}: {caught.value.details()}"


def described(name, count=1, **contents):
    return {"name": name, "datatype": name, "shape": [count], "contents": contents or None}


def test_raw_contents_of_every_type(server):
    result = server.call("echo", {name: x for name, (_, x) in TYPED.items()}, request_id="größe")
    for name, (_, x) in TYPED.items():
        np.testing.assert_array_equal(result.as_numpy(name.lower()), x, strict=True)
    response = result.get_response()
    assert (response.model_name, response.model_version, response.id) == ("echo", "1", "größe")


def test_typed_contents_of_every_type(channel):
    typed = {name: item for name, item in TYPED.items() if item[0]}
    inputs = [described(name, 2, **{field: x.tolist()}) for name, (field, x) in typed.items()]
    result = triton.InferResult(infer(channel, inputs=inputs))
    for name, (_, x) in typed.items():
        np.testing.assert_array_equal(result.as_numpy(name.lower()), x, strict=True)


def test_an_empty_tensor(server, channel):
    assert server.y("double", []) == []
    assert infer(channel, inputs=[described("FP16", 0)]).raw_output_contents == [b""]


@pytest.mark.parametrize(
    ("inputs", "raw", "message"),
    [
        ([described("INT32")], [b"abc"], "has 3 bytes of binary data; expected 4"),
        ([described("INT32", 9000)], [bytes(40000)], "has 40000 bytes"),
        ([described("BYTES")], [b"\5\0\0\0ab"], "announces 5 bytes and has 2"),
        ([described("INT32")], [bytes(4)] * 2, "has 2 entries; expected 1"),
        ([described("INT32"), described("FP32")], [bytes(4)], "`FP32` has no entry"),
        ([described("INT32", int_contents=[1])], [bytes(4)], "beside raw"),
        ([described("INT32", 3, int_contents=[1])], [], "1 elements in `int_contents`; expected 3"),
        ([described("INT32", fp32_contents=[1])], [], "0 elements in `int_contents`"),
        ([described("INT8", int_contents=[128])], [], "128, which does not fit in INT8"),
        ([described("FP16", fp32_contents=[1])], [], "must come in `raw_input_contents`"),
        ([described("INT32", -1)], [bytes(4)], "has shape [-1]"),
        ([described("INT32", 2**62)], [bytes(4)], "has shape"),
        ([described("INT33")], [bytes(4)], "has datatype `INT33`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_contents_that_do_not_match(channel, inputs, raw, message):
    details = grpc_error(infer, channel, inputs=inputs, raw_input_contents=raw)
    assert details.startswith("INVALID_ARGUMENT: Model `echo`: ")
    assert message in details


def test_a_large_request_reads_the_same_whatever_the_order_of_its_fields(channel):
    x = np.arange(20000, dtype=np.int32)
    request = service_pb2.ModelInferRequest
    raw = request(raw_input_contents=[x.tobytes()]).SerializeToString()
    rest = request(model_name="echo", inputs=[described("INT32", len(x))]).SerializeToString()
    send = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    unknown_field = b"\x78\x01"
    for message in (raw + rest, rest + raw, rest + unknown_field + raw):
        assert send(message).endswith(x.tobytes())
    for broken in (rest + raw[:-1], b"\xff" * 50000, b"\x0a\x05ab"):
        assert "not a valid ModelInferRequest" in grpc_error(send, broken)


def test_parameters_and_metadata_reach_the_model_and_come_back(server):
    parameters = {"text": "é", "flag": True, "count": -(2**40), "share": 0.25}
    headers = {"x-tenant": "seven", "other": "no"}
    result = server.call("echo", {"INT32": ints(1)}, parameters=parameters, headers=headers)
    back = result.get_response().parameters
    plain = {name: getattr(p, p.WhichOneof("parameter_choice")) for name, p in back.items()}
    assert plain == parameters | {"x-tenant": "seven"}
    assert plain["flag"] is True


def test_chosen_outputs_and_classification(server):
    only = [triton.InferRequestedOutput("int8")]
    result = server.call("echo", {"INT32": ints(1), "INT8": np.ones(1, np.int8)}, outputs=only)
    assert [output.name for output in result.get_response().outputs] == ["int8"]
    top = [triton.InferRequestedOutput("Y", class_count=2)]
    assert server.y("ranked", [5, 9, 7], outputs=top) == [b"9:1:b", b"7:2:c"]


def test_versions(server):
    versions = [
        server.call("double", model_version=v).get_response().model_version for v in ("", "1")
    ]
    assert versions == ["3", "1"]
    assert failure(server.call, "double", model_version="2").startswith("NOT_FOUND")
    assert failure(server.call, "double", model_version="new").startswith("INVALID_ARGUMENT")
    assert failure(server.call, "absent") == "NOT_FOUND: There is no model `absent`"


def test_metadata_equals_that_over_http(server):
    server.y("double")
    with server.grpc() as client:
        assert [client.is_server_live(), client.is_server_ready()] == [True, True]
        assert [client.is_model_ready("double", v) for v in ("", "1", "2")] == [True, True, False]
        assert client.get_server_metadata(as_json=True) == server.web.get("/v2").json()
        metadata = client.get_model_metadata("double")
        config = client.get_model_config("double").config
        statistics = client.get_inference_statistics().model_stats
        assert failure(client.get_model_config, "absent").startswith("NOT_FOUND")
        assert failure(client.get_inference_statistics, "absent").startswith("INVALID_ARGUMENT")
    assert (metadata.versions, metadata.inputs[0].shape) == (["1", "3"], [-1])
    over_http = server.get("models/double/config")
    assert config == json_format.ParseDict(over_http, model_config_pb2.ModelConfig())
    counts = [row["inference_count"] for row in server.get("models/stats")["model_stats"]]
    assert [row.inference_count for row in statistics] == counts
    assert sum(counts) > 0


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("INTERNAL", "INTERNAL"),
        ("INVALID_ARG", "INVALID_ARGUMENT"),
        ("UNSUPPORTED", "UNIMPLEMENTED"),
        ("ALREADY_EXISTS", "ALREADY_EXISTS"),
        ("CANCELLED", "CANCELLED"),
    ],
)
def test_a_models_error_keeps_its_code_and_text(server, code, status):
    text = "100% wrong\r\nx: ✓"
    parameters = {"error": text, "n": 1, "code": code}
    assert failure(server.call, "watchful", parameters=parameters) == f"{status}: {text}"


def test_an_error_too_long_for_a_header_is_cut(server):
    details = failure(
        server.call, "watchful", parameters={"error": "✓", "n": 50000, "code": "UNKNOWN"}
    )
    assert details.startswith("UNKNOWN: ✓✓✓")
    assert details.endswith("✓...")


@pytest.mark.parametrize("how", ["deadline", "cancel", "hang up"])
def test_a_call_that_ends_early_reaches_the_model(server, tmp_path, how):
    errors = queue.Queue()
    with server.grpc() as client:
        call = client.async_infer(
            "watchful",
            grpc_inputs(X=ints(1)),
            lambda result, error: errors.put(error),
            parameters={"mark": str(tmp_path / "m")},
            client_timeout=2 if how == "deadline" else None,
        )
        wait_for((tmp_path / "m.began").exists)
        if how == "cancel":
            call.cancel()
        if how != "hang up":
            expected = "DEADLINE_EXCEEDED" if how == "deadline" else "CANCELLED"
            assert expected in str(errors.get(timeout=60).status())
    wait_for((tmp_path / "m.cancelled").exists, 30)


def test_many_calls_at_once_on_one_channel(server):
    async def gather():
        async with triton_aio.InferenceServerClient(server.grpc_address) as client:
            sizes = [1 + n % 7 * 5000 for n in range(500)]
            calls = [
                client.infer("double", grpc_inputs(X=np.full(size, n, np.int32)))
                for n, size in enumerate(sizes)
            ]
            return sizes, await asyncio.gather(*calls)

    sizes, results = asyncio.run(gather())
    for n, (size, result) in enumerate(zip(sizes, results, strict=True)):
        np.testing.assert_array_equal(result.as_numpy("Y"), np.full(size, 2 * n))


@pytest.mark.thorough
def test_a_message_of_300_megabytes(server):
    x = np.arange(75_000_000, dtype=np.int32)
    assert np.array_equal(server.call("echo", {"INT32": x}).as_numpy("int32"), x)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests(server, algorithm):
    assert server.y("double", [3] * 50000, compression_algorithm=algorithm) == [6] * 50000


def test_compressed_responses_and_the_limit_on_a_message(folder, server):
    flags = ["--grpc-max-input-size=100000", "--grpc-infer-response-compression-level=medium"]
    with Server(folder / "double", *flags) as small:
        assert [small.y("double", [3] * n) for n in (1, 20000)] == [[6], [6] * 20000]
        for algorithm in (None, "gzip"):
            details = failure(small.y, "double", [3] * 5_000_000, compression_algorithm=algorithm)
            assert details.startswith("RESOURCE_EXHAUSTED")
            assert "--grpc-max-input-size" in details


def test_an_unknown_method(channel):
    assert (
        grpc_error(channel.unary_unary("/a.B/C"), b"") == "UNIMPLEMENTED: there is no method /a.B/C"
    )


def test_a_watcher_of_health_sees_the_server_stop(folder, server):
    with Server(folder / "double") as fresh, grpc.insecure_channel(fresh.grpc_address) as channel:
        health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        assert health.Check(request).status == health_pb2.HealthCheckResponse.SERVING
        watch = health.Watch(request, timeout=60)
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        fresh.process.send_signal(signal.SIGTERM)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert fresh.process.wait(20) == 0


def test_a_call_in_flight_outlives_a_signal(folder, server, gate, pool):
    with Server(folder / "double") as fresh:
        held = pool.submit(fresh.y, "double", [4], parameters={"gate": gate.name})
        gate.wait_until_reached()
        fresh.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not fresh.listening())
        gate.open()
        assert held.result() == [8]
        assert fresh.process.wait(20) == 0


def test_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = descriptor_pool.DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert "ModelInfer" in services["inference.GRPCInferenceService"].methods_by_name
    assert "Check" in services["grpc.health.v1.Health"].methods_by_name
    with pytest.raises(KeyError):
        pool.FindMessageTypeByName("inference.Absent")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl(server):
    def grpcurl(*flags, method):
        command = ["grpcurl", "-plaintext", *flags, server.grpc_address, *method.split()]
        return subprocess.check_output(command, text=True, timeout=60)

    method = "inference.GRPCInferenceService.ModelInfer"
    assert "inference.GRPCInferenceService\n" in grpcurl(method="list")
    assert "ModelInferResponse" in grpcurl(method=f"describe {method}")
    request = {"model_name": "echo", "inputs": [described("INT8", int_contents=[65])]}
    response = json.loads(grpcurl("-d", json.dumps(request), "-max-time", "50", method=method))
    assert response["rawOutputContents"] == ["QQ=="]
