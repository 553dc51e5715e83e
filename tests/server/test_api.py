"""modelport.Server, inside this very process."""

import asyncio
import gc
import json
import socket
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http

import modelport
from harness import (
    COUNT,
    DECOUPLED,
    PRELUDE,
    ROOT,
    alive,
    declare,
    ensemble,
    grpc_inputs,
    ints,
    python_model,
    times,
    wait_for,
    write,
)

ONE = {"X": ints(1)}
PID = "def one(self, request): return reply(Y=np.array([os.getpid()], np.int32))"
FAILING = """
def one(self, request):
    code = getattr(pb.TritonError, params(request)["code"])
    return pb.InferenceResponse(error=pb.TritonError("as asked", code))
"""
ECHO = """
def one(self, request):
    echoed = params(request) | {"id": request.request_id()}
    return pb.InferenceResponse([pb.Tensor("Y", get(request))], parameters=echoed)
"""
EXPLICIT = {"model_control_mode": "explicit"}


@pytest.fixture(scope="module")
def repository(folder):
    python_model(folder, "double", times(20))
    python_model(folder, "double", times(2), versions=(2,))
    python_model(folder, "rows", extra="max_batch_size: 4 response_cache { enable: true }")
    python_model(folder, "count", COUNT, DECOUPLED)
    python_model(folder, "pid", PID)
    python_model(folder, "failing", FAILING)
    python_model(
        folder,
        "text",
        ECHO,
        tensors=declare("input", "X", "STRING") + declare("output", "Y", "STRING"),
    )
    python_model(folder, "broken", "def initialize(self, args): raise OSError('no weights')")
    ensemble(folder, "graph", "pid X=X > Y=Y")
    return folder


@pytest.fixture(scope="module")
def server(repository):
    names = ["double", "rows", "count", "failing", "text"]
    options = {"load_model": names, "cache_config": "local,size=99999", **EXPLICIT}
    with modelport.Server(model_repository=repository, **options) as running:
        yield running


def server_for(repository, name, **options):
    return modelport.Server(repository / name, **options)


def test_it_describes_itself_and_its_models(server):
    assert (server.is_live(), server.is_ready()) == (True, True)
    ready = [
        server.is_model_ready(*arguments)
        for arguments in (["double"], ["double", 2], ["double", 1], ["x"])
    ]
    assert ready == [True, True, False, False]
    assert server.metadata()["version"] == modelport.__version__
    assert server.model_metadata("rows")["inputs"] == [
        {"name": "X", "datatype": "INT32", "shape": [-1, -1]}
    ]
    server.model_config("rows")["instance_group"].clear()
    assert server.model_config("rows")["instance_group"][0]["kind"] == modelport.InstanceKind.CPU
    batching = [server.batch_properties(name) for name in ("rows", "double")]
    assert batching == [
        modelport.BatchProperties.FIRST_DIMENSION,
        modelport.BatchProperties.UNKNOWN,
    ]
    transactions = [server.transaction_properties(name) for name in ("rows", "count")]
    assert transactions == [
        modelport.TransactionProperties.ONE_TO_ONE,
        modelport.TransactionProperties.DECOUPLED,
    ]
    assert {"name": "broken"} in server.index()
    assert {row["state"] for row in server.index(ready_only=True)} == {"READY"}


def test_numpy_in_and_out(server):
    before = server.statistics("double")[0]["inference_count"]
    x = np.arange(200_000, dtype=">i4")[::2]
    result = server.infer("double", {"X": x})
    np.testing.assert_array_equal(result["Y"], x * 2)
    assert (result.version, list(result)) == (2, ["Y"])
    assert server.statistics("double")[0]["inference_count"] == before + 1
    assert f'nv_inference_count{{model="double",version="2"}} {before + 1}' in server.metrics()
    assert len(server.statistics()) >= 5


def test_text_parameters_and_the_id(server):
    result = server.infer("text", {"X": ["é", b"a\0"]}, parameters={"n": np.int64(3)}, id="r")
    assert (result["Y"].tolist(), result.parameters) == (
        ["é".encode(), b"a\0"],
        {"n": 3, "id": "r"},
    )


