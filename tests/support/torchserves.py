"""Pack archives with the real archivers, and start `modelport torchserve` and `kserve`."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import httpx
from prometheus_client.parser import text_string_to_metric_families

from harness import Server, refusal, write
from modelport.codecs.grpc_schema import message_class

OPEN = ("--ncs", "--disable-token-auth", "--enable-model-api")
INFERENCE = "org.pytorch.serve.grpc.inference"
MANAGEMENT = "org.pytorch.serve.grpc.management"
PORTS = {
    "inference_address": "http://127.0.0.1:0",
    "management_address": "http://127.0.0.1:0",
    "metrics_address": "http://127.0.0.1:0",
    "grpc_inference_port": 0,
    "grpc_management_port": 0,
}

ECHO = """
def handle(data, context):
    return data and [row.get("data") or row["body"] for row in data]
"""
VERSION = """
def handle(data, context):
    return data and [context.manifest["model"]["modelVersion"]] * len(data)
"""
# A request whose body is a Gate's name waits there. Each gets its worker's pid.
GATED = """
import os, time

def pause(gate):
    open(gate + ".reached", "w").close()
    while not os.path.exists(gate + ".open"):
        time.sleep(0.005)

def handle(data, context):
    if data is None and "gate" in context.model_yaml_config:
        pause(context.model_yaml_config["gate"])
    for row in data or ():
        if row["body"].startswith(b"/"):
            pause(row["body"].decode())
    return data and [os.getpid()] * len(data)
"""


def _pack(module, store, files, options):
    store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            write(Path(scratch, "in", name), content)
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        command = [sys.executable, "-Wignore", "-m", module, f"--export-path={store}", "-f", *flags]
        subprocess.run(command, cwd=Path(scratch, "in"), env={"TMPDIR": scratch}, check=True)


def mar(store, name, source=ECHO, config=None, files=None, saved_as=None, **options):
    """`source` is handler.py, and `config` model-config.yaml. `options` go to the archiver."""
    files = {"handler.py": source, **(files or {})}
    options = {"model_name": name, "version": "1.0", "handler": "handler.py", **options}
    if config is not None:
        files["model-config.yaml"], options["config_file"] = config, "model-config.yaml"
    with tempfile.TemporaryDirectory() as out:
        _pack("model_archiver.model_packaging", Path(out), files, options)
        (made,) = Path(out).iterdir()
        store.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "-rT", made, store / (saved_as or made.name)], check=True)
    return store / (saved_as or made.name)


def war(store, name, spec, source=""):
    options = {"workflow_name": name, "spec_file": "spec.yaml", "handler": "steps.py"}
    files = {"spec.yaml": spec, "steps.py": source}
    _pack("workflow_archiver.workflow_packaging", store, files, options)


def snapshot(*names, **settings):
    entry = {"defaultVersion": True, "minWorkers": 1, "maxWorkers": 1, **settings}
    return json.dumps({"models": {n: {"1.0": {"marName": f"{n}.mar", **entry}} for n in names}})


def properties(**values):
    return "".join(f"{key}={value}\n" for key, value in (PORTS | values).items())


def fault(response, status):
    """The type and the message of an error in TorchServe's form."""
    assert response.status_code == status, response.text
    body = response.json()
    assert body.keys() == {"code", "type", "message"}
    assert body["code"] == status
    return f"{body['type'].removesuffix('Exception')}: {body['message']}"


