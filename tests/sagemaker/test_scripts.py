"""Inference scripts: their functions, their context, and what they may return or raise."""

import io
import json
import os

import httpx
import numpy as np
import pytest
from scipy import sparse

from endpoints import (
    ATTRIBUTES,
    CSV,
    DOUBLER,
    JSON,
    NPY,
    NPZ,
    Endpoint,
    MultiModel,
    answer,
    invoke,
    npy,
    pack,
    refused,
    script,
)
from harness import Server, error, free_port, outputs, tensor, wait_for, write

# It answers with whatever the expression in the request's attributes gives, or raises.
PUPPET = f"""
import asyncio, json, os, time
import numpy as np
from mms.service import PredictionException
from sagemaker_containers.beta.framework import encoders, env, modules, transformer, worker
from sagemaker_inference import content_types, decoder, encoder, errors, utils
from sagemaker_xgboost_container.data_utils import get_dmatrix

def model_fn(model_dir, context):
    return context

def fail(error):
    raise error

def pieces(*items):
    for item in items:
        yield item() if callable(item) else item

async def later(*items):
    for item in items:
        await asyncio.sleep(0)
        yield item

def hold(gate):
    open(gate + ".reached", "w").close()
    while not os.path.exists(gate + ".open"):
        time.sleep(0.005)
    return "released"

def endless(mark):
    try:
        while True:
            yield b"x" * 65536
    finally:
        open(mark, "w").close()

def transform_fn(kept, body, kind, accept, context):
    assert kept is context
    return eval(context.get_request_header(0, "{ATTRIBUTES.lower()}"), globals() | locals())
"""


@pytest.fixture(scope="module")
def server(folder):
    with MultiModel(folder) as server:
        script(server.folder("doubler"), DOUBLER)
        script(server.folder("puppet"), PUPPET)
        server.must_add("doubler", "puppet")
        yield server


def act(server, expression, body=b"", kind=JSON, accept=None):
    return server.ask("puppet", body, kind, accept, **{ATTRIBUTES: expression})


@pytest.mark.parametrize(
    ("body", "kind", "expected"),
    [
        ("[1, 2]", JSON, "[2, 4]"),
        ("[1.5]", None, "[3.0]"),
        ("1,2\n3,4", CSV, "[[2, 4], [6, 8]]"),
        ("1,2.5\n", CSV, "[[2.0, 5.0]]"),
        ("1\n2\n", CSV, "[[2], [4]]"),
        ("1,a\n2,b\n", CSV, '[[2, "aa"], [4, "bb"]]'),
        (npy(np.array([1, 2], ">i4")), NPY, "[2, 4]"),
    ],
)
def test_the_toolkits_defaults_keep_whole_numbers_whole(server, body, kind, expected):
    assert server.ask("doubler", body, kind).text == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1,2\n3,(4)", "`(4)` in field 2"),
        ('1,"1,250.5"', "`1,250.5` in field 2"),
        ("1;1\xa0250,5", "commas in its numbers"),
        ("1,2,\n3,4,", "ends with a separator"),
    ],
)
def test_a_number_in_another_notation_is_not_passed_on_as_a_word(server, body, message):
    assert message in error(server.ask("doubler", body, CSV))


def test_a_sparse_matrix_stays_sparse_and_a_corrupt_one_is_refused(server):
    matrix, file = sparse.csr_matrix([[0, 1], [3, 0]]), io.BytesIO()
    sparse.save_npz(file, matrix)
    assert answer(server.ask("doubler", file.getvalue(), NPZ)) == [[0, 2], [6, 0]]
    matrix.indices[0], file = 10**9, io.BytesIO()
    sparse.save_npz(file, matrix)
    assert "scipy.sparse.save_npz" in error(server.ask("doubler", file.getvalue(), NPZ))


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("*/*", JSON),
        ("TEXT/CSV; charset=utf-8", CSV),
        ("text/*", CSV),
        ("application/json;q=0.2, application/x-npy;q=0.9", NPY),
        ("*/*, text/csv", CSV),
        ("text/html, image/gif, *; q=.2, */*; q=.2", JSON),
    ],
)
def test_accept_is_negotiated(server, accept, kind):
    response = server.ask("doubler", [[1, 2]], accept=accept)
    assert response.headers["Content-Type"] == kind
    assert response.content == {JSON: b"[[2, 4]]", CSV: b"2,4\n", NPY: npy([[2, 4]])}[kind]


def test_types_that_the_defaults_lack_are_named(server):
    assert "application/x-npy" in error(server.ask("doubler", "<a/>", "text/xml"), 415)
    assert "text/csv" in error(server.ask("doubler", [1], accept="text/csv;q=0, a/b"), 406)


