"""Run the search, show each result as it comes, and say what to keep."""

import json
import shlex
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.system import machine
from modelport.system.terminal import plain
from modelport.tools import showing
from modelport.tools.showing import figure
from modelport.tools.tune import config_text, search
from modelport.tools.tune.trial import Subject, TrialResult

_HEADINGS = ("instances", "threads", "batch", "clients", "requests/s", "p50 ms", "p99 ms")


async def run(subject: Subject, json_file: str | None, write: bool) -> int:
    """Return 1 if no choice meets the latency, or else 0."""
    show = partial(print, file=sys.stderr if json_file == "-" else sys.stdout, flush=True)
    name, config = await subject.describe()
    file, cores = config_text.find(Path(subject.path), name), machine.cores()
    if write and file is None:
        raise SetupError(f"--write needs a config.pbtxt, and {subject.path} has none")
    show(f"`{plain(name)}` on {cores} cores, which the load shares. The first row is as it is now.")
    show(showing.row(_HEADINGS, _HEADINGS))
    results = []
    async for result in search.search(config, cores, partial(subject.attempt, name)):
        results.append(result)
        show(_row(result))
    chosen = search.best(results)
    within = f" with p99 within {subject.p99_ms:g} ms" if subject.p99_ms else ""
    if json_file:
        trials = [_fields(result) for result in results]
        best = _fields(chosen) if chosen.meets else None
        report = {"version": 1, "model": name, "p99_ms": subject.p99_ms, "best": best}
        showing.write(json_file, json.dumps(report | {"trials": trials}, indent=2) + "\n")
    if not (chosen.meets and chosen.level):
        show(f"\nNothing serves{within}. The closest:\n{_row(chosen)}")
        return 1

    before, choice = results[0], chosen.choice
    gain = ""
    if before.meets and before.level and before is not chosen:
        gain = f", {chosen.level.rate / before.level.rate:.2f} times as many as now"
    show(f"\nThe best{within}: {figure(chosen.level.rate)} requests/s{gain}.")
    if chosen.level.client_limited:
        show("* The client was the limit there, so the model may do more.")
    show("  " + shlex.join(["modelport", "serve", subject.path, *subject.flags, *choice.flags()]))
    if file is not None:
        show(f"Or, in {file}:\n  " + config_text.lines(choice).replace("\n", "\n  ").strip())
        if choice.threads != max(1, cores // choice.instances):
            show(f"and still pass --threads {choice.threads}.")
        if (choice.batch or 0) < (before.choice.batch or 0):
            show(f"A request with more than {choice.batch} rows is then rejected.")
        if write:
            show(f"That is written. The former file is {config_text.write(file, choice)}.")
    return 0


def _row(result: TrialResult) -> str:
    choice, level = result.choice, result.level
    cells = [str(choice.instances), str(choice.threads), str(choice.batch or "-"), *"----"]
    if level is not None:
        latency = level.latency_ms or {}
        rate = figure(level.rate) + ("*" if level.client_limited else "")
        cells[3:] = str(level.concurrency), rate, *(figure(latency.get(p)) for p in ("p50", "p99"))
    remark = "" if result.meets else f"  {plain(result.failure) or 'too slow'}"
    return showing.row(cells, _HEADINGS) + remark


def _fields(result: TrialResult) -> dict[str, object]:
    return result.choice._asdict() | {
        "meets": result.meets,
        "failure": result.failure or None,
        "level": result.level and asdict(result.level),
    }
