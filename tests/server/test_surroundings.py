"""What goes wrong around a server: descriptors, the log's pipe, the disk, and SIGKILL."""

import base64
import contextlib
import json
import os
import re
import resource
import subprocess

import httpx
import psutil
import pytest

from dialects import probe, v2_grpc, v2_http
from endpoints import DOUBLER, pack
from harness import SERVE, Server, alive, error, python_model, wait_for
from torchserves import mar


class LowFileLimitServer(Server):
    program = ("prlimit", "--nofile=128", *SERVE)


def test_more_clients_than_descriptors(tmp_path):
    with LowFileLimitServer(probe(tmp_path, "m")) as server:
        assert v2_http(server, "m", "x").echo == "x"
        with contextlib.ExitStack() as stack:
            for _ in range(300):
                stack.enter_context(server.connect())
            wait_for(lambda: "(ulimit -n)" in server.log)
            assert v2_http(server, "m", "kept").echo == "kept"
        wait_for(lambda: psutil.Process(server.process.pid).num_fds() < 60)
        assert v2_grpc(server, "m", "new").echo == "new"


def test_serving_resumes_after_a_worker_died_with_no_descriptor_left(tmp_path):
    with Server(probe(tmp_path, "m")) as server:
        process, worker = psutil.Process(server.process.pid), v2_http(server, "m", "x").pid
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with server.connect():
            psutil.Process(worker).kill()
            wait_for(lambda: "failed to restart" in server.log)
            assert "Too many open files" in v2_http(server, "m", "x").fails(503)
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        wait_for(lambda: server.ready("m"))
        assert v2_grpc(server, "m", "x").echo == "x"


@pytest.mark.parametrize("reader", ["asleep", "gone"])
def test_nobody_reads_the_logs_pipe(tmp_path, reader):
    command = [*SERVE, probe(tmp_path, "m")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            url = re.search(rb"http://\S+", process.stdout.readline())[0].decode()
            if reader == "gone":
                process.stdout.close()
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as process.web:
                for _ in range(30):
                    assert v2_http(process, "m", "print 1000000").status == 200
                    assert v2_http(process, "m", "raise").status == 500
                assert v2_http(process, "m", "crash").status == 503
                assert v2_http(process, "m", "x").echo == "x"
            if reader == "asleep":
                assert any(b"lines were dropped" in line for line in process.stdout)
        finally:
            process.terminate()
        assert process.wait(60) == 0


def test_a_log_file_on_a_full_disk_fails_no_request(tmp_path):
    with Server(probe(tmp_path, "m"), "--log-file=/dev/full") as server:
        assert [v2_http(server, "m", text).status for text in ("raise", "x")] == [500, 200]


def test_a_full_disk_leaves_no_partial_files(tmp_path):
    """A limit on the size of files stands in for the disk."""
    env = {"MODELPORT_CACHE_DIR": str(tmp_path / "cache")}
    weights, models = os.urandom(2 << 20), tmp_path / "models"
    source = (python_model(tmp_path, "made") / "1/model.py").read_bytes()
    config = {"backend": "python", "input": [{"name": "X", "data_type": "TYPE_INT32", "dims": [1]}]}
    config["output"] = [config["input"][0] | {"name": "Y"}]
    upload = {"config": json.dumps(config)} | {
        f"file:1/{name}": base64.b64encode(data).decode()
        for name, data in (("model.py", source), ("weights", weights))
    }
    pack(models / "packed.tar.gz", {"code/inference.py": DOUBLER, "weights": weights})
    with Server(models, "--model-control-mode=explicit", "--on-demand", env=env) as server:
        process = psutil.Process(server.process.pid)
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        assert "File too large" in error(server.control("load", "packed"))
        assert "File too large" in error(server.control("load", "sent", **upload))
        assert not list((tmp_path / "cache").rglob("weights"))
        process.rlimit(resource.RLIMIT_FSIZE, limits)
        server.load("packed")
        server.load("sent", **upload)
        assert [file.read_bytes() for file in (tmp_path / "cache").rglob("weights")] == [
            weights
        ] * 2


def test_what_a_killed_server_leaves_is_gone_at_the_next_start(tmp_path, pool, gate):
    env = {"MODELPORT_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "tmp")}
    (tmp_path / "tmp").mkdir()
    # It holds the interpreter's lock, so no thread of the worker could notice the server's end.
    spin = "import re\ndef handle(data, context):\n    if data:\n"
    spin += f"        open('{gate.name}.reached', 'w').close()\n"
    spin += "        re.match('(a*)*b', 'a' * 100)"
    with Server(mar(tmp_path / "store", "m", spin), env=env) as server:
        pool.submit(server.web.post, "/predictions/m")
        gate.wait_until_reached()
        children = server.descendants()
        assert list((tmp_path / "cache").glob("v2/own/*"))
        server.process.kill()
        wait_for(lambda: not any(map(alive, children)))
    with Server(python_model(tmp_path, "other"), env=env):
        wait_for(lambda: not list((tmp_path / "cache").glob("v2/own/*")))
    assert not os.listdir(tmp_path / "tmp")
