"""Models at s3://, https:// and hf:// addresses, and their cache."""

import contextlib
import fcntl
import os
import pty
import shutil
import ssl
import struct
import subprocess
import tarfile
import termios
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import trustme

from buckets import Bucket
from endpoints import DOUBLER, Endpoint, pack, refused
from harness import ROOT, SERVE, Server, ensemble, one_line, python_model, times, wait_for, write

IRIS = ROOT / "examples/models/iris/1/model.onnx"
FLOWER = {"measurements": np.array([[5, 3, 1, 0]], np.float32)}
POLL = ["--model-control-mode=poll", "--repository-poll-secs=0.1"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/v2"


@pytest.fixture
def models(tmp_path):
    repository = tmp_path / "site/models"
    write(python_model(repository, "double", times(2)) / "größe ß.bin", bytes(3_000_000))
    ensemble(repository, "graph", "double X=X > Y=a", "double X=a > Y=Y")
    shutil.copy(IRIS, tmp_path / "site/iris.onnx")
    return repository


@pytest.fixture
def bucket(moto, models):
    made = Bucket(moto, os.urandom(8).hex())
    made.upload(models.parent)
    return made


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.seen.append(f"{self.command} {self.path}")

    def copyfile(self, source, target):
        with contextlib.suppress(OSError):
            target.write(source.read(self.server.cut_at))

    def do_HEAD(self):
        self.send_error(403) if "signature" in self.path else super().do_HEAD()


@pytest.fixture
def site(models, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=models.parent))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.seen, server.cut_at, server.url = [], -1, f"https://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_repository_a_model_and_a_file_in_s3(bucket):
    bucket.put("models/graph/1/", b"")
    bucket.put("models-other/x/config.pbtxt", b"")
    with Server("--model-repository", f"s3://{bucket.name}/models/", env=bucket.env) as server:
        assert (server.y("graph"), server.index("x")) == ([4], {})
        assert f"Downloading s3://{bucket.name}/models/double (3.0 MB)" in server.log
    tritons_form = f"s3://{bucket.endpoint.removeprefix('http://')}/{bucket.name}"
    with Server(f"{tritons_form}/models/double", f"{tritons_form}/iris.onnx") as server:
        assert server.y("double") == [2]
        assert server.infer("iris", FLOWER)["species"].argmax() == 0
        names = [row["name"] for row in server.web.post("/v2/repository/index").json()]
        assert names == ["double", "iris"]


def test_explicit_mode_fetches_only_what_is_loaded(bucket, cache):
    flags = ["--model-repository", f"s3://{bucket.name}/models", "--model-control-mode=explicit"]
    with Server(*flags, env=bucket.env) as server:
        assert (server.index("double"), list(cache.rglob("model.py"))) == ({None: "None"}, [])
        server.load("graph")
        assert server.y("graph") == [4]
        bucket.put("models/double/config.pbtxt", b"nonsense")
        told = server.control("load", "double").json()["error"]
        assert "failed to load: double/config.pbtxt:1:" in told
        assert f"s3://{bucket.name}/models/double/config.pbtxt:1:" in server.log


def test_polling_fetches_only_what_changed_and_the_cache_lets_go_of_the_rest(bucket, models, cache):
    with Server(
        "--model-repository", f"s3://{bucket.name}/models", *POLL, env=bucket.env
    ) as server:
        for version in (2, 3, 4):
            python_model(models, "double", times(version + 1), versions=(version,))
            bucket.upload(models.parent, f"models/double/{version}")
            wait_for(lambda: server.y("graph") == [(version + 1) ** 2])  # noqa: B023
            wait_for(lambda: server.index("double")[str(version - 1)] == "UNAVAILABLE unloaded")  # noqa: B023
        assert server.log.count("(3.0 MB)") == 1
    assert len(list(cache.glob("remote-*/**/größe ß.bin"))) == 1
    assert len(list(cache.glob("copy-*/**/größe ß.bin"))) == 2


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent/models", "NoSuchBucket"),
        ("{}/absent", "does not exist"),
        ("{}/evil", "cannot be a file's path"),
    ],
)
def test_an_s3_address_that_is_no_use(bucket, path, message):
    bucket.put("evil/m/../../../outside", b"x")
    assert message in one_line(f"s3://{path.format(bucket.name)}", env=bucket.env)


def test_a_file_is_fetched_once_and_its_copy_stands_in_while_the_site_is_down(site):
    def serve():
        with Server(f"{site.url}/iris.onnx") as server:
            assert server.infer("iris", FLOWER)["species"].argmax() == 0
            return server.log

    assert ["Downloading" in serve() for _ in range(2)] == [True, False]
    assert site.seen.count("GET /iris.onnx") == 1
    site.shutdown()
    site.server_close()
    assert "using the copy in the cache" in serve()


def test_a_signed_address_is_not_logged(site):
    with Server(f"{site.url}/iris.onnx?signature=secret") as server:
        assert server.ready("iris")
        assert "secret" not in server.log


