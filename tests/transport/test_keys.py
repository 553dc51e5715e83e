"""Keys as operators give them, their rights, boto3's signatures, and web pages on loopback."""

import hashlib
import re

import boto3
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from endpoints import JSON
from harness import Server, error, failure, one_line, python_model, times, write
from torchserves import OPEN, TorchServe, fault, mar

HASHED = "sha256:" + hashlib.sha256(b"hidden").hexdigest()
FILE = (
    f"# who may call\r\ninference:runner\t# the app\r\n\r\n Management: admin\r\nboth#1\r\n{HASHED}"
)
UNLOAD = "/v2/repository/models/x/unload"
EXPLICIT = ("--model-control-mode=explicit", "--load-model=*")


@pytest.fixture(scope="module")
def model(folder):
    return python_model(folder, "m", times(2))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    file = write(tmp_path_factory.mktemp("keys") / "keys.txt", FILE.encode("utf-8-sig"))
    env = {"MODELPORT_API_KEYS_FILE": str(file), "MODELPORT_API_KEYS": "listed"}
    body = "def one(self, request): return info(dict(os.environ))"
    with Server(model, python_model(model.parent, "env", body), *EXPLICIT, env=env) as running:
        yield running
        assert not re.search("runner|admin|both#1|listed", running.log)


def runtime(server, secret, **options):
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    keys = {"aws_access_key_id": "anything", "aws_secret_access_key": secret, **options}
    return boto3.client("sagemaker-runtime", endpoint_url=server.url, config=config, **keys)


@pytest.mark.parametrize(
    ("key", "statuses"),
    [
        ("runner", [200, 403]),
        ("admin", [403, 200]),
        *((key, [200, 200]) for key in ("both#1", "hidden", "listed")),
        *((key, [401, 401]) for key in ("both", "inference:runner", HASHED, "the app")),
    ],
)
def test_each_key_has_its_rights(server, key, statuses):
    headers = {"authorization": f"Bearer {key}"}
    asked = [("/v2/models/m/generate", {"X": 1}), (UNLOAD, {})]
    responses = [server.web.post(path, json=body, headers=headers) for path, body in asked]
    assert [response.status_code for response in responses] == statuses
    if statuses[0] == 403:
        assert "the right to inference" in failure(server.call, "m", headers=headers)


def test_a_model_does_not_inherit_the_keys(server):
    headers = {"authorization": "Bearer runner"}
    assert b"listed" not in server.y("env", headers=headers)[0]


@pytest.mark.parametrize("options", [{}, {"aws_session_token": "t", "region_name": "eu-west-3"}])
def test_boto3_signs_with_the_key(model, door, options):
    call = {"EndpointName": "m", "ContentType": JSON, "Body": "[4]", "CustomAttributes": "a  b"}
    with door(model, env={"MODELPORT_API_KEYS": "inference:runner,management:admin"}) as server:
        client = runtime(server, "runner", **options)
        assert client.invoke_endpoint(**call)["Body"].read() == b"[8]"
        (event,) = client.invoke_endpoint_with_response_stream(**call)["Body"]
        assert event["PayloadPart"]["Bytes"] == b"[8]"
        for secret, expected in (("wrong", "secret access key"), ("admin", "right to inference")):
            with pytest.raises(ClientError, match=f"AccessDeniedException.*{expected}"):
                runtime(server, secret, **options).invoke_endpoint(**call)


def signed(server, path, body, secret="runner", moment=None):
    request = AWSRequest("POST", server.url + path, {"Content-Type": JSON}, body)
    auth = SigV4Auth(Credentials("id", secret), "sagemaker", "us-east-1")
    auth.add_auth(request)
    if moment:
        request.context["timestamp"] = moment
        auth._modify_request_before_signing(request)
        text = auth.string_to_sign(request, auth.canonical_request(request))
        auth._inject_signature_to_request(request, auth.signature(text, request))
    return dict(request.headers)


def test_a_signature_is_good_for_one_request_for_a_while(server):
    def post(headers, path="/endpoints/m/invocations?b=1&a=%20", body=b"[4]"):
        return server.web.post(path, content=body, headers=headers)

    good = ("/endpoints/m/invocations?b=1&a=%20", b"[4]")
    headers = signed(server, *good)
    assert post(headers).json() == [8]
    for changed in (
        post(headers, body=b"[5]"),
        post(headers, path="/endpoints/env/invocations?b=1&a=%20"),
        post(headers | {"Content-Type": "text/csv"}),
        post(signed(server, *good, secret="")),
        post(signed(server, *good, secret=HASHED)),
    ):
        assert "does not match" in error(changed, 403)
    assert "15 minutes" in error(post(signed(server, *good, moment="20200101T000000Z")), 403)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("# none yet\n", "holds no key"),
        ('a\n"s3cret"\n', "keys:2: the key has a space, a quote"),
        ("inference:\n", "keys:1: the key is empty"),
        ("sha256:s3cret\n", "expected 64 hex digits"),
    ],
)
def test_a_key_file_that_is_unusable_stops_the_server(model, tmp_path, text, message):
    if text is not None:
        write(tmp_path / "keys", text)
    line = one_line(model, env={"MODELPORT_API_KEYS_FILE": str(tmp_path / "keys")})
    assert (message in line, "s3cret" in line) == (True, False)


@pytest.fixture(scope="module")
def keyless(model):
    with Server(model, *EXPLICIT) as running:
        yield running


@pytest.mark.parametrize(
    ("host", "origin", "allowed"),
    [
        ("localhost:8000", None, True),
        ("[::1]:8000", None, True),
        ("localhost:8000", "http://localhost:8000", True),
        ("localhost:8000", "http://localhost:3000", False),
        ("localhost:8000", "https://pages.example", False),
        ("localhost:8000", "null", False),
        ("pages.example:8000", None, False),
        ("pages.example:8000", "http://pages.example:8000", False),
        ("localhost.pages.example", None, False),
    ],
)
def test_a_page_on_another_origin_cannot_manage_a_loopback_server(keyless, host, origin, allowed):
    headers = {"Host": host, **({"Origin": origin} if origin else {})}
    for path in (UNLOAD, "/v2/logging"):
        assert keyless.web.post(path, headers=headers).status_code == (200 if allowed else 403)
    assert keyless.web.post("/v2/models/m/generate", json={"X": 1}, headers=headers).is_success


def test_torchserves_management_has_the_same_guards(tmp_path):
    mar(tmp_path / "store", "m")
    with TorchServe(tmp_path, *OPEN, "--models=m.mar") as server:
        for headers in ({"Origin": "https://pages.example"}, {"Host": "pages.example"}):
            fault(server.admin.delete("/models/m", headers=headers), 403)
            fault(server.admin.post("/models?url=m.mar", headers=headers), 403)
        assert server.names() == ["m"]
    everywhere = {"management_address": "http://0.0.0.0:0"}
    with TorchServe(tmp_path, *OPEN, **everywhere) as server:
        server.admin.base_url = server.admin.base_url.copy_with(host="127.0.0.1")
        assert "--allow-remote-management" in fault(server.register("m.mar"), 403)
    with TorchServe(tmp_path, *OPEN, "--allow-remote-management", **everywhere) as server:
        server.admin.base_url = server.admin.base_url.copy_with(host="127.0.0.1")
        assert server.register("m.mar").status_code == 200
