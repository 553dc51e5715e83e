"""`modelport tune`."""

import argparse
from collections.abc import Callable
from functools import partial

from modelport.cli.flags import tool_flags, values

_EXAMPLES = """\
examples:
  modelport tune model.onnx --p99 50ms
  modelport tune models/bert --p99 100ms --input request.json --write"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "tune",
        help="find a model's best instances, threads and batch size",
        description="Serve a model with one setting after another, and say which carries the most.",
        epilog=_EXAMPLES,
    )
    parser.set_defaults(run=_run, paths=[])
    add = parser.add_argument
    add("path", metavar="PATH", help="a model, as for `modelport serve`")
    add("--p99", metavar="TIME", type=_latency, help="the latency to keep within (default: any)")
    add("--model", metavar="NAME", help="which one, if PATH has several")
    add("--device", type=values.device, help="auto, cpu, gpu or gpu:N")
    add("--seconds", metavar="TIME", type=values.duration, default=2, help="a level (default: 2)")
    tool_flags.add_inputs(parser)
    tool_flags.add_encoding(parser)
    tool_flags.add_json(parser)
    add("--write", action="store_true", help="put the best into config.pbtxt, and keep a copy")


def _latency(text: str) -> float:
    if not text.strip()[-1:].isalpha():
        raise argparse.ArgumentTypeError(f"expected a time with its unit, as in 50ms, not {text!r}")
    return values.duration(text)


def _run(given: argparse.Namespace) -> int:
    from modelport.tools.bench.target import RequestOptions
    from modelport.tools.tune import command
    from modelport.tools.tune.trial import Subject

    subject = Subject(
        path=given.path,
        model=given.model,
        flags=["--device", given.device] if given.device else [],
        request_options=RequestOptions(given.input, dict(given.shape), given.encoding),
        p99_ms=given.p99 and round(1000 * given.p99, 6),
        seconds=given.seconds,
    )
    return tool_flags.run(given, partial(command.run, subject, given.json, given.write))
