"""The cache gives each load the files of its own source, also while that source is down."""

import base64
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from endpoints import answer, invoke, pack
from harness import Server, one_line, write
from modelport.core.errors import SetupError
from modelport.formats import requirements
from modelport.formats.artifact import LoadOptions
from modelport.formats.discovery import Catalog
from modelport.formats.storage import archives
from modelport.formats.storage import cache as store
from modelport.formats.storage.remote import downloads
from modelport.formats.torchserve.errors import NamedError
from modelport.torchserve.model_store import ModelStore

HANG_UP = "hang up"
ZOO = {"id": "team/zoo", "sha": "1" * 40}
SPOILER = """
import os

def model_fn(folder):
    with open(f"{folder}/factor", "r+") as file:
        factor, times = int(file.read()), os.stat(file.name)
        file.seek(0)
        file.write("9")
    os.utime(file.name, ns=(times.st_atime_ns, times.st_mtime_ns))
    os.remove(f"{folder}/spent")
    os.mkdir(f"{folder}/made")
    return factor

def predict_fn(data, factor):
    return data * factor
"""
SPOILED = {"code/inference.py": SPOILER.encode(), "factor": b"3", "spent": b"x"}


class Handler(BaseHTTPRequestHandler):
    """A web server with nginx's weak tags; under /bucket, S3; and the Hub's `team/zoo`."""

    def do_GET(self):
        site, url = self.server, urlsplit(self.path)
        site.seen.append((self.command, self.path, self.headers["Authorization"]))
        reply = site.fault(self) or self.reply(unquote(url.path), parse_qs(url.query))
        if reply == HANG_UP:
            return
        status, headers, body = (reply, {}, b"") if isinstance(reply, int) else reply
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def reply(self, path, query):
        files = self.server.files
        tags = {key: hashlib.md5(data).hexdigest() for key, data in files.items()}
        if "list-type" in query:
            rows = "".join(
                f"<Contents><Key>{key}</Key><Size>{len(data)}</Size><ETag>{tags[key]}</ETag></Contents>"
                for key, data in files.items()
                if key.startswith(query["prefix"][0])
            )
            return 200, {}, f"<ListBucketResult>{rows}</ListBucketResult>".encode()
        if path.startswith("/api/"):
            rows = [
                {"type": "file", "path": key, "size": len(data), "oid": tags[key]}
                for key, data in files.items()
            ]
            return 200, {}, json.dumps(rows if "/tree/" in path else ZOO).encode()
        key = re.sub("^/(bucket/|team/zoo/resolve/[0-9a-f]{40}/)?", "", path) + "".join(
            query.get("v", ())
        )
        if key not in files:
            return 404
        tag = tags[key] if path.startswith(("/bucket", "/team")) else "same"
        return 200, {"ETag": tag, "X-Repo-Commit": ZOO["sha"]}, files[key]

    def log_message(self, *_):
        pass


def start_site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.seen, server.fault = {}, [], lambda _: None
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


site, other_site = pytest.fixture(start_site, name="site"), pytest.fixture(start_site, name="other")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    return tmp_path / "cache"


def load(url, inside=""):
    """The content of the model's file, as a new server would find it."""
    catalog = Catalog([url], [], LoadOptions())
    [source] = catalog.scan().values()
    path, hold = source.fetch(LoadOptions())
    content = (path / inside).read_bytes()
    hold.release()
    catalog.close()
    return content


def url_of(site, scheme):
    return {"http": f"http://{site.host}/m.onnx", "s3": f"s3://{site.host}/bucket/m.onnx"}[scheme]


def test_each_load_of_an_archive_finds_it_unchanged(tmp_path):
    archive = pack(tmp_path / "m.tar.gz", SPOILED)
    with Server(archive, "--instances=1", "--model-control-mode=explicit") as server:
        for _ in range(2):
            server.load("m")
            assert answer(invoke(server, [2])) == [6]
    with Server(archive, "--instances=1") as server:
        assert answer(invoke(server, [2])) == [6]


def test_a_download_that_its_script_edits_still_stands_in(site):
    site.files = {f"m/{path}": data for path, data in SPOILED.items()}
    for _ in range(2):
        with Server(f"s3://{site.host}/bucket/m", "--instances=1") as server:
            assert answer(invoke(server, [2])) == [6]
        site.fault = lambda _: 503


def test_an_unpacked_archive_is_reused_and_shared_only_without_code(tmp_path):
    for name, shared in (("m.py", False), ("m.onnx", True)):
        archive = pack(tmp_path / f"{name}.tar.gz", {name: "x"})
        first, second = (
            archives.unpacked(archive, name, archives.ArchiveLimit()) for _ in range(2)
        )
        assert (first.folder == second.folder) == shared
        first.release()
        assert archives.unpacked(archive, name, archives.ArchiveLimit()).folder == first.folder


