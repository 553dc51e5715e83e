"""Batching, queues, failures and shutdown, seen from outside."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness import (
    Server,
    alive,
    declare,
    error,
    free_port,
    one_line,
    outputs,
    python_model,
    tensor,
    wait_for,
)

# A first value of -1 raises, and -2 kills the worker. So does -3, when it first runs alone.
# Every run is written to a file.
REPORTER = """
def initialize(self, args):
    self.folder = args["model_repository"]
    if os.path.exists(self.folder + "/broken"):
        raise OSError("the weights are gone")

def execute(self, requests):
    firsts = [int(get(request).flat[0]) for request in requests]
    with open(self.folder + "/runs", "a") as file:
        print(*firsts, file=file)
    for request in requests:
        pause(request)
        get(request)[:] = 99
    if -1 in firsts:
        raise ValueError("poison")
    if -2 in firsts or (firsts == [-3] and open(file.name).readlines().count("-3\\n") == 1):
        os._exit(1)
    return [info({"own": first, "batch": firsts, "pid": os.getpid()}) for first in firsts]

def finalize(self):
    open(self.folder + "/finalized", "w").close()
"""
BATCHING = "max_batch_size: 4 dynamic_batching {}"
PATIENT = (
    "max_batch_size: 8 dynamic_batching "
    "{ preferred_batch_size: 3 max_queue_delay_microseconds: 600000000 }"
)


@pytest.fixture(scope="module")
def server(folder):
    for name in ("eager", "mendable"):
        python_model(folder, name, REPORTER, BATCHING)
    python_model(folder, "unbatched", REPORTER, "max_batch_size: 4")
    python_model(folder, "patient", REPORTER, PATIENT)
    python_model(
        folder,
        "brief",
        REPORTER,
        "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 300 }",
    )
    ragged = declare("input", "X", extra="allow_ragged_batch: true") + declare("output", "Y")
    python_model(folder, "ragged", REPORTER, BATCHING, ragged)
    bounded = "max_batch_size: 1 dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    python_model(folder, "bounded", REPORTER, bounded)
    python_model(folder, "echo", extra=BATCHING + " instance_group { count: 2 kind: KIND_CPU }")
    with Server(folder, "--replay") as running:
        yield running


@pytest.fixture
def line_up(gate, pool):
    """Occupy the model's one instance, and queue these requests behind it, in order."""

    def send(server, model, *requests):
        futures = [pool.submit(server.send, model, [[0]], gate=gate.name)]
        gate.wait_until_reached()
        for data in requests:
            futures.append(pool.submit(server.send, model, data))
            wait_for(lambda: server.queued(model) == len(futures) - 1)
        return futures

    return send


def report(future):
    return json.loads(outputs(future.result())["Y"][0])


@pytest.mark.parametrize(
    ("model", "requests", "batches"),
    [
        ("eager", [[[1]], [[2], [2]], [[3]], [[4]]], [[1, 2, 3]] * 3 + [[4]]),
        ("eager", [[[1]], [[2, 2]], [[3]]], [[1, 3], [2], [1, 3]]),
        ("ragged", [[[1]], [[2, 2]]], [[1, 2]] * 2),
        ("unbatched", [[[1]], [[2]]], [[1], [2]]),
    ],
    ids=["up to the maximum", "equal shapes only", "ragged", "only if the config asks"],
)
def test_a_free_worker_takes_what_is_queued(server, gate, line_up, model, requests, batches):
    _, *futures = line_up(server, model, *requests)
    gate.open()
    assert [report(future)["batch"] for future in futures] == batches
    assert [report(future)["own"] for future in futures] == [data[0][0] for data in requests]


def test_a_queue_delay_waits_for_the_preferred_size_or_its_end(server, pool):
    futures = [pool.submit(server.send, "patient", [[n]]) for n in (1, 2, 3)]
    assert [sorted(report(future)["batch"]) for future in futures] == [[1, 2, 3]] * 3
    assert server.info("brief", [[1]])["batch"] == [1]


def test_a_full_queue_rejects_at_once(server, gate, line_up):
    futures = line_up(server, "bounded", [[1]])
    assert "max_queue_size" in error(server.send("bounded", [[2]]), 503)
    gate.open()
    assert [report(future)["own"] for future in futures] == [0, 1]
    assert server.metric("nv_inference_request_failure", model="bounded", reason="REJECTED") == 1


@pytest.mark.parametrize(("flag", "limit"), [("--max-queue-size", 2), ("--max-queue-bytes", 8)])
def test_every_queue_is_bounded(tmp_path, gate, line_up, flag, limit):
    with Server(python_model(tmp_path, "m", REPORTER, BATCHING), flag, limit) as server:
        futures = line_up(server, "m", [[1]], [[2]])
        assert server.metric("modelport_queue_bytes") == 8
        assert flag in error(server.send("m", [[3]]), 503)
        gate.open()
        assert [report(future)["own"] for future in futures] == [0, 1, 2]


