"""Many small models under a memory budget. See docs/performance.md."""

import argparse
import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import joblib
import numpy as np
import psutil
from servers import memory_mb
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

ROW = [[0.5] * 8]
KINDS = (
    Ridge,
    partial(DecisionTreeRegressor, max_depth=6),
    partial(RandomForestRegressor, 10, max_depth=4),
    lambda: make_pipeline(StandardScaler(), SVR()),
)


class Call(NamedTuple):
    model: int
    sent: float
    ended: float
    right: bool


class Server(NamedTuple):
    process: psutil.Popen
    port: int
    log: Path


def train(folder: Path, count: int) -> list[float]:
    """Returns each model's response to ROW. They all differ, so a mix-up would show."""
    random, expected = np.random.default_rng(0), []
    for number in range(count):
        x = random.random((200, 8))
        model = KINDS[number % len(KINDS)]().fit(x, x @ random.random(8) + number)
        joblib.dump(model, folder / f"m{number}.joblib")
        expected.append(float(model.predict(ROW)[0]))
    return expected


@contextlib.contextmanager
def serving(folder: Path, *flags: str) -> Iterator[Server]:
    log = folder.with_name("log")
    ports = ("--http-port=0", "--allow-grpc=false", "--allow-metrics=false")
    command = [sys.executable, "-m", "modelport", "serve", folder, "--on-demand", *ports, *flags]
    with log.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=file)
    try:
        while not (banner := re.search(r"serving on http://\S+:(\d+)", log.read_text())):
            if process.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.05)
        yield Server(process, int(banner[1]), log)
    finally:
        process.terminate()
        process.wait()


def call_each(server: Server, expected: list[float], models: Iterator[int]) -> list[Call]:
    calls, connection = [], http.client.HTTPConnection("127.0.0.1", server.port)
    for model in models:
        sent = time.time()
        connection.request("POST", f"/endpoints/m{model}/invocations", json.dumps(ROW))
        response = connection.getresponse()
        body = response.read()
        right = response.status == 200 and abs(json.loads(body)[0] - expected[model]) < 1e-6
        calls.append(Call(model, sent, time.time(), right))
    return calls


def skewed(count: int, seconds: float, seed: int) -> Iterator[int]:
    """By Zipf's law: the nth model is asked for 1/n as often as the first."""
    weights, until = 1 / np.arange(1, count + 1), time.monotonic() + seconds
    random = np.random.default_rng(seed)
    while True:
        for model in random.choice(count, 1000, p=weights / weights.sum()):
            if time.monotonic() > until:
                return
            yield int(model)


def traffic(server: Server, expected: list[float], connections: int, seconds: float) -> list[Call]:
    streams = [skewed(len(expected), seconds, time.time_ns() + n) for n in range(connections)]
    with ThreadPoolExecutor(connections) as pool:
        return [
            c for calls in pool.map(partial(call_each, server, expected), streams) for c in calls
        ]


def report_latency(server: Server, calls: list[Call], title: str, peer_ms: float) -> None:
    """A request was cold if the log has its model loading while it waited."""
    loads: dict[int, list[float]] = {}
    for moment, model in re.findall(r"I(\d+ \S+) Model `m(\d+)` is loaded", server.log.read_text()):
        when = datetime.strptime(f"{datetime.now(UTC).year}{moment}+0000", "%Y%m%d %H:%M:%S.%f%z")
        loads.setdefault(int(model), []).append(when.timestamp())
    took: dict[bool, list[float]] = {True: [], False: []}
    for call in calls:
        cold = any(call.sent <= when <= call.ended for when in loads.get(call.model, ()))
        took[cold].append((call.ended - call.sent) * 1000)
    cold_ms = median(took[True])
    print(
        f"{title}: {len(calls)} requests, {sum(not call.right for call in calls)} failed, "
        f"{len(took[True])} cold; cold median {cold_ms:.0f} ms, "
        f"p99 {np.percentile(took[True], 99):.0f} ms, ratio {peer_ms / cold_ms:.1f}; "
        f"warm median {median(took[False]):.1f} ms",
        flush=True,
    )


def report_memory(server: Server, expected: list[float], seconds: float, budget: float) -> None:
    """The server is held still for each sample, or models would come and go while it is taken."""
    samples, counts = [], []
    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(traffic, server, expected, 8, seconds)
        while not calls.done():
            time.sleep(0.5)
            server.process.suspend()
            try:
                samples.append(memory_mb(server.process))
                counts.append(len(server.process.children(recursive=True)) - 1)
            finally:
                server.process.resume()
    print(
        f"memory: budget {budget:.0f} MB, median {median(samples):.0f}, peak {max(samples):.0f} in "
        f"{len(samples)} samples; {median(counts):.0f} models loaded; "
        f"{sum(not call.right for call in calls.result())} failed"
    )


def new_process_ms(file: Path) -> float:
    """What a cold model costs a server that starts an interpreter for it."""
    began = time.monotonic()
    code = f"import joblib, sys; joblib.load(sys.argv[1]).predict({ROW})"
    subprocess.run([sys.executable, "-c", code, file], check=True)
    return (time.monotonic() - began) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "models")
        folder.mkdir()
        expected, tenth = train(folder, args.models), range(args.models // 10)
        with serving(folder) as server:
            call_each(server, expected, iter([*tenth] * 3))
            budget = memory_mb(server.process)
        peer_ms = median(new_process_ms(folder / f"m{n}.joblib") for n in range(2 * len(KINDS)))
        print(f"{len(tenth)} models take {budget:.0f} MB; a new process takes {peer_ms:.0f} ms")
        with serving(folder, f"--memory-budget={budget:.0f}MiB") as server:
            call_each(server, expected, reversed(tenth))
            for connections in (1, 4, 8):
                calls = traffic(server, expected, connections, args.seconds)
                report_latency(server, calls, f"connections {connections}", peer_ms)
            report_memory(server, expected, args.seconds, budget)


if __name__ == "__main__":
    main()