@pytest.mark.parametrize(
    ("body", "kind", "seen"),
    [
        ("\ufeffé".encode(), "Text/CSV; Charset=UTF-8", "'é' text/csv"),
        ("é".encode("utf-16"), JSON, "'é' application/json"),
        (b"\xe9", 'text/csv; charset="iso-8859-1"', "'é' text/csv"),
        (b"a", "text/csv; label_size=0", "b'a' text/csv; label_size=0"),
        (b"a", "Multipart/Mixed;boundary=Ab", "b'a' multipart/mixed;boundary=Ab"),
    ],
)
def test_a_script_gets_the_clean_form_of_text_and_its_type(server, body, kind, seen):
    assert act(server, "f'{body!r} {kind}'", body, kind).text == seen


@pytest.mark.parametrize(
    ("expression", "status", "kind", "body"),
    [
        ("b'\\xff'", 200, CSV, b"\xff"),
        ("chr(233)", 200, CSV, "é".encode()),
        ("{'a': np.arange(2)}", 200, JSON, b'{"a": [0, 1]}'),
        ("({'a': 1}, 'x/y+json')", 200, "x/y+json", b'{"a": 1}'),
        ("(1, 2)", 200, JSON, b"[1, 2]"),
        ("worker.Response('a', accept, mimetype='x/y')", 200, "x/y", b"a"),
        ("worker.Response('no', status=422)", 422, JSON, b"no"),
        ("context.set_response_status(299) or 'a'", 299, CSV, b"a"),
        ("context.set_response_status(204) or 'a'", 204, CSV, b""),
        ("context.set_response_content_type(0, 'x/y') or 'a'", 200, "x/y", b"a"),
        ("pieces('a', '', b'b', {'c': 1})", 200, CSV, b'ab{"c": 1}\n'),
        ("(later('a', 'b'), 'text/event-stream')", 200, "text/event-stream", b"ab"),
        ("pieces()", 200, CSV, b""),
    ],
)
def test_what_a_script_may_return(server, expression, status, kind, body):
    got = act(server, expression, accept=CSV)
    assert (got.status_code, got.headers["Content-Type"], got.content) == (status, kind, body)


@pytest.mark.parametrize(
    ("raised", "status", "message"),
    [
        ("errors.GenericInferenceToolkitError(422, 'no age')", 422, "no age"),
        ("errors.BaseInferenceToolkitError(503, 'warming', 'Busy')", 503, "warming"),
        ("errors.GenericInferenceToolkitError(77)", 500, "Invalid Request"),
        ("PredictionException('too long', 413)", 413, "too long"),
        ("errors.UnsupportedFormatError(kind)", 415, "application/json is not supported"),
    ],
)
def test_what_a_script_may_raise(server, raised, status, message):
    told = error(act(server, f"fail({raised})"), status)
    assert told.endswith(message)
    assert "inference.py" not in told


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        ("get_dmatrix('train')", "NotImplementedError", "data_utils.get_dmatrix` for serving"),
        ("ValueError('odd')", "ValueError", "ValueError: odd"),
        ("SystemExit(3)", "SystemExit", "SystemExit: 3"),
    ],
)
def test_as_in_xgboosts_container_any_other_exception_stays_in_the_log(
    server, raised, kind, message
):
    told = error(act(server, f"fail({raised})"), 500)
    assert told.startswith(f"Model `puppet`: it raised {kind}; the log has the details")
    assert f"{message}\n    request id: {told.split()[-1]}" in server.log


def test_a_scripts_headers_cannot_break_the_answer(server):
    setting = "context.set_response_header(0, {!r}, {!r})".format
    headers = {"X-A": "1\r\nX-B: 2", "Content-Length": "0", "bad name": "3"}
    response = act(server, " or ".join([*(setting(*item) for item in headers.items()), "'whole'"]))
    assert (response.text, response.headers["X-A"]) == ("whole", "1  X-B: 2")
    assert "X-B" not in response.headers


def test_a_key_never_reaches_a_script(server):
    expression = {ATTRIBUTES: "list(context.get_all_request_header(0))", "Authorization": "secret"}
    names = answer(server.ask("puppet", "", **expression))
    assert ATTRIBUTES in names
    assert "Authorization" not in names


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("decoder.decode(body, kind).tolist()", [1, 2]),
        ("str(encoders.decode(body, kind).dtype)", "float64"),
        ("encoder.encode(np.float32([0.1, 2]), content_types.CSV)", "0.1\n2.0\n"),
        ("encoders.array_to_csv([['a,b', 'c']])", '"a,b",c\n'),
        ("utils.parse_accept('a/b, c/d')", ["a/b", "c/d"]),
        ("env.model_dir == os.getcwd() == context.system_properties['model_dir']", True),
    ],
)
def test_the_containers_own_functions(server, expression, expected):
    assert answer(act(server, f"[{expression}]", "1,2\r\n", CSV)) == [expected]


