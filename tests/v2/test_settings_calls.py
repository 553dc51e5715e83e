"""The logging and trace calls, and what they change."""

import json
import re

import pytest

from harness import Server, error, failure, python_model

TALKER = """
def one(self, request):
    pb.Logger.log_verbose(f"verbose {request.request_id()}")
    pb.Logger.log_warn(f"warning {request.request_id()}")
    return reply(Y=get(request))
"""


@pytest.fixture(scope="module")
def repository(folder):
    python_model(folder, "a", TALKER)
    python_model(folder, "b")
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository) as running:
        yield running


def traces(path):
    records = json.loads(path.read_text())
    for record in records[1::2]:
        times = [item["ns"] for item in record["timestamps"]]
        assert times == sorted(times)
        assert times[0] < times[-1]
    return [(record["model_name"], record["request_id"]) for record in records[::2]]


def test_log_settings_change_the_log(server):
    server.y("a", request_id="one")
    with server.client() as client:
        changed = client.update_log_settings({"log_verbose_level": 2, "log_format": "ISO8601"})
    assert (changed["log_verbose_level"], changed["log_warning"]) == (2, True)
    with server.grpc() as client:
        settings = client.update_log_settings({"log_warning": False}).settings
    assert (settings["log_verbose_level"].uint32_param, settings["log_warning"].bool_param) == (
        2,
        False,
    )
    server.y("a", request_id="two")
    assert re.findall(r"Model `a`: (.*)", server.log) == ["warning one", "verbose two"]
    assert re.search(r"^\d{4}-\S+Z V Model `a`: verbose two", server.log, re.MULTILINE)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("logging", {"log_info": False, "log_format": "json"}, 400, "expected default or ISO8601"),
        ("logging", {"log_error": 0}, 400, "expected true or false"),
        ("logging", {"log_file": "x"}, 501, "cannot be changed"),
        ("logging", {"volume": 1}, 400, "no setting `volume`"),
        ("logging", [], 400, "not a JSON object"),
        (
            "trace/setting",
            {"trace_rate": "5", "trace_level": ["TIMESTAMPS"]},
            400,
            "--trace-config",
        ),
        ("trace/setting", {"trace_level": ["OFF", "TENSORS"]}, 400, "expected OFF alone"),
        ("trace/setting", {"trace_count": "-2"}, 400, "-1 or more"),
        ("trace/setting", {"trace_file": "x"}, 501, "cannot be changed"),
    ],
)
def test_a_change_that_is_rejected_changes_nothing(server, path, body, status, message):
    before = server.get(path)
    assert message in error(server.web.post(f"/v2/{path}", json=body), status)
    assert server.get(path) == before


def test_a_models_trace_settings_override_the_servers(server):
    def rate(client, model=None):
        return client.get_trace_settings(model).settings["trace_rate"].value[0]

    with server.grpc() as client:
        client.update_trace_settings("a", {"trace_rate": "7"})
        client.update_trace_settings(None, {"trace_rate": "9"})
        assert [rate(client, name) for name in ("a", "b", None)] == ["7", "9", "9"]
        client.update_trace_settings("a", {"trace_rate": None})
        server.web.post("/v2/trace/setting", json={"trace_rate": None})
        assert rate(client, "a") == "1000"
        assert "no model `c`" in failure(client.get_trace_settings, "c")


def test_sampled_requests_are_written_to_the_trace_file(repository, tmp_path):
    file = tmp_path / "trace.json"
    flags = [f"triton,file={file}", "rate=2", "count=3", "level=TIMESTAMPS"]
    with Server(repository, *(f"--trace-config={flag}" for flag in flags)) as server:
        server.web.post("/v2/models/b/trace/setting", json={"trace_level": ["OFF"]})
        for n in range(1, 10):
            server.y("a", request_id=str(n))
            server.y("b", request_id=str(n))
        assert traces(file) == [("a", "2"), ("a", "4"), ("a", "6")]
        assert server.get("trace/setting")["trace_count"] == "0"
        changes = {"trace_count": "-1", "trace_rate": "1", "log_frequency": "2"}
        server.web.post("/v2/trace/setting", json=changes)
        for id in "xyz":
            server.y("a", request_id=id)
    numbered = [traces(tmp_path / f"trace.json.{n}") for n in (0, 1)]
    assert numbered == [[("a", "x"), ("a", "y")], [("a", "z")]]
