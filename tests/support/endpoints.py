"""Start SageMaker endpoints on loopback, and call them as the platform and boto3 do."""

import io
import json
import sys
import tarfile
import textwrap
import zipfile

import boto3
import numpy as np
from botocore.config import Config

from harness import Server, refusal, write

JSON, CSV, NPY, NPZ = "application/json", "text/csv", "application/x-npy", "application/x-npz"
ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
TARGET = "X-Amzn-SageMaker-Target-Model"
COMMAND = [sys.executable, "-m", "modelport", "sagemaker", "serve"]
DOUBLER = """
def model_fn(model_dir):
    return 2

def predict_fn(data, model):
    return (data.toarray() if hasattr(data, "toarray") else data) * model
"""


def variables(root, more):
    return {
        "MODELPORT_ML_ROOT": str(root),
        "MODELPORT_HOST": "127.0.0.1",
        "SAGEMAKER_BIND_TO_PORT": "0",
        "SAGEMAKER_MODEL_SERVER_WORKERS": "1",
        **{name: str(value) for name, value in more.items()},
    }


def script(folder, source, name="inference.py"):
    write(folder / "code" / name, source)
    return folder


def pack(path, members):
    """A .tar.gz of text or bytes by name, or of a folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        if not isinstance(members, dict):
            archive.add(members, ".")
            return path
        for name, content in members.items():
            data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def wheel(folder, module, version, source="", needs=()):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{module}-{version}-py3-none-any.whl", f"{module}-{version}.dist-info"
    about = [f"Metadata-Version: 2.1\nName: {module}\nVersion: {version}"]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{module}.py", f"VERSION = {version}\n{source}")
        archive.writestr(
            f"{info}/METADATA", "\n".join([*about, *(f"Requires-Dist: {n}" for n in needs)])
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(
            f"{info}/entry_points.txt", f"[console_scripts]\n{module} = {module}:main\n"
        )
        archive.writestr(f"{info}/RECORD", "")
    return path


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def invoke(server, body, kind=JSON, accept=None, path="/invocations", **headers):
    content = body if isinstance(body, str | bytes) else json.dumps(body)
    sent = {**({"Content-Type": kind} if kind else {}), **({"Accept": accept} if accept else {})}
    return server.web.post(path, content=content, headers=sent | headers)


def answer(response):
    assert response.status_code == 200, response.text
    return response.json()


def runtime(server):
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    return boto3.client("sagemaker-runtime", endpoint_url=server.url, config=config)


def refused(root, *arguments, **more):
    return refusal(*arguments, env=variables(root, more), program=COMMAND)


class Endpoint(Server):
    program = COMMAND
    port_flag = "--sagemaker-port"

    def __init__(self, root, *arguments, port=None, **more):
        self.root = root
        super().__init__(*arguments, env=variables(root, more), port=port)

    invoke = invoke


class MultiModel(Endpoint):
    def __init__(self, root, *arguments, **more):
        (root / "models").mkdir(parents=True, exist_ok=True)
        super().__init__(root, *arguments, SAGEMAKER_MULTI_MODEL="true", **more)

    def folder(self, name):
        path = self.root / "models" / name / "model"
        path.mkdir(parents=True, exist_ok=True)
        return path

    def add(self, name, url=None, **headers):
        body = {"model_name": name, "url": str(url or self.folder(name))}
        return self.web.post("/models", json=body, headers=headers)

    def must_add(self, *names):
        for name in names:
            answer(self.add(name))

    def ask(self, name, body, kind=JSON, accept=None, **headers):
        return invoke(self, body, kind, accept, f"/models/{name}/invoke", **headers)

    def delete(self, name):
        return self.web.delete(f"/models/{name}")