@pytest.mark.parametrize(
    ("culprit", "message"), [(-1, "ValueError: poison"), (-2, "its worker died")]
)
def test_a_request_that_raises_or_crashes_fails_alone(server, gate, line_up, culprit, message):
    """Its neighbours run again with their own inputs, which the first run had overwritten."""
    _, before, bad, after = line_up(server, "eager", [[1]], [[culprit]], [[2]])
    gate.open()
    assert message in error(bad.result(), 500)
    assert [report(future)["own"] for future in (before, after)] == [1, 2]


def test_a_request_whose_batch_was_split_still_outlives_a_worker(server, gate, line_up):
    _, bad, unlucky = line_up(server, "eager", [[-1]], [[-3]])
    gate.open()
    assert "poison" in error(bad.result(), 500)
    assert report(unlucky)["batch"] == [-3]


def test_by_default_a_request_runs_at_most_once(tmp_path, gate, line_up):
    with Server(python_model(tmp_path, "m", REPORTER, BATCHING)) as server:
        futures = line_up(server, "m", [[1]], [[-2]])
        gate.open()
        assert [future.result().status_code for future in futures] == [200, 503, 503]
        assert server.info("m", [[3]])["own"] == 3
    assert (tmp_path / "m/runs").read_text() == "0\n1 -2\n3\n"


@pytest.mark.parametrize("victim", ["worker", "fork server"])
def test_a_killed_process_is_replaced_and_no_request_fails(server, gate, line_up, victim):
    worker = psutil.Process(server.info("eager", [[1]])["pid"])
    restarts = server.metric("modelport_worker_restarts", model="eager")
    futures = line_up(server, "eager", [[1]])
    (worker if victim == "worker" else worker.parent()).kill()
    wait_for(lambda: server.metric("modelport_worker_restarts", model="eager") == restarts + 1)
    gate.open()
    assert [report(future)["own"] for future in futures] == [0, 1]
    assert report(futures[0])["pid"] != worker.pid
    wait_for(lambda: not alive(worker))


def test_dead_workers_leave_no_shared_memory_open(tmp_path):
    with Server(python_model(tmp_path, "m", REPORTER, BATCHING)) as server:
        server.info("m", [[1]])
        before = psutil.Process(server.process.pid).num_fds()
        for _ in range(3):
            assert "its worker died" in error(server.send("m", [[-2]]), 503)
        server.info("m", [[1]])
        assert psutil.Process(server.process.pid).num_fds() <= before


def test_a_model_that_cannot_restart_says_so_and_recovers_once_mended(server, folder):
    server.info("mendable", [[1]])
    (folder / "mendable/broken").touch()
    assert "has not restarted" in error(server.send("mendable", [[-2]]), 503)
    assert (server.ready("mendable"), server.ready("eager")) == (False, True)
    assert server.web.get("/v2/health/ready").status_code == 400
    assert "the weights are gone" in server.log
    (folder / "mendable/broken").unlink()
    wait_for(lambda: server.ready("mendable"))
    assert server.info("mendable", [[1]])["own"] == 1


def test_a_client_that_leaves_costs_no_model_time(server, folder, gate, line_up):
    (held,) = line_up(server, "unbatched")
    body = json.dumps({"inputs": [tensor("X", "INT32", [[777]])]}).encode()
    with server.connect() as link:
        link.sendall(
            b"POST /v2/models/unbatched/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b"
            % (len(body), body)
        )
        wait_for(lambda: server.queued("unbatched") == 1)
    wait_for(lambda: server.queued("unbatched") == 0)
    gate.open()
    assert (report(held)["own"], server.info("unbatched", [[1]])["own"]) == (0, 1)
    assert "777" not in (folder / "unbatched/runs").read_text()