def streaming(server, expression):
    headers = {ATTRIBUTES: expression}
    return server.web.stream("POST", "/models/puppet/invoke", headers=headers)


def test_a_stream_that_fails_is_cut_and_one_that_fails_at_once_has_its_status(server, gate):
    with streaming(server, f"pieces('a', lambda: hold({gate.name!r}), lambda: 1 / 0)") as response:
        chunks = response.iter_bytes()
        assert next(chunks) == b"a"
        gate.open()
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            list(chunks)
    assert "ZeroDivisionError" in error(act(server, "pieces(lambda: 1 / 0)"), 500)


def test_a_caller_who_leaves_ends_the_generator(server, tmp_path):
    with streaming(server, f"endless({str(tmp_path / 'closed')!r})") as response:
        next(response.iter_bytes())
    wait_for((tmp_path / "closed").exists)
    assert act(server, "'next'").text == "next"


def test_a_predict_fn_may_yield_and_a_model_may_be_any_object(server):
    source = """
        class Settings(dict):
            __getattr__ = dict.__getitem__
        unset = Settings()
        def model_fn(model_dir):
            return Settings(step=2)
        async def predict_fn(data, model):
            for row in data:
                yield row * model.step
        """
    script(server.folder("yields"), source)
    server.must_add("yields")
    assert server.ask("yields", "1,2\n3,4", CSV).text == "[2, 4]\n[6, 8]\n"


def test_functions_take_a_context_only_where_they_ask_for_one(server):
    source = """
        def pre_model_fn(model_dir, context=None):
            context.seen = ["pre"]
        def model_fn(model_dir, device="cpu"):
            return device
        def model_warmup_fn(model_dir, model, ctx):
            ctx.seen.append(model)
        async def input_fn(body, content_type="text/csv"):
            return body
        def predict_fn(data, model, *, context):
            context.metrics.add_time("predict", 1)
            return [*context.seen, data]
        """
    script(server.folder("contexts"), source)
    server.must_add("contexts")
    assert answer(server.ask("contexts", "x")) == ["pre", "cpu", "x"]


def test_a_scripts_metrics_are_shown(tmp_path):
    source = """
        def model_fn(model_dir): pass
        def transform_fn(model, body, kind, accept, context):
            context.metrics.add_counter("Letters", len(body))
            return body
        """
    script(tmp_path / "m", source)
    with Server(tmp_path / "m") as server:
        assert [invoke(server, "abc").status_code for _ in range(2)] == [200, 200]
        assert server.metric("Letters") == 6


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def model_fn(): pass", "`model_fn` takes (); expected (model_dir)"),
        ("transform_fn = lambda *a: 1\ninput_fn = lambda *a: 1", "cannot also have `input_fn`"),
        ("x = 1", "has no `model_fn`"),
        ("import no_such_thing", "No module named 'no_such_thing'"),
        ("def model_fn(:", "SyntaxError"),
    ],
)
def test_a_script_that_cannot_load_says_why(server, source, message):
    script(server.folder("broken"), source)
    told = error(server.add("broken"))
    assert message in told
    assert str(server.root) not in told


def test_a_failed_load_shows_the_scripts_own_traceback(tmp_path):
    script(tmp_path / "model", "def weights():\n    1 / 0\ndef model_fn(path):\n    weights()\n")
    log = refused(tmp_path)
    assert 'inference.py", line 2, in weights' in log
    assert "ZeroDivisionError" in log


def test_a_script_as_an_editor_saves_it_with_modules_that_shadow_installed_ones(tmp_path):
    source = "import yaml\n" + DOUBLER.replace("return 2", "return yaml.FACTOR")
    script(tmp_path / "model", source.replace("\n", "\r\n").encode("utf-8-sig"))
    write(tmp_path / "model/code/yaml.py", "FACTOR = 7")
    with Endpoint(tmp_path) as server:
        assert answer(server.invoke([1])) == [7]


