"""One model that does as it is told, and one way to ask it on every dialect."""

import json
import textwrap
from typing import NamedTuple

import grpc
import pytest
from botocore.exceptions import ClientError
from tritonclient.grpc import service_pb2

from endpoints import TARGET, runtime
from harness import declare, python_model, tensor, write
from torchserves import INFERENCE, prediction_request, prediction_response

# The response is the text, the worker's pid and the size of the batch.
OBEY = """
import os, time

HOARD, BROKEN = [], []

def obey(text, rows=1):
    word, _, rest = text.partition(" ")
    if BROKEN or word == "raise":
        raise RuntimeError("the connection is closed" if BROKEN else "poison")
    if word == "crash":
        os._exit(1)
    if word in ("hang", "sleep"):
        time.sleep(float(rest or 600))
    if word == "break":
        BROKEN.append(1)
    if word == "cuda":
        raise RuntimeError("CUDA error: device-side assert triggered")
    if word == "leak":
        HOARD.append(b"x" * (16 << 20))
    if word == "print":
        print("x" * int(rest), flush=True)
    if word == "mark":
        open(rest, "a").write(".")
    if word == "gate":
        open(rest + ".reached", "w").close()
        while not os.path.exists(rest + ".open"):
            time.sleep(0.005)
    return f"<{text}|{os.getpid()}|{rows}>"
"""
TRITON = """
def execute(self, requests):
    texts = [obey(get(request).item().decode(), len(requests)) for request in requests]
    return [reply(Y=np.array([[text]], object)) for text in texts]
"""
CHAT = """
class Model:
    def predict(self, messages: list[dict]) -> str:
        return obey(messages[-1]["content"])
"""
HANDLER = (
    OBEY
    + """
def handle(data, context):
    bodies = [row.get("data") or row["body"] for row in data or ()]
    return [obey(body if isinstance(body, str) else body.decode()) for body in bodies]
"""
)
TEXTS = declare("input", "X", "STRING", "[1]") + declare("output", "Y", "STRING", "[1]")
STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.INTERNAL: 500,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}


def probe(repository, name, extra="", more="", version=1, **parameters):
    """Write NAME, which is batched, and NAME-chat for OpenAI's routes. `more` are methods."""
    own = "".join(
        f'parameters {{ key: "modelport_{key}" value {{ string_value: "{value}" }} }}\n'
        for key, value in parameters.items()
    )
    config = f"max_batch_size: 8 dynamic_batching {{}} {extra}\n{own}"
    model = python_model(repository, name, TRITON + textwrap.dedent(more), config, TEXTS, [version])
    source = model / str(version) / "model.py"
    source.write_text(OBEY + source.read_text())
    write(repository / f"{name}-chat.py", OBEY + CHAT)
    return model


def paths(repository):
    return [*sorted(repository.glob("*-chat.py")), *sorted(repository.glob("*/"))]


class Outcome(NamedTuple):
    status: int  # gRPC's is given as HTTP's
    text: str
    retry_after: str | None = None

    def fields(self):
        assert self.status == 200, self
        return self.text.partition("<")[2].rpartition(">")[0].split("|")

    @property
    def echo(self):
        return self.fields()[0]

    @property
    def pid(self):
        return int(self.fields()[1])

    @property
    def rows(self):
        return int(self.fields()[2])

    def fails(self, status):
        assert self.status == status, self
        return self.text


def over_http(server, path, seconds, headers=None, **body):
    timeout = {"x-request-timeout-seconds": str(seconds)} if seconds else {}
    response = server.web.post(path, headers=timeout | (headers or {}), **body)
    return Outcome(response.status_code, response.text, response.headers.get("Retry-After"))


def over_grpc(address, method, request, seconds, read):
    with grpc.insecure_channel(address) as channel:
        call = channel.unary_stream(method)(request, timeout=seconds or 60)
        try:
            return read(next(call))
        except grpc.RpcError as error:
            after = dict(error.trailing_metadata() or ()).get("retry-after")
            return Outcome(STATUSES[error.code()], error.details(), after)


def v2_http(server, name, text, seconds=0):
    body = {"inputs": [tensor("X", "BYTES", [[text]])]}
    return over_http(server, f"/v2/models/{name}/infer", seconds, json=body)


def generate(server, name, text, seconds=0):
    return over_http(server, f"/v2/models/{name}/generate", seconds, json={"X": text})


def infer_request(name, text):
    given = {"name": "X", "datatype": "BYTES", "shape": [1, 1]}
    given["contents"] = {"bytes_contents": [text.encode()]}
    return service_pb2.ModelInferRequest(model_name=name, inputs=[given]).SerializeToString()


def v2_grpc(server, name, text, seconds=0):
    def read(reply):
        data = service_pb2.ModelInferResponse.FromString(reply).raw_output_contents[0]
        return Outcome(200, data[4:].decode())

    method = "/inference.GRPCInferenceService/ModelInfer"
    return over_grpc(server.grpc_address, method, infer_request(name, text), seconds, read)


def kserve_v1(server, name, text, seconds=0):
    return over_http(server, f"/v1/models/{name}:predict", seconds, json={"instances": [[text]]})


def sagemaker(server, name, text, seconds=0):
    return over_http(server, "/invocations", seconds, {TARGET: name}, json=[[text]])


def boto3(server, name, text, seconds=0):
    """As on AWS, the container's own status comes inside a ModelError."""
    if not hasattr(server, "boto3"):
        server.boto3 = runtime(server)
    client = runtime(server) if seconds else server.boto3
    if seconds:
        client.meta.events.register(
            "before-sign",
            lambda request, **_: request.headers.add_header(
                "x-request-timeout-seconds", str(seconds)
            ),
        )
    call = {"EndpointName": name, "ContentType": "application/json", "Body": json.dumps([[text]])}
    try:
        return Outcome(200, client.invoke_endpoint(**call)["Body"].read().decode())
    except ClientError as error:
        reply = error.response
        after = reply["ResponseMetadata"]["HTTPHeaders"].get("retry-after")
        status = reply.get("OriginalStatusCode", reply["ResponseMetadata"]["HTTPStatusCode"])
        return Outcome(status, reply.get("OriginalMessage", str(error)), after)


def torchserve_http(server, name, text, seconds=0):
    return over_http(server, f"/predictions/{name}", seconds, json=[[text]])


def predictions(address, name, data, seconds=0):
    def read(reply):
        return Outcome(200, prediction_response(reply).prediction.decode())

    method = f"/{INFERENCE}.InferenceAPIsService/Predictions"
    return over_grpc(address, method, prediction_request(name, data=data.encode()), seconds, read)


def torchserve_grpc(server, name, text, seconds=0):
    return predictions(server.grpc_address, name, json.dumps([[text]]), seconds)


def openai(server, name, text, seconds=0):
    body = {"model": f"{name}-chat", "messages": [{"role": "user", "content": text}]}
    return over_http(server, "/v1/chat/completions", seconds, json=body)


def raised(ask, message="poison"):
    """What the client is told of the model's RuntimeError. A plain class's message is withheld."""
    return "it raised RuntimeError; the log" if ask is openai else f"RuntimeError: {message}"


def target(ask, name):
    """The model that responds to a request for `name`."""
    return f"{name}-chat" if ask is openai else name


BATCHED = (
    v2_http,
    generate,
    v2_grpc,
    kserve_v1,
    sagemaker,
    boto3,
    torchserve_http,
    torchserve_grpc,
)
ALL = (*BATCHED, openai)
on_every_dialect = pytest.mark.parametrize("ask", ALL)
