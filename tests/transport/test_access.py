"""Who may do what: addresses, keys and restricted areas."""

import subprocess

import pytest
import tritonclient.grpc as triton

from harness import SERVE, Server, error, failure, free_port, python_model

EXPLICIT = ["--model-control-mode=explicit", "--load-model=m"]
EVERYWHERE = "--http-address=0.0.0.0"
KEYS = {"MODELPORT_API_KEYS": "first, second"}
BEARER = {"authorization": "Bearer second"}
CHANGES = ["repository/models/m/load", "repository/models/x/unload", "logging", "trace/setting"]


@pytest.fixture(scope="module")
def model(folder):
    return python_model(folder, "m", "def one(self, request): return info(params(request))")


def test_the_banner_says_how_to_open_a_loopback_server(model):
    with Server(model) as server:
        assert "--http-address 0.0.0.0" in server.log


def test_beyond_loopback_management_is_off_and_the_error_names_the_ways_in(model):
    with Server(model, EVERYWHERE, *EXPLICIT) as server, server.grpc() as client:
        messages = [error(server.web.post(f"/v2/{path}"), 403) for path in CHANGES]
        messages += [
            failure(client.load_model, "m"),
            failure(client.unload_model, "m"),
            failure(client.update_log_settings, {"log_info": False}),
            failure(client.update_trace_settings, None, {"trace_rate": "5"}),
        ]
        assert all(
            "--allow-remote-management" in text and "MODELPORT_API_KEYS" in text
            for text in messages
        )
        assert all(text.startswith("PERMISSION_DENIED") for text in messages[4:])
        sneaky = server.web.request("GET", "/v2/logging", json={"log_info": False})
        assert sneaky.json()["log_info"]
        assert client.get_log_settings().settings["log_info"].bool_param
        assert (server.index("m"), server.info("m")) == ({"1": "READY"}, {})
        assert "--allow-remote-management" in server.log


def test_each_port_goes_by_its_own_address(model):
    with Server(model, "--grpc-address=0.0.0.0", *EXPLICIT) as server, server.grpc() as client:
        server.load("m")
        assert failure(client.load_model, "m").startswith("PERMISSION_DENIED")


def test_the_switch_opens_management_but_not_to_a_web_page(model):
    with Server(model, EVERYWHERE, "--allow-remote-management=true", *EXPLICIT) as server:
        assert [server.web.post(f"/v2/{path}").status_code for path in CHANGES] == [200] * 4
        with server.grpc() as client:
            client.load_model("m")
        page = server.web.post("/v2/repository/models/m/unload", headers={"Origin": "null"})
        assert "A web page" in error(page, 403)


def test_with_keys_all_but_health_needs_one(model):
    with Server(model, EVERYWHERE, *EXPLICIT, env=KEYS) as server, server.grpc() as client:
        for path in ("health/live", "health/ready", "models/m/ready"):
            assert server.web.get(f"/v2/{path}").status_code == 200
        for headers in ({}, {"authorization": "Bearer third"}, {"authorization": "Bearer"}):
            for path in (*CHANGES, "models/m/infer", "repository/index"):
                assert "Bearer KEY" in error(server.web.post(f"/v2/{path}", headers=headers), 401)
        assert server.web.post(f"/v2/{CHANGES[0]}", headers=BEARER).status_code == 200
        client.load_model("m", headers=BEARER)
        assert server.y("m", headers=BEARER) == [b"{}"]
        assert "second" not in server.log


def test_tritons_restricted_areas_count_as_a_key(model):
    flags = [
        f"--{flag}=model-repository,statistics:Admin=s=3"
        for flag in ("http-restricted-api", "grpc-restricted-protocol")
    ]
    with Server(model, EVERYWHERE, *EXPLICIT, *flags) as server, server.grpc() as client:
        assert "expecting header 'Admin'" in error(server.web.get("/v2/models/stats"), 403)
        assert failure(client.load_model, "m", headers={"admin": "s=3"}).startswith("UNAVAILABLE")
        assert server.web.post(f"/v2/{CHANGES[0]}", headers={"admin": "s=3"}).status_code == 200
        client.load_model("m", headers={"triton-grpc-protocol-admin": "s=3"})
        assert server.info("m") == {}


def test_headers_that_match_become_parameters_in_the_clients_own_case(model):
    with Server(model, "--http-header-forward-pattern=^x-|priority") as server:
        server.web.headers.update({"X-User": "Ada", "priority": "u=1", "Other": "no"})
        assert server.info("m", a=1) == {"a": 1, "X-User": "Ada"}
        assert "Ada" in server.generate("m", X=1).json()["Y"]
    with Server(model, "--http-header-forward-pattern=(?-i)^x-") as server:
        server.web.headers.update({"X-User": "Ada", "x-team": "red"})
        assert server.info("m") == {"x-team": "red"}


def test_grpc_alone(model):
    port = free_port()
    command = [*SERVE, model, "--allow-http=false", f"--grpc-port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"serving on gRPC: 127.0.0.1:{port}" in process.stdout.readline()
            with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
                assert client.is_server_ready()
        finally:
            process.terminate()
    assert process.returncode == 0
