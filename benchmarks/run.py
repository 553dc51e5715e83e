"""Measure modelport beside Triton, and beside bare onnxruntime. See docs/performance.md."""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any, TypeVar

import numpy as np
from servers import memory_mb, running
from wires import Result
from workloads import CORES, WORKLOADS, Workload, minilm_session

MODELPORT = [sys.executable, "-m", "modelport", "serve"]
T = TypeVar("T")


def in_turns(ours: Callable[[], T], theirs: Callable[[], T], rounds: int) -> list[tuple[T, T]]:
    """Who goes first alternates, so that a machine's drift falls on both alike."""
    return [(ours(), theirs()) if n % 2 else (theirs(), ours())[::-1] for n in range(rounds)]


def report(name: str, unit: str, pairs: list[tuple[float, float]], peer: str) -> None:
    """A ratio above 1 always means that modelport is better."""
    ratios = [a / b if unit.endswith("/s") else b / a for a, b in pairs]
    ours, theirs = (median(side) for side in zip(*pairs, strict=True))
    print(
        f"{name:10} {unit:11} modelport {ours:<9.5g} {peer} {theirs:<9.5g} "
        f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def beside_triton(name: str, triton: list[str], seconds: int, rounds: int) -> None:
    with running(MODELPORT, WORKLOADS[name]) as ours, running(triton, WORKLOADS[name]) as theirs:
        in_turns(partial(ours.load, 1), partial(theirs.load, 1), 1)
        pairs: list[tuple[Result, Result]] = in_turns(
            partial(ours.load, seconds), partial(theirs.load, seconds), rounds
        )
    report(name, "requests/s", [(a.rate, b.rate) for a, b in pairs], "Triton")
    report(name, "median ms", [(a.p50_ms, b.p50_ms) for a, b in pairs], "Triton")
    report(name, "p99 ms", [(a.p99_ms, b.p99_ms) for a, b in pairs], "Triton")


def beside_bare(name: str, workload: Workload, seconds: int, rounds: int) -> None:
    """The limit is one single-threaded session on each core, at its best batch size."""
    sessions = [minilm_session() for _ in range(CORES)]

    def spin(batch: int, session: Any) -> float:
        feed, rows, began = {"x": np.repeat(workload.input(), batch, 0)}, 0, time.monotonic()
        while time.monotonic() < began + seconds:
            rows += len(session.run(None, feed)[0])
        return rows / (time.monotonic() - began)

    def bare(batch: int) -> float:
        with ThreadPoolExecutor(CORES) as pool:
            return sum(pool.map(partial(spin, batch), sessions))

    best = max((1, 8, 16, 32), key=bare)
    with running(MODELPORT, workload) as server:
        server.load(2)
        pairs = in_turns(lambda: server.load(seconds).rate, partial(bare, best), rounds)
    report(name, "requests/s", pairs, f"onnxruntime at batch {best}")


def footprint(triton: list[str], rounds: int) -> None:
    def measure(command: list[str]) -> tuple[float, float]:
        with running(command, WORKLOADS["w1-c1"]) as server:
            time.sleep(1)
            return server.start_seconds, memory_mb(server.process)

    pairs = in_turns(partial(measure, MODELPORT), partial(measure, triton), rounds)
    report("footprint", "start s", [(a[0], b[0]) for a, b in pairs], "Triton")
    report("footprint", "idle MB", [(a[1], b[1]) for a, b in pairs], "Triton")


def main() -> None:
    known = [*WORKLOADS, "footprint"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument(
        "--triton", default="tritonserver", help="the program; see install_triton.sh"
    )
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    names = given.names or known
    if unknown := set(names) - set(known):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    for program in ["wrk", "h2load", *([given.triton] if names != ["w5"] else [])]:
        if not shutil.which(program):
            parser.error(f"{program} is not installed; see docs/performance.md")
    triton = [os.path.abspath(shutil.which(given.triton) or given.triton)]
    for name in names:
        if name == "footprint":
            footprint(triton, given.rounds)
        elif WORKLOADS[name].model == "minilm":
            beside_bare(name, WORKLOADS[name], given.seconds, given.rounds)
        else:
            beside_triton(name, triton, given.seconds, given.rounds)


if __name__ == "__main__":
    main()
