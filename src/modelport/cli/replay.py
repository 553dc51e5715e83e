"""`modelport replay`."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from modelport.cli.flags import tool_flags, values

_EXAMPLES = """\
examples:
  modelport serve ./models --record traffic.jsonl
  modelport replay traffic.jsonl --old http://triton:8000 --new http://localhost:8000"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "replay",
        help="compare two servers on recorded requests",
        description="Send recorded requests to two servers, and report the answers that differ.",
        epilog=_EXAMPLES,
    )
    parser.set_defaults(run=_run, paths=[])
    add, number = parser.add_argument, tool_flags.amount
    add("file", metavar="FILE", type=Path, help="from `modelport serve --record`, or your own")
    for flag in ("--old", "--new"):
        add(flag, metavar="URL", action="append", required=True, help="repeat it for grpc://")
    add("--rtol", metavar="X", type=number, default=1e-4, help="relative (default: 1e-4)")
    add("--atol", metavar="X", type=number, default=1e-6, help="absolute (default: 1e-6)")
    add("--ignore", metavar="NAME", action="append", default=[], help="a field or an output")
    add(
        "--concurrency",
        metavar="N",
        type=values.integer(1, 10_000),
        default=1,
        help="requests at once; only 1 keeps their order (default: 1)",
    )
    tool_flags.add_requests(parser)
    tool_flags.add_json(parser)


def _run(given: argparse.Namespace) -> int:
    from modelport.tools import clients
    from modelport.tools.replay import command
    from modelport.tools.replay.differences import Tolerance

    order = command.ReplayOptions(
        file=given.file,
        old=list(map(clients.parse_url, given.old)),
        new=list(map(clients.parse_url, given.new)),
        headers=dict(given.header),
        tolerance=Tolerance(given.rtol, given.atol, given.ignore),
        concurrency=given.concurrency,
        timeout=given.timeout,
        json_file=given.json,
    )
    return tool_flags.run(given, partial(command.run, order))
