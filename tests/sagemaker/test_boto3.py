"""The runtime API, through the real boto3, on a plain `modelport serve`."""

import json
import shutil

import pytest
from botocore.exceptions import ClientError, EventStreamError

from endpoints import ATTRIBUTES, CSV, JSON, runtime, script
from harness import COUNT, DECOUPLED, ROOT, python_model, tensor, times

SCRIPT = f"""
import os, time

def model_fn(path):
    return os.path.basename(path)

def pieces(words):
    for word in words:
        if word.startswith("/"):
            while not os.path.exists(word + ".open"):
                time.sleep(0.005)
        yield b"x" * (40 << 20) if word == "large" else str(10 // len(word.strip("0"))) + word

def transform_fn(model, body, kind, accept, context):
    headers = context.get_all_request_header(0)
    context.set_response_header(0, "{ATTRIBUTES}", "saw " + headers.get("{ATTRIBUTES}", ""))
    context.set_response_header(0, "X-Private", "1")
    names = sorted(map(str.lower, headers))
    return pieces(body.split()) if kind == "text/csv" else [model, accept, names]
"""


@pytest.fixture(scope="module")
def client(folder, door):
    repository = folder / door.__name__
    for name in ("north", "south"):
        script(repository / name, SCRIPT)
    python_model(repository, "double", times(2))
    python_model(repository, "count", COUNT, DECOUPLED)
    shutil.copytree(ROOT / "examples/models/iris", repository / "iris")
    with door(repository) as server:
        yield runtime(server)


def whole(client, name, body="1", kind=JSON, **more):
    return client.invoke_endpoint(EndpointName=name, Body=body, ContentType=kind, **more)


def parts(client, name, body, kind=CSV, **more):
    call = client.invoke_endpoint_with_response_stream
    response = call(EndpointName=name, Body=body, ContentType=kind, **more)
    return response, (event["PayloadPart"]["Bytes"] for event in response["Body"])


def test_only_the_headers_that_aws_passes_get_through(client):
    response = whole(client, "north", Accept="a/b+json", CustomAttributes="k=1", InferenceId="7")
    own = ["x-amzn-sagemaker-custom-attributes", "x-amzn-sagemaker-inference-id"]
    assert json.load(response["Body"]) == ["north", "a/b+json", ["accept", "content-type", *own]]
    assert (response["ContentType"], response["CustomAttributes"]) == ("a/b+json", "saw k=1")
    assert response["InvokedProductionVariant"] == "AllTraffic"
    assert response["ResponseMetadata"]["RequestId"]
    assert "x-private" not in response["ResponseMetadata"]["HTTPHeaders"]


@pytest.mark.parametrize(
    "choice",
    [
        {"TargetModel": "south"},
        {"TargetModel": "south.tar.gz"},
        {"InferenceComponentName": "south"},
    ],
)
def test_a_target_or_a_component_chooses_the_model(client, choice):
    assert json.load(whole(client, "production", **choice)["Body"])[0] == "south"


def test_tensor_models_take_v2_and_csv(client):
    request = json.dumps({"inputs": [tensor("X", "INT32", [4])]})
    assert json.load(whole(client, "double", request)["Body"])["outputs"][0]["data"] == [8]
    scores = json.load(whole(client, "iris", "5.1,3.5,1.4,0.2", CSV)["Body"])
    assert scores[0][0] == max(scores[0])


@pytest.mark.parametrize("choice", [{}, {"TargetModel": "nowhere.tar.gz"}])
def test_an_unknown_model_is_a_validation_error(client, choice):
    with pytest.raises(client.exceptions.ValidationError, match="nowhere"):
        whole(client, "north" if choice else "nowhere", **choice)


@pytest.mark.parametrize("call", [whole, parts])
@pytest.mark.parametrize(
    ("name", "body", "status", "message"),
    [("north", "0", 500, "ZeroDivisionError"), ("iris", "1,2", 400, "expected [-1, 4]")],
)
def test_the_models_failure_is_a_model_error(client, call, name, body, status, message):
    with pytest.raises(
        client.exceptions.ModelError, match=f"error \\({status}\\) from primary"
    ) as caught:
        call(client, name, body, CSV)
    assert caught.value.response["OriginalStatusCode"] == status
    assert message in caught.value.response["OriginalMessage"]


def test_a_stream_comes_part_by_part(client, gate):
    response, got = parts(client, "north", f"ab {gate.name}", Accept="a/b", CustomAttributes="k")
    assert (response["ContentType"], response["CustomAttributes"]) == ("a/b", "saw k")
    assert next(got) == b"5ab"
    gate.open()
    assert list(got) == [f"0{gate.name}".encode()]


def test_a_failure_in_mid_stream_is_raised_whichever_way_it_is_read(client):
    _, got = parts(client, "north", "a 0")
    assert next(got) == b"10a"
    with pytest.raises(EventStreamError, match="ZeroDivisionError") as caught:
        next(got)
    assert caught.value.response["Error"]["Code"] == "ModelStreamError"
    with pytest.raises(ClientError, match="ModelError"):
        whole(client, "north", "a 0", CSV)


def test_either_call_works_on_either_kind_of_model(client):
    assert whole(client, "north", "a " * 40, CSV)["Body"].read() == b"10a" * 40
    assert b"".join(parts(client, "double", "1,2", Accept=CSV)[1]) == b"2\n4\n"
    assert sum(map(len, parts(client, "north", "large")[1])) == 40 << 20
    events = b"".join(parts(client, "count", '{"X": 20}', JSON)[1]).split(b"\n\n")[:-1]
    assert [json.loads(event[5:])["Y"] for event in events] == list(range(20))