def command(home, name="torchserve"):
    """It runs in `home`, where it also keeps its pid file."""
    for folder in ("store", "tmp"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    return ["env", "-C", home, f"TMPDIR={home / 'tmp'}", sys.executable, "-m", "modelport", name]


def refused(home, text, *flags, name="torchserve", env=None):
    """The one line that it gives up with, for this config.properties."""
    write(home / "config.properties", text)
    flags = ("--start", "--model-store=store", "--ts-config=config.properties", *flags)
    output = refusal(*flags, env=env, program=command(home, name))
    assert len(output.splitlines()) == 1, output
    return output


class TorchServe(Server):
    """`web` is the client of its inference port, and `admin` that of its management port."""

    def __init__(self, home, *flags, env=None, text=None, **values):
        """`text` is all of config.properties. With False, it is left as it is."""
        self.home, self.store, self.program = home, home / "store", self._program(home)
        if text is not False:
            write(home / "config.properties", text or properties(**values))
        super().__init__("--model-store=store", *flags, env=env)
        url = self.address("management") or self.address("inference") or self.url
        self.admin = httpx.Client(base_url=url, timeout=120, trust_env=False)

    @staticmethod
    def _program(home):
        return [*command(home), "--start", "--foreground"]

    def address(self, name):
        found = re.search(rf"(?:\(|, ){name}: ([^\s,)]+)", self.log.partition("serving on")[2])
        return found and found[1]

    def register(self, url, **given):
        return self.admin.post("/models", params={"url": url, **given})

    def deploy(self, name, source=ECHO, **options):
        """Pack it, and give it one worker."""
        response = self.register(mar(self.store, name, source, **options).name, initial_workers=1)
        assert response.status_code == 200, response.text

    def ask(self, name, body=None, **options):
        return self.web.post(f"/predictions/{name}", content=body, **options)

    def text(self, name, body="x", **options):
        response = self.ask(name, body, **options)
        assert response.status_code == 200, response.text
        return response.text

    def describe(self, name):
        return self.admin.get(f"/models/{name}").raise_for_status().json()[0]

    def scale(self, name, least, **more):
        given = {"min_worker": least, "synchronous": "true", **more}
        return self.admin.put(f"/models/{name}", params=given)

    def pids(self, name):
        return [worker["pid"] for worker in self.describe(name)["workers"]]

    def names(self):
        return [model["modelName"] for model in self.admin.get("/models").json()["models"]]

    def metrics_text(self, query=""):
        return self.web.get(f"{self.address('metrics')}/metrics{query}").text

    def samples(self, name):
        """Each one's labels but the host's, and its value."""
        return [
            ({k: v for k, v in sample.labels.items() if k.lower() != "hostname"}, sample.value)
            for family in text_string_to_metric_families(self.metrics_text())
            for sample in family.samples
            if sample.name in (name, f"{name}_total")
        ]

    def channel(self, port="inference"):
        return grpc.insecure_channel(self.address(f"gRPC {port}"))

    def predictions(self, model, method="Predictions", metadata=(), **inputs):
        with self.channel() as channel:
            return predictions(channel, model, method, metadata, **inputs)

    def manage(self, method, metadata=(), **fields):
        request = message_class(f"{MANAGEMENT}.{method}Request")(**fields).SerializeToString()
        with self.channel("management") as channel:
            call = channel.unary_unary(f"/{MANAGEMENT}.ManagementAPIsService/{method}")
            reply = call(request, timeout=60, metadata=metadata)
        return message_class(f"{MANAGEMENT}.ManagementResponse").FromString(reply).msg

    def __exit__(self, *_):
        self.admin.close()
        super().__exit__()


class KServe(TorchServe):
    """`web` is the client of KServe's port, and `admin` that of TorchServe's own."""

    def __init__(self, home, *flags, env=None, **options):
        env = {"MODELPORT_HOST": "127.0.0.1", **(env or {})}
        super().__init__(home, "--http_port=0", "--grpc_port=0", *flags, env=env, **options)

    @staticmethod
    def _program(home):
        return [*command(home, "kserve"), "torchserve", "--start", "--ts-config=config.properties"]


def prediction_request(model, sequence_id=None, **inputs):
    name, _, version = model.partition("/")
    kind = message_class(f"{INFERENCE}.PredictionsRequest")
    request = kind(model_name=name, model_version=version, input=inputs, sequence_id=sequence_id)
    return request.SerializeToString()


def prediction_response(data):
    return message_class(f"{INFERENCE}.PredictionResponse").FromString(data)


def predictions(channel, model, method="Predictions", metadata=(), **inputs):
    """The content of each message of the response."""
    call = channel.unary_stream(f"/{INFERENCE}.InferenceAPIsService/{method}")
    replies = call(prediction_request(model, **inputs), timeout=60, metadata=metadata)
    return [prediction_response(reply).prediction for reply in replies]