def test_arrays_belong_to_the_caller_even_from_the_cache(server):
    for _ in range(3):
        x = ints([1, 2])
        stream = server.stream("rows", {"X": x})
        x[:] = 0
        (result,) = stream
        assert result["Y"].tolist() == [[1, 2]]
        result["Y"][:] = 9


def test_bf16_goes_in_as_that_and_comes_out_as_float32(tmp_path):
    tensors = declare("input", "X", "BF16") + declare("output", "Y", "BF16")
    body = (
        "def one(self, r): return pb.InferenceResponse([pb.Tensor.from_dlpack('Y', r.inputs()[0])])"
    )
    with modelport.Server(python_model(tmp_path, "half", body, tensors=tensors)) as server:
        y = server.infer("half", {"X": np.array([1.5], ml_dtypes.bfloat16)})["Y"]
    assert (y.dtype, y.tolist()) == (np.float32, [1.5])


@pytest.mark.parametrize(
    ("error_class", "call", "message"),
    [
        ("NotFoundError", lambda s: s.infer("absent", ONE), "no model `absent`"),
        ("NotFoundError", lambda s: s.infer("double", ONE, version=1), "no version 1"),
        ("NotFoundError", lambda s: s.model_config("absent"), "no model `absent`"),
        ("NotFoundError", lambda s: s.load("absent"), "no model `absent` to load"),
        ("InvalidArgumentError", lambda s: s.infer("double", {"X": [1.5]}), "expected INT32"),
        ("InvalidArgumentError", lambda s: s.infer("double", {"X": [1j]}), "input `X` cannot"),
        ("InvalidArgumentError", lambda s: s.infer("double", ints(1)), "arrays by their names"),
        ("InvalidArgumentError", lambda s: s.infer("double", ONE, version="2"), "`version` is '2'"),
        ("InvalidArgumentError", lambda s: s.infer("double", ONE, outputs=["Z"]), "no output `Z`"),
        ("InvalidArgumentError", lambda s: s.infer("double", ONE, parameters={"a": []}), "`a`"),
        ("InvalidArgumentError", lambda s: s.load("double", config={"a": {1}}), "JSON"),
        ("InvalidArgumentError", lambda s: s.listen(port=1), "no option `port`"),
        ("UnsupportedError", lambda s: s.infer("count", ONE), "use stream"),
        ("UnavailableError", lambda s: s.poll(), "--model-control-mode poll"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_types(server, error_class, call, message):
    with pytest.raises(getattr(modelport, error_class), match=message):
        call(server)


@pytest.mark.parametrize(
    "code",
    [
        "UNKNOWN",
        "INTERNAL",
        "NOT_FOUND",
        "INVALID_ARG",
        "UNAVAILABLE",
        "ALREADY_EXISTS",
        "CANCELLED",
    ],
)
def test_a_models_error_keeps_its_code(server, code):
    with pytest.raises(modelport.Error, match="as asked") as caught:
        server.infer("failing", ONE, parameters={"code": code})
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instance": 2}, "no option `instance`; did you mean `instances`"),
        ({"instances": 0}, "option `instances` is not valid"),
        ({"model_control_mode": "all"}, "option `model_control_mode` is not valid"),
    ],
)
def test_a_wrong_option(options, message):
    with pytest.raises(modelport.InvalidArgumentError, match=message):
        modelport.Server(**options)


def test_a_stream_gives_its_results_and_then_its_error(server):
    assert [r["Y"].item() for r in server.stream("count", {"X": ints(100)})] == list(range(100))
    stream = server.stream("count", ONE, parameters={"fail": True})
    assert next(stream)["Y"].item() == 0
    with pytest.raises(modelport.InternalError, match="ran dry"):
        next(stream)
    assert list(stream) == []


@pytest.mark.parametrize("how", ["close", "drop", "timeout"])
def test_a_stream_waits_for_its_reader_and_can_be_ended(server, tmp_path, how):
    progress = tmp_path / "progress"
    options = {
        "parameters": {"progress": str(progress)},
        "timeout": 1 if how == "timeout" else None,
    }
    stream = server.stream("count", {"X": ints(10**6)}, **options)
    if how != "timeout":
        wait_for(lambda: progress.exists() and progress.stat().st_size >= 16)
    if how == "close":
        stream.close()
    elif how == "drop":
        del stream
    wait_for(tmp_path.joinpath("progress.cancelled").exists)
    assert progress.stat().st_size <= 17
    if how == "timeout":
        with pytest.raises(modelport.DeadlineExceededError):
            list(stream)


def test_many_threads(server, pool):
    results = pool.map(lambda n: server.infer("double", {"X": ints(n)})["Y"].item(), range(500))
    assert list(results) == [2 * n for n in range(500)]


def test_the_async_forms_and_the_sync_ones_inside_a_running_loop(repository, gate):
    async def main():
        async with modelport.Server(model_repository=repository, **EXPLICIT) as server:
            await asyncio.gather(server.load_async("double"), server.load_async("count"))
            assert len(await server.index_async(ready_only=True)) == 2
            results = await asyncio.gather(
                *(server.infer_async("double", {"X": ints(n)}) for n in range(50))
            )
            assert [result["Y"].item() for result in results] == list(range(0, 100, 2))
            assert server.infer("double", ONE)["Y"].item() == 2  # as in a notebook

            stream = server.stream("count", {"X": ints(3)}, parameters={"gate": gate.name})
            assert (await anext(stream))["Y"].item() == 0
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.05):
                    await anext(stream)
            held = asyncio.create_task(
                server.infer_async("double", ONE, parameters={"gate": gate.name})
            )
            await asyncio.sleep(0)
            held.cancel()
            await asyncio.wait([held])
            gate.open()
            assert [result["Y"].item() async for result in stream] == [1, 2]
        return server

    assert not asyncio.run(main()).is_live()