def test_a_repository_behind_index_pages(site):
    with Server("--model-repository", f"{site.url}/models") as server:
        assert server.y("graph") == [4]


@pytest.mark.parametrize("kind", ["gztar", "zip"])
@pytest.mark.parametrize("inside", ["repository", "its folder", "model"])
def test_an_archive(site, models, kind, inside):
    root, top = {
        "repository": (models, "."),
        "its folder": (models.parent, "models"),
        "model": (models / "double", "."),
    }[inside]
    name = os.path.basename(shutil.make_archive(models.parent / "double", kind, root, top))
    with Server(f"{site.url}/{name}") as server:
        assert (server.y("double"), server.ready("graph")) == ([2], inside != "model")


def test_archives_that_are_cut_or_reach_outside(models, tmp_path):
    with tarfile.open(tmp_path / "evil.tar", "w") as archive:
        archive.add(IRIS, "../../outside")
    assert "outside the destination" in one_line(tmp_path / "evil.tar")
    whole = shutil.make_archive(tmp_path / "cut", "gztar", models)
    os.truncate(whole, os.path.getsize(whole) // 2)
    assert "cut.tar.gz cannot be unpacked" in one_line(whole)


def test_a_download_that_is_cut_leaves_nothing_to_be_taken_for_whole(site, cache):
    site.cut_at = 100
    command = [*SERVE, f"{site.url}/iris.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, "was cut short" in done.stderr) == (1, True)
    assert not list(cache.rglob("*.onnx"))
    site.cut_at = -1
    with Server(command[-1]) as server:
        assert server.ready("iris")


def test_a_missing_file_and_a_certificate_that_nobody_signed(site):
    assert "HTTP 404" in one_line(f"{site.url}/absent.onnx")
    assert "certificate" in one_line(f"{site.url}/iris.onnx", env={"SSL_CERT_FILE": os.devnull})


def test_a_terminal_gets_a_progress_bar(site):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [*SERVE, f"{site.url}/models/double/"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs) as process:
        assert b"serving" in process.stdout.readline()
        process.terminate()
    shown = os.read(ours, 65536).decode()
    for fd in (ours, theirs):
        os.close(fd)
    assert "double: 100%|" in shown


def test_a_file_on_the_hub():
    ids = np.array([[101, 7592, 102]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    with Server("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx") as server:
        assert server.infer("model", inputs)["last_hidden_state"].shape == (1, 3, 384)
    assert "does not exist" in one_line("hf://Xenova/all-MiniLM-L6-v2/onnx/absent.onnx")
    assert "name each file" in one_line("hf://Xenova/all-MiniLM-L6-v2")


def test_archives_in_a_bucket_are_fetched_one_by_one_on_demand(bucket, tmp_path, cache):
    for factor in (2, 3):
        folder = python_model(tmp_path / str(factor), "scorer", times(factor))
        archive = pack(tmp_path / "model.tar.gz", folder.parent)
        bucket.put(f"tenants/x{factor}.tar.gz", archive.read_bytes())
    with Server(f"s3://{bucket.name}/tenants", "--on-demand", env=bucket.env) as server:
        assert server.y("x3") == [3]
        assert [path.name for path in cache.rglob("*.tar.gz")] == ["x3.tar.gz"]
        assert server.y("x2") == [2]
        assert len(list(cache.rglob("*.tar.gz"))) == 2


def test_a_broken_submitted_archive_leaves_the_cached_copy(bucket, cache, tmp_path):
    good = pack(tmp_path / "a.tar.gz", {"run.py": DOUBLER}).read_bytes()
    bucket.put("sourcedir.tar.gz", good)
    (tmp_path / "model").mkdir()
    place = {"SAGEMAKER_SUBMIT_DIRECTORY": f"s3://{bucket.name}/sourcedir.tar.gz"}
    with Endpoint(tmp_path, SAGEMAKER_PROGRAM="run.py", **place, **bucket.env) as server:
        assert server.invoke([1]).json() == [2]
    bucket.put("sourcedir.tar.gz", good[:40])
    told = refused(tmp_path, SAGEMAKER_PROGRAM="run.py", **place, **bucket.env)
    assert "cannot be unpacked" in told
    assert [path.read_bytes() for path in cache.rglob("sourcedir.tar.gz")] == [good]


def test_a_script_that_was_submitted_to_a_bucket(bucket, tmp_path):
    bucket.put("sourcedir.tar.gz", pack(tmp_path / "a.tar.gz", {"run.py": DOUBLER}).read_bytes())
    (tmp_path / "model").mkdir()
    place = {"SAGEMAKER_SUBMIT_DIRECTORY": f"s3://{bucket.name}/sourcedir.tar.gz"}
    with Endpoint(tmp_path, SAGEMAKER_PROGRAM="run.py", **place, **bucket.env) as server:
        assert server.invoke([1]).json() == [2]
    write(tmp_path / "model/code/run.py", DOUBLER.replace("return 2", "return 3"))
    with Endpoint(tmp_path, SAGEMAKER_PROGRAM="run.py", **place, **bucket.env) as server:
        assert server.invoke([1]).json() == [3]
