"""Measure modelport beside its peers, and beside bare onnxruntime. See docs/performance.md."""

import argparse
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import chart
import numpy as np
from peers import OURS, PEERS, at_its_best, running
from rounds import in_turns, report
from servers import Server, memory_mb
from workloads import CORES, WORKLOADS, session

CHARTED = {
    "w1": "16 floats, HTTP",
    "w2": "16 floats, gRPC",
    "w3-binary": "An image, binary",
    "w3-grpc": "An image, gRPC",
    "w3-json": "An image, JSON",
    "w4": "A small ONNX network",
    "w5": "MiniLM",
}


def beside_peers(name: str, peers: Path, seconds: int, rounds: int) -> dict[str, float]:
    """Gives our rate over each peer's. One that is far behind after a round gets no more."""
    ratios = {}
    seconds *= 2 if name == "w5" else 1  # whose responses come in bursts
    with running(OURS, at_its_best(OURS, name)) as ours:
        ours.load(1)
        for title, peer in PEERS.items():
            if WORKLOADS[name].wire not in peer.wires:
                continue
            with running(peer, at_its_best(peer, name), peers) as theirs:
                theirs.load(peer.warm_seconds)
                loads = partial(ours.load, seconds), partial(theirs.load, seconds)
                pairs = in_turns(*loads, 1)
                if title == "Triton" or pairs[0][0].rate < 2 * pairs[0][1].rate:
                    pairs += in_turns(*loads, rounds - 1)
            ratios[title] = report(name, "requests/s", [(a.rate, b.rate) for a, b in pairs], title)
            if WORKLOADS[name].connections == 1:
                report(name, "median ms", [(a.p50_ms, b.p50_ms) for a, b in pairs], title)
            report(name, "p99 ms", [(a.p99_ms, b.p99_ms) for a, b in pairs], title)
        if name == "w5":
            beside_bare(name, ours, seconds, rounds)
    return ratios


def beside_bare(name: str, server: Server, seconds: int, rounds: int) -> None:
    """The limit is one single-threaded session on each core, at its best batch size."""
    workload = WORKLOADS[name]
    sessions = [session(workload.onnx()) for _ in range(CORES)]

    def spin(batch: int, own: Any) -> float:
        feed, rows, began = {"x": np.repeat(workload.input(), batch, 0)}, 0, time.monotonic()
        while time.monotonic() < began + seconds:
            rows += len(own.run(None, feed)[0])
        return rows / (time.monotonic() - began)

    def bare(batch: int) -> float:
        with ThreadPoolExecutor(CORES) as pool:
            return sum(pool.map(partial(spin, batch), sessions))

    best = max((1, 8, 16, 32), key=bare)
    # The load's last batches are not counted, which matters less in a longer round.
    pairs = in_turns(lambda: server.load(2 * seconds).rate, partial(bare, best), rounds)
    report(name, "requests/s", pairs, f"onnxruntime at batch {best}")


def footprint(peers: Path, rounds: int) -> None:
    def measure(peer: Any) -> tuple[float, float]:
        with running(peer, at_its_best(peer, "w1-c1"), peers) as server:
            time.sleep(0.5)
            return server.start_seconds, memory_mb(server.process)

    for title, peer in PEERS.items():
        sides = partial(measure, OURS), partial(measure, peer)
        pairs = in_turns(*sides, rounds if title in ("Triton", "mosec") else 1)
        report("footprint", "start s", [(a[0], b[0]) for a, b in pairs], title)
        report("footprint", "idle MB", [(a[1], b[1]) for a, b in pairs], title)


def main() -> None:
    known = [*WORKLOADS, "footprint"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder of install_peers.sh")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="write an SVG there")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    for program in ("wrk", args.peers / "tritonserver"):
        if not shutil.which(program):
            parser.error(f"{program} is not installed; see docs/performance.md")
    if any(name != "lo" for _, name in socket.if_nameindex()):  # KServe binds every address
        parser.error("use `make bench-peers`, which allows no network but loopback")
    peers, ratios = args.peers.absolute(), {}
    for name in args.names or known:
        if name == "footprint":
            footprint(peers, args.rounds)
        else:
            ratios[name] = beside_peers(name, peers, args.seconds, args.rounds)
    if args.chart and CHARTED.keys() <= ratios.keys():
        args.chart.write_text(chart.svg({title: ratios[name] for name, title in CHARTED.items()}))


if __name__ == "__main__":
    main()