@pytest.mark.parametrize("place", ["{root}/src", "/opt/ml/src", "file://{root}/source.tar.gz"])
def test_a_program_that_was_submitted_apart(tmp_path, place):
    source = DOUBLER.replace("return 2", "return int(open(model_dir + '/weights/n').read())")
    write(tmp_path / "src/score-v2.py", source)
    pack(tmp_path / "source.tar.gz", tmp_path / "src")
    write(tmp_path / "model/weights/n", "5")
    given = {"SAGEMAKER_SUBMIT_DIRECTORY": place.format(root=tmp_path)}
    with Endpoint(tmp_path, SAGEMAKER_PROGRAM="score-v2.py", **given) as server:
        assert answer(server.invoke([1])) == [5]


def test_a_program_that_is_nowhere_is_not_passed_over(tmp_path):
    script(tmp_path / "model", DOUBLER)
    assert "SAGEMAKER_PROGRAM names `score.py`" in refused(tmp_path, SAGEMAKER_PROGRAM="score.py")


def test_there_is_a_worker_on_each_core_and_ping_answers_while_all_are_busy(tmp_path, gate, pool):
    script(tmp_path / "model", PUPPET)
    cores = min(16, len(os.sched_getaffinity(0)))
    workers = "" if cores < 16 else 16
    with Endpoint(tmp_path, SAGEMAKER_MODEL_SERVER_WORKERS=workers) as server:
        mark = f"open({str(tmp_path)!r} + f'/{{os.getpid()}}.busy', 'w') and hold({gate.name!r})"
        calls = [pool.submit(server.invoke, "", **{ATTRIBUTES: mark}) for _ in range(cores)]
        wait_for(lambda: len(list(tmp_path.glob("*.busy"))) == cores)
        assert server.web.get("/ping").status_code == 200
        assert answer(server.web.get("/execution-parameters")) == {
            "MaxConcurrentTransforms": cores,
            "BatchStrategy": "MULTI_RECORD",
            "MaxPayloadInMB": 6,
        }
        gate.open()
        assert {call.result().text for call in calls} == {"released"}


def test_a_request_past_the_timeout_runs_once_and_fails_alone(tmp_path, gate, pool):
    script(tmp_path / "model", PUPPET)
    runs = tmp_path / "runs"
    with Endpoint(tmp_path, SAGEMAKER_MODEL_SERVER_TIMEOUT=2) as server:
        hang = f"print(file=open({str(runs)!r}, 'a'), flush=True) or hold({gate.name!r})"
        late = pool.submit(server.invoke, "", **{ATTRIBUTES: hang})
        gate.wait_until_reached()
        assert server.invoke("", **{ATTRIBUTES: "'queued'"}).text == "queued"
        assert "did not respond within 2 s" in error(late.result(), 504)
        assert runs.read_text() == "\n"
        slow = "pieces(*[lambda: time.sleep(0.5) or 'a'] * 6)"
        assert server.invoke("", **{ATTRIBUTES: slow}).text == "aaaaaa"


@pytest.mark.parametrize(("mode", "status"), [("", 503), ("live", 200)])
def test_ping_and_requests_while_the_model_loads(tmp_path, gate, pool, mode, status):
    slow = PUPPET.replace("    return context", f"    hold({gate.name!r})\n    return context")
    script(tmp_path / "model", slow)
    with Endpoint(tmp_path, port=free_port(), SAGEMAKER_TRITON_PING_MODE=mode) as server:
        gate.wait_until_reached()
        early = pool.submit(server.invoke, "", **{ATTRIBUTES: "'waited'"})
        assert server.web.get("/ping").status_code == status
        gate.open()
        assert early.result().text == "waited"


def test_a_scripts_own_execution_parameters(tmp_path):
    own = "def execution_parameters_fn():\n    return '{\"MaxPayloadInMB\": 1}', 'application/json'"
    script(tmp_path / "model", DOUBLER + own)
    with Endpoint(tmp_path) as server:
        assert answer(server.web.get("/execution-parameters")) == {"MaxPayloadInMB": 1}


def test_serve_takes_the_archive_and_the_script_answers_v2_too(tmp_path, door, gate):
    with door(pack(tmp_path / "churn.tar.gz", {"code/inference.py": PUPPET})) as server:
        assert invoke(server, "a", **{ATTRIBUTES: "body * 2"}).text == "aa"
        parameters = {"Content-Type": CSV, ATTRIBUTES: "pieces(body, kind)"}
        body = tensor("body", "BYTES", ["a;"])
        assert outputs(server.post("churn", body, parameters=parameters)) == {
            "body": ["a;text/csv"]
        }
        assert "reserved" in error(server.post("churn", body, parameters={":stream": True}))
        with pytest.raises(httpx.RemoteProtocolError):
            invoke(server, "", **{ATTRIBUTES: "pieces('a', lambda: 1 / 0)"})
        assert json.loads(invoke(server, "", **{ATTRIBUTES: "[1]"}).text) == [1]
