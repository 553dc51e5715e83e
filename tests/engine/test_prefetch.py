"""A busy worker is sent its next batch, and the engine can still take that back."""

import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from dialects import paths, probe, v2_grpc, v2_http
from harness import ROOT, Gate, Server, wait_for
from modelport.core.messages import Request
from modelport.runtimes import onnx
from modelport.runtimes.gpu_prefetch import Uploads


@pytest.fixture(scope="module")
def server(folder):
    probe(folder, "m")
    probe(folder, "once")
    probe(folder, "two", "instance_group { count: 2 kind: KIND_CPU }")
    with Server(*paths(folder), "--max-batch-size=1", "--max-queue-size=3") as running:
        yield running


def line_up(server, pool, name, gates, *texts):
    futures = []
    for gate in gates:
        futures.append(pool.submit(v2_http, server, name, f"gate {gate.name}"))
        gate.wait_until_reached()
    for count, text in enumerate(texts, 1):
        futures.append(pool.submit(v2_http, server, name, text))
        wait_for(lambda count=count: server.queued(name) == count)
    return futures


def test_a_worker_goes_on_without_the_server(server, tmp_path, gate, pool):
    futures = line_up(server, pool, "m", [gate], f"mark {tmp_path}/ran", "b", "c")
    assert "queue is full" in v2_http(server, "m", "d").fails(503)
    server.process.send_signal(signal.SIGSTOP)
    try:
        gate.open()
        wait_for((tmp_path / "ran").exists)
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert [future.result().echo for future in futures[2:]] == ["b", "c"]
    assert (tmp_path / "ran").read_text() == "."


def test_it_does_not_run_if_its_client_leaves(server, tmp_path, gate, pool):
    (held,) = line_up(server, pool, "m", [gate])
    for _ in range(2):
        v2_grpc(server, "m", f"mark {tmp_path}/ran", 0.3).fails(504)
        wait_for(lambda: server.queued("m") == 0)
    later = line_up(server, pool, "m", [], "a", "b")
    gate.open()
    assert [future.result().status for future in (held, *later)] == [200] * 3
    assert not (tmp_path / "ran").exists()


def test_it_does_not_wait_for_a_worker_that_is_stuck(server, tmp_path, gate, pool):
    other = Gate(tmp_path / "other")
    stuck, *futures = line_up(server, pool, "two", [gate, other], "a", "b", "c")
    other.open()
    assert len({future.result().pid for future in futures}) == 1
    assert not stuck.done()


def test_it_has_not_run_when_its_worker_dies(server, tmp_path, gate, pool):
    pid = v2_http(server, "once", "x").pid
    held, waiting = line_up(server, pool, "once", [gate], f"mark {tmp_path}/ran")
    os.kill(pid, signal.SIGKILL)
    assert (held.result().status, waiting.result().status) == (503, 200)
    assert (tmp_path / "ran").read_text() == "."


def test_its_inputs_are_copied_to_the_device_meanwhile():
    """The CPU stands for the device. Of three batches, one is recalled and one cannot be copied."""
    batches, idle = [[Request([], key=key)] for key in (1, 2, 3)], threading.Event()
    feed, left = {"measurements": np.float32([[5.1, 3.5, 1.4, 0.2]])}, batches[:]

    def upcoming():
        if not left:
            idle.set()
            threading.Event().wait()
        return left.pop(0)

    def upload(requests):
        if requests is batches[2]:
            raise MemoryError
        return SimpleNamespace(key=requests[0].key, feed=onnx.upload("cpu", 0, feed))

    uploads = Uploads(upcoming, upload)
    assert idle.wait(60)
    taken = uploads.take(batches[1])
    assert [uploads.take(batch) for batch in (batches[0], batches[2])] == [None, None]
    session = onnxruntime.InferenceSession(ROOT / "examples/models/iris/1/model.onnx")
    assert taken.key == 2
    assert np.array_equal(session.run(None, taken.feed)[0], session.run(None, feed)[0])