def test_concurrent_clients_each_get_their_own_response(server, pool):
    def client(seed):
        random = np.random.default_rng(seed)
        for _ in range(40):
            x = random.integers(
                0, 1 << 30, (random.integers(1, 4), random.choice([3, 50_000])), np.int32
            )
            assert np.array_equal(server.infer("echo", {"X": x})["Y"], x)

    list(pool.map(client, range(12)))
    assert server.stats("echo")["inference_stats"]["success"]["count"] == 480


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("front_ends", [1, 2])
def test_an_idle_server_gives_back_the_memory_of_a_huge_tensor(tmp_path, front_ends):
    x = np.arange(25 << 20, dtype=np.int32)

    def held():
        files = sorted(Path(f"/proc/{server.process.pid}/fd").iterdir(), key=lambda f: int(f.name))
        return next(file.stat().st_blocks * 512 for file in files if "memfd" in str(file.resolve()))

    with Server(python_model(tmp_path, "m"), f"--http-workers={front_ends}") as server:
        for _ in range(3):
            assert np.array_equal(server.infer("m", {"X": x})["Y"], x)
        wait_for(lambda: 0 < held() <= 2 * front_ends * 32.1 * 2**20)


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT to the group", "SIGTERM to every process"])
def test_a_signal_drains_and_finalizes(tmp_path, gate, line_up, how):
    with Server(python_model(tmp_path, "m", REPORTER, BATCHING)) as server:
        futures, children = line_up(server, "m", [[1]]), server.descendants()
        if how == "SIGINT to the group":
            os.killpg(server.process.pid, signal.SIGINT)
        else:
            for process in [server.process, *(children if "every" in how else [])]:
                process.terminate()
        wait_for(lambda: not server.listening())
        gate.open()
        assert [report(future)["own"] for future in futures] == [0, 1]
        assert server.process.wait(60) == 0
    assert (tmp_path / "m/finalized").exists()
    assert (tmp_path / "m/runs").read_text() == "0\n1\n"
    assert not any(map(alive, children))


def test_draining_does_not_wait_out_a_queue_delay(tmp_path, pool):
    with Server(python_model(tmp_path, "m", REPORTER, PATIENT)) as server:
        waiting = pool.submit(server.send, "m", [[1]])
        wait_for(lambda: server.queued("m") == 1)
        server.process.terminate()
        assert report(waiting)["own"] == 1


def test_requests_that_outlast_the_exit_timeout_get_an_error(tmp_path, line_up):
    with Server(
        python_model(tmp_path, "m", REPORTER, BATCHING), "--exit-timeout-secs", 0
    ) as server:
        futures, children = line_up(server, "m", [[1]]), server.descendants()
        server.process.terminate()
        assert all("stopping" in error(future.result(), 503) for future in futures)
        assert server.process.wait(60) == 1
    assert not any(map(alive, children))


def test_a_killed_server_leaves_no_worker_behind(tmp_path, line_up):
    with Server(python_model(tmp_path, "m", REPORTER, BATCHING)) as server:
        line_up(server, "m")
        children = server.descendants()
        server.process.kill()
        assert wait_for(lambda: not any(map(alive, children)), 20)


SLOW_START = """
def initialize(self, args):
    while not os.path.exists(args["model_repository"] + "/go"):
        time.sleep(0.01)
"""


def test_while_a_model_loads_the_server_is_live_and_its_requests_wait(tmp_path, pool):
    model = python_model(tmp_path, "m", SLOW_START)
    with Server(model, port=free_port()) as server:
        early = pool.submit(server.send, "m", [4])
        assert [server.web.get(f"/v2/health/{p}").status_code for p in ("live", "ready")] == [
            200,
            400,
        ]
        assert not server.ready("m")
        wait_for(lambda: "`m` is still loading" in server.log)
        (model / "go").touch()
        assert outputs(early.result()) == {"Y": [4]}


def test_an_instance_that_dies_while_its_sibling_loads_is_replaced(tmp_path):
    body = """
    def initialize(self, args):
        mark = args["model_repository"] + "/pid"
        if args["model_instance_name"] == "m_0_0" and not os.path.islink(mark):
            os.symlink(str(os.getpid()), mark)
            threading.Timer(0.2, os._exit, [1]).start()
        while args["model_instance_name"] == "m_0_1":
            if os.path.islink(mark) and not os.path.exists("/proc/" + os.readlink(mark)):
                return time.sleep(0.2)
            time.sleep(0.01)
    """
    with Server(
        python_model(tmp_path, "m", body, "instance_group { count: 2 kind: KIND_CPU }")
    ) as server:
        assert [outputs(server.send("m", [n])) for n in range(4)] == [{"Y": [n]} for n in range(4)]
        assert server.metric("modelport_worker_restarts") == 1


def test_a_signal_while_loading(tmp_path):
    with Server(python_model(tmp_path, "m", SLOW_START), port=free_port()) as server:
        children = wait_for(lambda: len(found := server.descendants()) > 1 and found)
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert not any(map(alive, children))


def test_loading_has_a_time_limit(tmp_path):
    assert "--load-timeout" in one_line(
        python_model(tmp_path, "m", SLOW_START), "--load-timeout", 0.5
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shared_memory_has_no_name_and_the_server_loads_no_framework(server):
    server.infer("echo", {"X": np.zeros((1, 10_000), np.int32)})
    paths = [region.path for region in psutil.Process(server.process.pid).memory_maps()]
    assert any("memfd:modelport" in path for path in paths)
    assert not [path for path in paths if re.search("/dev/shm|torch(?!serve/)|onnx|libcuda", path)]
