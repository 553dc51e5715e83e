"""`modelport bench`."""

import argparse
from collections.abc import Callable
from functools import partial

from modelport.cli.flags import tool_flags, values

_EXAMPLES = """\
examples:
  modelport bench http://localhost:8000 resnet --html report.html
  modelport bench grpc://localhost:8001 bert --shape input_ids=1,128 --concurrency 1,8,32
  modelport bench http://localhost:8000 iris --input flowers.csv --rate 500,1000,2000
  modelport bench http://localhost:8000/v1 llama --input prompts.txt

With neither --concurrency nor --rate, the callers double until that gains nothing."""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "bench",
        help="measure a model's throughput and latency",
        description="Put a load on a model of any v2 or OpenAI server.",
        epilog=_EXAMPLES,
    )
    parser.set_defaults(run=_run, paths=[])
    add = parser.add_argument
    tool_flags.add_target(parser)
    load = parser.add_mutually_exclusive_group().add_argument
    load(
        "--concurrency",
        metavar="N,...",
        type=lambda text: [values.integer(1, 10_000)(word.strip()) for word in text.split(",")],
        default=[],
        help="a closed loop: so many callers, each of which waits for its answer",
    )
    load(
        "--rate",
        metavar="N,...",
        type=_rates,
        default=[],
        help="an open loop: so many requests a second, whatever is answered",
    )
    add("--seconds", metavar="TIME", type=values.duration, default=5, help="a level (default: 5)")
    add("--warmup", metavar="SECONDS", type=values.seconds, default=1, help="before (default: 1)")
    tool_flags.add_inputs(parser)
    tool_flags.add_encoding(parser)
    add("--max-tokens", metavar="N", type=values.integer(1), help="for OpenAI's (default: 128)")
    tool_flags.add_requests(parser)
    tool_flags.add_json(parser)
    add("--html", metavar="FILE", help="also write a page with a plot")


def _rates(text: str) -> list[float]:
    rates = list(map(tool_flags.amount, text.split(",")))
    if not all(0 < rate <= 1e6 for rate in rates):
        raise argparse.ArgumentTypeError("expected rates above 0, and up to a million")
    return rates


def _run(given: argparse.Namespace) -> int:
    from modelport.tools import clients
    from modelport.tools.bench import command
    from modelport.tools.bench.target import RequestOptions

    order = command.BenchOptions(
        url=clients.parse_url(given.url),
        model=given.model,
        request_options=RequestOptions(
            given.input, dict(given.shape), given.encoding, given.max_tokens
        ),
        headers=dict(given.header),
        concurrencies=given.concurrency,
        rates=given.rate,
        seconds=given.seconds,
        warmup=given.warmup,
        timeout=given.timeout,
        json_file=given.json,
        html_file=given.html,
    )
    return tool_flags.run(given, partial(command.run, order))
