"""Run the levels, show each as it ends, and write the reports."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from urllib.parse import SplitResult

from modelport.system import terminal
from modelport.tools import clients, showing
from modelport.tools.bench import sweep
from modelport.tools.bench.report import BenchReport, cells
from modelport.tools.bench.target import RequestOptions


@dataclass(frozen=True)
class BenchOptions:
    url: SplitResult
    model: str
    wishes: RequestOptions
    headers: clients.Headers
    callers: Sequence[int]
    rates: Sequence[float]
    seconds: float
    warmup: float
    timeout: float
    json_file: str | None
    html_file: str | None


async def run(order: BenchOptions) -> int:
    """The status is 1 if a request failed. After Ctrl-C, the reports have the finished levels."""
    piped = "-" in (order.json_file, order.html_file)
    say = partial(print, file=sys.stderr if piped else sys.stdout, flush=True)
    url, model = order.url, order.model
    async with sweep.reach(url, model, order.wishes, order.headers, order.timeout) as target:
        report, tokens = BenchReport(url.geturl(), model, target.about), target.streams
        say(f"`{terminal.plain(model)}` at {report.url}: {target.about}")
        try:
            loads = order.callers, order.rates
            async for level in sweep.levels(target, order.seconds, order.warmup, *loads):
                row = cells(level, tokens)
                if not report.levels:
                    say(showing.row([*row], [*row]))
                say(showing.row([*row.values()], [*row]))
                report.levels.append(level)
        finally:
            for note in report.notes():
                say(note)
            if order.json_file and report.levels:
                showing.write(order.json_file, report.json())
            if order.html_file and report.levels:
                showing.write(order.html_file, report.html(tokens))
    return int(any(level.errors for level in report.levels))
