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
    """The arguments of `modelport bench`."""

    url: SplitResult
    model: str
    request_options: RequestOptions
    headers: clients.Headers
    concurrencies: Sequence[int]
    rates: Sequence[float]
    seconds: float
    warmup: float
    timeout: float
    json_file: str | None
    html_file: str | None


async def run(options: BenchOptions) -> int:
    """Return 1 if a request failed. After Ctrl-C, the reports have the finished levels."""
    piped = "-" in (options.json_file, options.html_file)
    show = partial(print, file=sys.stderr if piped else sys.stdout, flush=True)
    url, model = options.url, options.model
    opening = sweep.open_target(
        url, model, options.request_options, options.headers, options.timeout
    )
    async with opening as target:
        report, tokens = BenchReport(url.geturl(), model, target.description), target.streams
        show(f"`{terminal.plain(model)}` at {report.url}: {target.description}")
        try:
            loads = options.concurrencies, options.rates
            async for level in sweep.levels(target, options.seconds, options.warmup, *loads):
                row = cells(level, tokens)
                if not report.levels:
                    show(showing.row([*row], [*row]))
                show(showing.row([*row.values()], [*row]))
                report.levels.append(level)
        finally:
            for note in report.notes():
                show(note)
            if options.json_file and report.levels:
                showing.write(options.json_file, report.json())
            if options.html_file and report.levels:
                showing.write(options.html_file, report.html(tokens))
    return int(any(level.errors for level in report.levels))