def test_an_archive_is_known_by_its_content(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_CLOCK_STEP", 0)  # so that its checksum is remembered
    for content in (b"3", b"5"):
        write(tmp_path / "m/m.onnx", content)
        archive = shutil.make_archive(tmp_path / "m", "tar", tmp_path / "m")
        os.utime(archive, (1, 1))
        assert load(archive, "m.onnx") == content


def test_an_entry_is_synced_before_it_appears(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    hold = store.entry("family", "key", lambda folder: write(folder / "a/b", "x"))
    *before, last = [path.removeprefix(str(hold.folder.parent)) for path in synced]
    in_draft = {re.fullmatch(r"/\.\w+(.*)", path)[1] for path in before}
    assert (in_draft, last) == ({"", "/a", "/a/b", "/.manifest.json"}, "")


def test_a_copied_cache_stands_in_and_a_damaged_one_does_not(site, cache, monkeypatch):
    site.files["m.onnx"] = b"1"
    load(url := url_of(site, "http"))
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(moved := shutil.copytree(cache, f"{cache}2")))
    site.fault = lambda _: 503
    assert load(url) == b"1"
    next(cache.parent.glob(f"{os.path.basename(moved)}/**/m.onnx")).write_bytes(b"2")
    with pytest.raises(SetupError, match="no unchanged copy"):
        load(url)
    site.fault = lambda _: None
    assert load(url) == b"1"


def test_a_query_or_a_redirect_names_another_model(site):
    site.files = {"m.onnx1": b"1", "m.onnx2": b"2"}
    url = url_of(site, "http")
    assert [load(f"{url}?v={n}") for n in (1, 2)] == [b"1", b"2"]
    assert "another query" in one_line(f"{url}?v=1", f"{url}?v=2")
    for n in (1, 2):
        site.fault = lambda r, n=n: r.path == "/m.onnx" and (302, {"Location": f"?v={n}"}, b"")
        assert load(url) == b"%d" % n
    site.fault = lambda _: 503
    assert load(f"{url}?v=1") == b"1"
    with pytest.raises(SetupError, match="HTTP 503"):
        load(f"{url}?v=3")


@pytest.mark.parametrize(
    "signature",
    [
        "X-Amz-Algorithm=A&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Signature={0}",
        "AWSAccessKeyId={0}&Expires={0}&Signature={0}&x-amz-security-token={0}",
        "X-Goog-Credential={0}&X-Goog-Date={0}&X-Goog-Signature={0}",
        "sv=2024&sp=r&se={0}&sr=b&sig={0}",
        "Policy={0}&Signature={0}&Key-Pair-Id=K",
    ],
)
def test_a_newly_signed_url_finds_its_copy(site, cache, caplog, signature):
    caplog.set_level("INFO")
    site.files = {"m.onnx1": b"1", "m.onnx2": b"2"}
    for n, version in enumerate("112"):
        url = f"http://me:secret@{site.host}/m.onnx?v={version}&{signature.format(f'secret{n}')}"
        assert load(url) == version.encode()
    assert [method for method, _, _ in site.seen].count("GET") == 2
    stored = [f"{path}{path.is_file() and path.read_text()}" for path in cache.rglob("*")]
    assert "secret" not in f"{stored}{caplog.text}"


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("fault", [500, 503, HANG_UP, 401, 403, 404])
def test_a_copy_stands_in_for_an_outage_and_not_for_a_refusal(site, scheme, fault):
    site.files["m.onnx"] = b"1"
    load(url := url_of(site, scheme))
    site.fault = lambda _: fault
    if fault in (401, 403, 404):
        with pytest.raises(SetupError, match="cannot be read"):
            load(url)
    else:
        assert load(url) == b"1"


@pytest.mark.slow
def test_a_copy_stands_in_for_the_hub(site, tmp_path):
    """In a process of its own, since the Hub's client reads HF_ENDPOINT as it is imported."""
    program = (
        "import time; time.sleep = lambda _: None\n"  # between that client's retries
        "from modelport.formats.storage.remote.mirror import Mirror\n"
        "mirror = Mirror('hf://team/zoo/m.onnx')\n"
        "print((mirror.fetch('m', '', mirror.list().items)[0] / 'm.onnx').read_text())"
    )
    env = os.environ | {"HF_ENDPOINT": f"http://{site.host}", "HF_TOKEN": "none"}
    env["HF_HUB_CACHE"] = str(tmp_path / "hub")
    site.files["m.onnx"] = b"1"
    for fault in (None, 503, HANG_UP, 401, 403, 404):
        site.fault = lambda _, fault=fault: fault
        done = subprocess.run(
            [sys.executable, "-c", program], env=env, capture_output=True, check=False
        )
        refused = fault in (401, 403, 404)
        assert done.stdout == (b"" if refused else b"1\n"), done.stderr
        assert (b"SetupError: hf://" in done.stderr) == refused


def test_the_older_copy_stands_in_while_the_newer_cannot_be_downloaded(site):
    site.files["m.onnx"] = b"1"
    load(url := url_of(site, "http"))
    site.files["m.onnx"] = b"22"
    cut = 200, {"Content-Length": 2}, b"2"
    for fault in (lambda request: request.command == "GET" and cut, lambda _: 503):
        site.fault = fault
        assert load(url) == b"1"
    site.fault = lambda _: None
    assert load(url) == b"22"


def tar_of(**members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name.replace("_", "."))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def with_no_length(data, tag):
    return lambda _: (200, {"Content-Length": None, "ETag": tag}, data)


@pytest.mark.parametrize("end", [0, 700, 1024, 1100, 2048])
def test_a_cut_download_with_no_length_is_not_kept(site, end):
    url, new = f"http://{site.host}/m.tar", tar_of(m_onnx=b"2", notes=b"x")
    site.fault = with_no_length(tar_of(m_onnx=b"1"), "old")
    assert load(url, "m.onnx") == b"1"
    site.fault = with_no_length(new[:end], "new")
    assert load(url, "m.onnx") == b"1"
    site.fault = with_no_length(new, "new")
    assert load(url, "m.onnx") == b"2"


def test_every_cut_is_found_in_a_format_that_shows_its_end(tmp_path):
    import numpy as np
    import onnx
    import safetensors.numpy

    whole = {
        "m.onnx": onnx.helper.make_model(onnx.GraphProto(name="g" * 200)).SerializeToString(),
        "m.safetensors": safetensors.numpy.save({"w": np.ones(4)}),
        "m.json": b'{"a": [1]}',
        "m.tar.gz": pack(tmp_path / "a.tar.gz", {"a": "x"}).read_bytes(),
    }
    for name, data in whole.items():
        for end in range(len(data) + 1):
            (tmp_path / name).write_bytes(data[:end])
            assert downloads.is_cut_short(tmp_path / name, name) == (end < len(data)), (name, end)


def test_a_file_whose_cut_may_not_show_is_downloaded_again(site):
    for sent, served in ((b"a = 1", b"a = 1"), (b"a = 12", b"a = 12"), (b"a =", b"a = 12")):
        site.fault = with_no_length(sent, "same")
        assert load(f"http://{site.host}/m.py") == served


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("m.tar", b"<html>maintenance</html>", None),
        ("m.onnx", b"Back in an hour", None),
        ("m.onnx", b"", "m.onnx is empty"),
        ("m.tar", b"\1" * 999, "cannot be unpacked"),
        ("m.tar", tar_of(notes=b"x" * 20000), "m.tar holds no model"),
    ],
    ids=range(5),
)
def test_a_bad_download_leaves_the_good_copy(site, name, bad, cause):
    url, inside = f"http://{site.host}/{name}", "m.onnx" * (name == "m.tar")
    site.files[name] = tar_of(m_onnx=b"1") if inside else b"1"
    load(url, inside)
    site.files[name] = bad
    if cause:
        with pytest.raises(SetupError, match=cause):
            load(url, inside)
    else:
        assert load(url, inside) == b"1"
    site.fault = lambda _: 503
    assert load(url, inside) == b"1"


