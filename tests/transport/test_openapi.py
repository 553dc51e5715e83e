"""GET /openapi.json."""

import jsonschema
from openapi_spec_validator import validate

from endpoints import MultiModel
from gateways import Gateway
from harness import Server, python_model, tensor

LOAD, STATUS = "/v2/repository/models/{name}/load", "/v2/systemsharedmemory/status"


def document(server, **options):
    found = server.web.get("/openapi.json", **options).json()
    validate(found)
    return found


def holds(found, content, value):
    schema = content["content"]["application/json"]["schema"]
    jsonschema.validate(value, schema | {"components": found["components"]})


def test_it_describes_what_the_server_does(tmp_path, door):
    with door(python_model(tmp_path, "m")) as server:
        found = document(server)
        assert not {LOAD, STATUS} & found["paths"].keys()
        assert {"/v1/chat/completions", "/v1/models/{name}:predict", "/predictions/{name}"} < {
            *found["paths"]
        }
        bodies = {"infer": {"inputs": [tensor("X", "INT32", [1])]}, "predict": {"instances": [1]}}
        for path, methods in found["paths"].items():
            for method, operation in methods.items():
                body = next((body for end, body in bodies.items() if path.endswith(end)), None)
                answer = server.web.request(
                    method, path.format(name="m", version=1, rest="m"), json=body
                )
                assert answer.status_code not in (404, 405), path
                described = operation["responses"]["200" if answer.is_success else "default"]
                if "application/json" in described.get("content", ()):
                    holds(found, described, answer.json())
                if body:
                    holds(found, operation["requestBody"], body)
                    assert answer.is_success


def test_it_follows_the_flags_and_the_keys(tmp_path):
    flags = ("--model-control-mode=explicit", "--allow-client-shm=true")
    with Server(python_model(tmp_path, "m"), *flags, env={"MODELPORT_API_KEYS": "k"}) as server:
        paths = document(server, headers={"Authorization": "Bearer k"})["paths"]
    assert paths[LOAD]["post"]["security"] == paths[STATUS]["get"]["security"] == [{"key": []}]
    assert "security" not in paths["/ping"]["get"]


def test_other_commands_have_their_own(tmp_path, upstream):
    with MultiModel(tmp_path) as server:
        paths = document(server)["paths"]
    assert (paths["/models/{name}"].keys(), "/v2" in paths) == ({"get", "delete"}, False)
    with Gateway(tmp_path, upstream, upstream.route("m")) as gateway:
        assert {"/v1/embeddings", "/check_health"} < document(gateway)["paths"].keys()
