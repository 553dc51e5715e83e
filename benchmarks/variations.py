"""Measure modelport beside itself, with one thing changed. See docs/performance.md."""

import argparse
import sys
from dataclasses import replace
from functools import partial

from peers import OURS, Peer, Place, at_its_best, modelport, running
from rounds import in_turns, report
from servers import Server

from modelport.server.run import allow_files

SECONDS = 2


def compare(name: str, changed: Server, baseline: Server, seconds: int = 1) -> None:
    """The machine's speed drifts, so many short rounds are best where responses come quickly."""
    rounds = 15 if seconds == 1 else 5
    in_turns(partial(changed.load, 1), partial(baseline.load, 1), 1)
    pairs = in_turns(
        lambda: changed.load(seconds).rate, lambda: baseline.load(seconds).rate, rounds
    )
    report(name, "requests/s", pairs, "as usual")


def dialects() -> None:
    workload = at_its_best(OURS, "w1")
    with running(OURS, workload) as server:
        for name, path, form in (
            ("SageMaker", "/invocations", "rows"),
            ("TorchServe", "/predictions/m", "rows"),
            ("KServe v1", "/v1/models/m:predict", "instances"),
        ):
            compare(name, server.asked(replace(workload, path=path, form=form)), server)


def crowds() -> None:
    def among_many(place: Place) -> list[str]:
        for number in range(199):
            place.workload.write_repository(place.folder / "models", name=f"idle{number}")
        return modelport(place)

    workload = at_its_best(OURS, "w1")
    allow_files(4096)
    with running(OURS, workload) as server:
        compare("1,000 connections", server.asked(replace(workload, connections=1000)), server)
        with running(Peer(among_many), workload) as crowded:
            crowded.load(10)  # the others are still loading
            compare("199 idle models", crowded, server)


def defaults() -> None:
    def bare(place: Place) -> list[str]:
        return [sys.executable, "-m", "modelport", "serve", "m.onnx", *place.addresses()]

    for name, seconds in (("w4", SECONDS), ("w5", 2 * SECONDS)):
        workload = at_its_best(OURS, name)
        with running(Peer(bare), workload) as untuned, running(OURS, workload) as tuned:
            compare(f"{name}, untuned", untuned, tuned, seconds)


def fronts() -> None:
    for name in ("w1", "w2", "w3-binary", "w3-json"):
        workload = at_its_best(OURS, name)
        with (
            running(OURS, workload, "", "--http-workers=2") as two,
            running(OURS, workload, "", "--http-workers=1") as one,
        ):
            compare(f"{name}, 2 front-end processes", two, one, SECONDS)
            others = two.process.children(recursive=True)
            own = [each for each in others if "frontends" in " ".join(each.cmdline())]
            groups = {"engine": [two.process], "front ends": own, "model": set(others) - set(own)}
            before = {k: sum(sum(p.cpu_times()[:2]) for p in v) for k, v in groups.items()}
            count = two.load(5).rate * 5
            for group, members in groups.items():
                took = sum(sum(p.cpu_times()[:2]) for p in members) - before[group]
                print(f"{name}: CPU time of a request in the {group}: {took / count * 1e6:.1f} us")


def main() -> None:
    parts = {part.__name__: part for part in (dialects, crowds, defaults, fronts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    for name in parser.parse_args().names or parts:
        parts[name]()


if __name__ == "__main__":
    main()