def test_an_error_page_does_not_replace_a_folders_listing(site):
    site.files = {"m/": b'<a href="1/">', "m/1/": b'<a href="model.onnx">', "m/1/model.onnx": b"1"}
    load(url := f"http://{site.host}/m/", "1/model.onnx")
    site.fault = lambda _: (200, {}, b"<html>maintenance</html>")
    with pytest.raises(SetupError):
        load(url)
    site.fault = lambda _: 503
    assert load(url, "1/model.onnx") == b"1"


def test_a_remote_archive_takes_the_model_name(site):
    site.files["z.tar"] = tar_of(m_onnx=b"1")
    assert list(Catalog([f"http://{site.host}/z.tar"], [], LoadOptions(), name="m").scan()) == ["m"]


def released_entry(cache, url, tag, content):
    """A downloaded m.onnx, as version 1 of the cache has it."""

    def digest(value):
        return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]

    family, items = cache / f"v1/remote-{digest(((url, None), ''))}", {"m.onnx": [1, tag]}
    write(family / "listing.json", json.dumps([items, "m.onnx"]))
    entry = family / digest(("m", [("m.onnx", 1, tag)]))
    file = write(entry / "files/m/m.onnx", content)
    write(entry / "items.json", json.dumps(items))
    return file


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_copy_in_version_1_stands_in(site, cache, scheme):
    released_entry(cache, url := url_of(site, scheme), "same", b"1")
    site.fault = lambda _: 503
    assert load(url) == b"1"
    shutil.rmtree(cache / "v1")
    assert load(url) == b"1"
    site.files["m.onnx"], site.fault = b"2", lambda _: None
    assert load(url) == b"2"


