"""`modelport check`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

from modelport.cli.flags import tool_flags, values

_EXAMPLES = """\
examples:
  modelport check model.onnx
  modelport check ./models --no-load --strict
  modelport check resnet.mar --input kitten.jpg --json

The exit status is 1 if there is an error."""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "check",
        help="say what a model is, and whether it will serve",
        description="Say what a model is, where it answers and what it lacks, and try it once.",
        epilog=_EXAMPLES,
    )
    parser.set_defaults(run=_run, paths=[])
    add = parser.add_argument
    add("path", metavar="PATH", help="a model or a repository, as for `modelport serve`")
    add("--no-load", action="store_true", help="only read the files, and run none of their code")
    add("--strict", action="store_true", help="fail on warnings too")
    add("--json", action="store_true", help="print JSON")
    add("--device", type=values.device, help="auto, cpu, gpu or gpu:N")
    add("--trust-remote-code", action="store_true", help="as for `modelport serve`")
    tool_flags.add_table_model_flags(parser)
    tool_flags.add_inputs(parser)


def _run(given: argparse.Namespace) -> int:
    from modelport.server import sagemaker_env
    from modelport.server.model_server import ModelServer, load_options
    from modelport.server.settings import Settings
    from modelport.telemetry.logs import LogSettings
    from modelport.tools.check import command

    settings = Settings(
        model_control_mode="explicit",
        device=given.device,
        trust_remote_code=given.trust_remote_code,
        install_requirements=given.install_requirements,
        skops_trust=tuple(given.skops_trust),
        no_replay=True,
    )
    options = load_options(settings, sagemaker_env.read(settings))
    host = None if given.no_load else partial(ModelServer, [given.path], settings, LogSettings())
    order = command.CheckOptions(
        given.path, options, host, given.input, dict(given.shape), given.strict, given.json
    )

    async def work() -> int:
        with _prints_aside():
            status, text = await command.run(order)
        print(text)
        return status

    return tool_flags.run(given, work)


@contextlib.contextmanager
def _prints_aside() -> Iterator[None]:
    """What a model prints must not get into the JSON."""
    own = os.dup(1)
    if not sys.stdout.isatty():
        os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(own, 1)
        os.close(own)