def test_load_a_version_a_config_or_files(repository):
    with modelport.Server(model_repository=repository, **EXPLICIT) as server:
        server.load("double", version=1)
        assert server.infer("double", ONE)["Y"].item() == 20
        groups = [{"kind": modelport.InstanceKind.MODEL, "count": 2}]
        server.load("double", config=server.model_config("double") | {"instance_group": groups})
        assert server.model_config("double")["instance_group"][0]["count"] == 2
        server.load("double")
        assert server.infer("double", ONE, version=-1).version == 2
        config = json.dumps(server.model_config("double") | {"name": "made"})
        server.load(
            "made", config=config, files={"3/model.py": f"{PRELUDE}    {times(9)}".encode()}
        )
        assert server.infer("made", ONE, version=3)["Y"].item() == 9
        with pytest.raises(modelport.InvalidArgumentError, match="no weights"):
            server.load("broken")


def test_a_load_reloads_and_an_unload_lets_a_request_finish(repository, gate):
    with modelport.Server(model_repository=repository, **EXPLICIT) as server:
        pids = set()
        for name in ("graph", "pid"):
            server.load(name)
            pids.add(server.infer("graph", ONE)["Y"].item())
        assert len(pids) == 2
        server.load("double")
        held = server.stream("double", ONE, parameters={"gate": gate.name})
        gate.wait_until_reached()
        for name in ("double", "double", "absent"):
            server.unload(name)
        server.unload("graph", dependents=True)
        assert [row["name"] for row in server.index(ready_only=True)] == ["pid"]
        gate.open()
        assert next(held)["Y"].item() == 2


def test_poll_takes_in_changes_at_once(tmp_path):
    with modelport.Server(model_repository=tmp_path, model_control_mode="poll") as server:
        python_model(tmp_path, "m", times(2))
        server.poll()
        assert server.infer("m", ONE)["Y"].item() == 2
        write(tmp_path / "m/1/model.py", "raise OSError('no weights')")
        with pytest.raises(modelport.InvalidArgumentError, match="no weights"):
            asyncio.run(server.poll_async())
        assert server.is_model_ready("m")


