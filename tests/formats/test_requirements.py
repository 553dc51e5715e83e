"""code/requirements.txt, installed by the real pip from wheels and an index that the tests make."""

import base64
import importlib.metadata
import importlib.util
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from endpoints import Endpoint, MultiModel, answer, refused, script, wheel
from harness import error, write

pytestmark = pytest.mark.slow

REPORT = """
import subprocess, numpy, tqdm

def model_fn(path):
    return 1

def transform_fn(*_):
    said = subprocess.run(["tqdm"], capture_output=True, text=True, check=True).stdout
    return [tqdm.VERSION, said, numpy.__file__]
"""
MAIN = "def main(): print('ran', end='')"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "never"))
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))


def test_each_model_gets_its_own_versions_and_the_server_keeps_its(tmp_path):
    ours = importlib.util.find_spec("tqdm").origin
    lines = {"a": "lib/{}", "b": "# pinned\r\n-f /opt/ml/model/code/lib\r\ntqdm==2\r\nnumpy\r\n"}
    with MultiModel(tmp_path) as server:
        for version, (name, line) in enumerate(lines.items(), 1):
            code = script(server.folder(name), REPORT) / "code"
            made = wheel(code / "lib", "tqdm", version, MAIN, needs=["numpy"])
            write(code / "requirements.txt", line.format(made.name).encode("utf-8-sig"))
            server.must_add(name)
        numpy = importlib.util.find_spec("numpy").origin
        assert [answer(server.ask(name, "")) for name in lines] == [
            [n, "ran", numpy] for n in (1, 2)
        ]

        server.delete("a")
        server.must_add("a")
        assert server.log.count("Installing") == 2
        server.delete("a")
        wheel(server.folder("a") / "code/lib", "tqdm", 1, MAIN.replace("ran", "new"))
        server.must_add("a")
        assert answer(server.ask("a", ""))[1] == "new"
    assert importlib.util.find_spec("tqdm").origin == ours
    assert importlib.metadata.version("tqdm") not in "12"
    assert not (tmp_path / "never").exists()


def test_a_bare_model_may_have_requirements_too(tmp_path):
    source = "import tqdm\nclass Model:\n    def predict(self, x: int): return x * tqdm.VERSION"
    write(tmp_path / "model/model.py", source)
    write(tmp_path / "model/code/requirements.txt", str(wheel(tmp_path, "tqdm", 4)))
    with Endpoint(tmp_path) as server:
        assert answer(server.invoke([2])) == [8]


def test_what_cannot_be_installed_is_named_and_leaves_nothing(tmp_path):
    with MultiModel(tmp_path) as server:
        write(script(server.folder("m"), REPORT) / "code/requirements.txt", "no-such-thing==9")
        assert "No matching distribution found for no-such-thing" in error(server.add("m"))
    assert not list((tmp_path / "cache/v2").iterdir())


class Index(SimpleHTTPRequestHandler):
    """CodeArtifact's two calls, and its package index, which wants the token."""

    def do_POST(self):
        self.send_json({"authorizationToken": "to/ken"})

    def do_GET(self):
        if self.path.startswith("/v1/repository/endpoint"):
            self.send_json({"repositoryEndpoint": f"http://{self.headers['Host']}/pypi/team/"})
        elif self.headers["Authorization"] == f"Basic {base64.b64encode(b'aws:to/ken').decode()}":
            super().do_GET()
        else:
            self.send_error(401)

    def send_json(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


def test_a_private_index_in_codeartifact(tmp_path, monkeypatch):
    wheel(tmp_path / "pypi/team/simple/tqdm", "tqdm", 3, MAIN)
    write(script(tmp_path / "model", REPORT) / "code/requirements.txt", "tqdm==3")
    for name in ("PIP_NO_INDEX", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"):
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Index, directory=tmp_path)) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        given = {
            "PIP_CONFIG_FILE": "/dev/null",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{index.server_port}",
        }
        assert "expected arn:" in refused(tmp_path, CA_REPOSITORY_ARN="team", **given)
        arn = "arn:aws:codeartifact:us-east-1:123456789012:repository/domain/team"
        with Endpoint(tmp_path, CA_REPOSITORY_ARN=arn, **given) as server:
            assert answer(server.invoke(""))[0] == 3
            assert "ken" not in server.log
        index.shutdown()