def test_a_copy_in_version_1_stands_in_for_a_bad_download(site, cache):
    released_entry(cache, url := url_of(site, "http"), "same", b"1")
    site.files["m.onnx"] = b"<html>"
    assert load(url) == b"1"
    shutil.rmtree(cache / "v1")
    site.fault = lambda _: 503
    assert load(url) == b"1"


@pytest.mark.parametrize("carried_over", [False, True])
def test_a_copy_in_version_1_is_ruled_out_by_a_query(site, cache, caplog, carried_over):
    released_entry(cache, url := url_of(site, "http"), "same", b"1")
    site.files["m.onnx1"], site.fault = b"1", lambda request: "?" not in request.path and 503
    if carried_over:
        load(url)
        assert "query is unknown" in caplog.text
        shutil.rmtree(cache / "v1")
    load(f"{url}?v=1")
    with pytest.raises(SetupError, match="HTTP 503"):
        load(url)


def test_a_copy_in_version_1_is_not_taken_for_another_model(site, cache):
    file = released_entry(cache, url := url_of(site, "http"), "same", b"1")
    site.files["m.onnx"], site.fault = b"2", lambda _: 503
    os.utime(file, (2**32, 2**32))  # as after a model's write
    with pytest.raises(SetupError, match="no unchanged copy"):
        load(url)
    os.utime(file, (1, 1))
    with pytest.raises(SetupError, match="HTTP 503"):
        load(f"{url}?v=2")
    site.fault = lambda _: None
    assert load(url) == b"2"


def test_requirements_in_version_1_need_no_index(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(requirements, "_install", lambda folder, *_: write(folder / "lib/a", "x"))
    file = write(tmp_path / "requirements.txt", "a")
    made = requirements.installed(file, tmp_path).folder
    (made / ".manifest.json").unlink()
    made.rename(made.with_suffix(""))
    (cache / "v2").rename(cache / "v1")
    monkeypatch.delattr(requirements, "_install")
    assert (requirements.installed(file, tmp_path).folder / "lib/a").read_text() == "x"


def test_a_password_follows_redirects_within_its_origin(site, other):
    other.files["m.onnx"] = b"1"
    targets = {"/m.onnx": "/7/m.onnx", "/7/m.onnx": f"http://{other.host}/m.onnx"}
    site.fault = lambda request: (302, {"Location": targets[request.path]}, b"")
    assert load(f"http://me:w%40rd@{site.host}/m.onnx") == b"1"
    login = f"Basic {base64.b64encode(b'me:w@rd').decode()}"
    assert [{seen[2] for seen in each.seen} for each in (site, other)] == [{login}, {None}]


def test_one_object_and_its_weights_need_no_right_to_list(site):
    site.files = {"m.onnx": b"1", "m.onnx.data": b"2"}
    site.fault = lambda request: ("list-type" in request.path or "_data" in request.path) and 403
    [source] = Catalog([url_of(site, "s3")], [], LoadOptions()).scan().values()
    path, _hold = source.fetch(LoadOptions())
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == site.files


def test_stray_keys_are_left_out(site, caplog):
    strays = {"r/notes//a": b"x", "r/m/1": b"", "r/m/../a": b"", f"r/m/{'a' * 300}": b""}
    site.files = {"r/m/1/model.onnx": b"1", **strays}
    assert load(f"s3://{site.host}/bucket/r", "1/model.onnx") == b"1"
    assert "`notes//a`" in caplog.text


def test_a_plain_class_in_a_versions_folder(site):
    source = b"class Model:\n    def predict(self, x: int) -> int:\n        return 7\n"
    site.files = {"r/m/2/model.py": source, "r/m/2": b""}
    with Server(f"s3://{site.host}/bucket/r") as server:
        response = server.web.post("/v1/models/m:predict", json={"instances": [0]})
        assert (response.json(), server.index("m")) == ({"predictions": [7]}, {"2": "READY"})


def test_a_model_store_does_not_take_one_urls_archive_for_anothers(site, tmp_path):
    site.files = {"m.mar1": b"1", "m.mar2": b"2"}
    models, url = ModelStore(tmp_path, [], "Model"), f"http://{site.host}/m.mar?v="
    assert [models.locate(f"{url}1", True).downloaded for _ in range(2)] == [True, False]
    with pytest.raises(NamedError, match="another URL"):
        models.locate(f"{url}2", True)