def test_start_and_stop(repository):
    server = server_for(repository, "pid")
    assert [server.is_live(), server.is_ready(), server.is_model_ready("pid")] == [False] * 3
    with pytest.raises(modelport.UnavailableError, match="has not started"):
        server.infer("pid", ONE)
    assert server.start() is server.start()
    worker = psutil.Process(server.infer("pid", ONE)["Y"].item())
    server.stop()
    server.stop()
    assert (server.is_live(), alive(worker)) == (False, False)
    for call in (server.start, server.index, lambda: server.infer("pid", ONE)):
        with pytest.raises(modelport.UnavailableError, match="cannot restart"):
            call()


@pytest.mark.parametrize(
    ("name", "message"), [("broken", "no weights"), ("absent", "does not exist")]
)
def test_a_start_that_fails_leaves_nothing(repository, name, message):
    children, threads = set(psutil.Process().children()), set(threading.enumerate())
    with pytest.raises(modelport.InvalidArgumentError, match=message), server_for(repository, name):
        pass
    assert set(psutil.Process().children()) <= children
    wait_for(lambda: set(threading.enumerate()) <= threads)


def test_stopping_waits_for_requests_but_not_for_a_stream_that_nobody_reads(repository, gate, pool):
    server = modelport.Server(
        repository / "double", repository / "count", exit_timeout_secs=300
    ).start()
    unread = server.stream("count", {"X": ints(10**6)})
    held = pool.submit(server.infer, "double", ONE, parameters={"gate": gate.name})
    gate.wait_until_reached()
    stopping = pool.submit(server.stop)
    wait_for(lambda: not server.is_live())
    gate.open()
    assert held.result()["Y"].item() == 2
    stopping.result(60)
    with pytest.raises(modelport.UnavailableError, match="nobody read"):
        list(unread)


def test_a_request_that_outlasts_the_exit_timeout_gets_an_error(repository, gate):
    with server_for(repository, "double", exit_timeout_secs=0) as server:
        held = server.stream("double", ONE, parameters={"gate": gate.name})
        gate.wait_until_reached()
    with pytest.raises(modelport.UnavailableError, match="stopping"):
        next(held)


def test_a_server_that_is_dropped_stops(repository):
    gc.disable()
    try:
        worker = psutil.Process(server_for(repository, "pid").start().infer("pid", ONE)["Y"].item())
        wait_for(lambda: not alive(worker))
    finally:
        gc.enable()


def test_a_script_needs_no_main_guard_and_its_models_finalize_at_exit(tmp_path):
    model = python_model(tmp_path, "m", "def finalize(self): print('finalized')")
    script = f"""
        import sys, modelport, numpy as np
        assert "uvloop" not in sys.modules
        print("once", flush=True)
        server = modelport.Server({str(model)!r}).start()
        print(server.infer("m", {{"X": np.int32([7])}})["Y"], flush=True)
    """
    command = [sys.executable, "-W", "error", write(tmp_path / "script.py", script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert (done.stdout, done.stderr) == ("once\n[7]\nfinalized\n", "")


def test_it_has_no_socket_until_it_listens(repository):
    def ports():
        return {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before = ports()
    with (
        server_for(repository, "double") as server,
        socket.create_server(("127.0.0.1", 0)) as taken,
    ):
        busy = taken.getsockname()[1]
        with pytest.raises(modelport.InvalidArgumentError, match="already in use"):
            server.listen(http_port=0, grpc_port=busy)
        wait_for(lambda: ports() == before | {busy})
        addresses = server.listen(http_port=0, grpc_port=0, allow_metrics=False)
        with triton_http.InferenceServerClient(addresses["http"]) as client:
            assert client.is_model_ready("double")
        with triton_grpc.InferenceServerClient(addresses["grpc"]) as client:
            assert client.infer("double", grpc_inputs(**ONE)).as_numpy("Y").item() == 2
    assert (list(addresses), ports()) == (["http", "grpc"], before)


def test_every_public_name_is_in_the_manual():
    manual = (ROOT / "docs/python-api.md").read_text()
    methods = [name for name in vars(modelport.Server) if not name.startswith("_")]
    names = [name for name in modelport.__all__ if getattr(modelport, name)]
    assert [name for name in [*names, *methods] if name not in manual] == []
