"""`modelport score`."""

import argparse
import codecs
import logging
import signal
from collections.abc import Callable
from pathlib import Path

from modelport.cli.flags import tool_flags

_EXAMPLES = """\
examples:
  modelport score churn.joblib customers.csv --output scores.csv --keep id
  modelport score ./mlflow-model rows.parquet -o scores.parquet --outputs predict,predict_proba"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "score",
        help="predict for every row of a file, with no running server",
        description="Predict for every row of a CSV, JSON Lines or Parquet file, in its order.",
        epilog=_EXAMPLES,
    )
    parser.set_defaults(run=_run, paths=[])
    add = parser.add_argument
    add("model", metavar="MODEL", help="a table model's file, folder or URL")
    add("input", metavar="INPUT", type=Path, help="a .csv, .tsv, .jsonl or .parquet file")
    add("--output", "-o", metavar="FILE", type=Path, required=True, help="in any of those formats")
    add(
        "--keep",
        metavar="COLUMN",
        action="append",
        default=[],
        help="copy this column of the input; may be repeated",
    )
    add("--outputs", metavar="A,B", default="", help="the model's outputs (default: predict)")
    add("--workers", metavar="N", type=_count, help="processes (default: one for each core)")
    add("--encoding", metavar="NAME", type=_encoding, default="", help="of INPUT (default: UTF-8)")
    add("--split", action="store_true", help="score in parts, even with steps of your own")
    tool_flags.add_table_model_flags(parser)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) <= 1024):
        raise argparse.ArgumentTypeError(f"expected a number from 1 to 1024, not {text!r}")
    return int(text)


def _encoding(name: str) -> str:
    try:
        return name and codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is no known encoding") from None


def _run(given: argparse.Namespace) -> int:
    import asyncio

    from modelport.server.model_server import ModelServer
    from modelport.server.settings import Settings
    from modelport.system import machine
    from modelport.telemetry.logs import LogSettings
    from modelport.tools.score import command

    def host(workers: int) -> ModelServer:
        settings = Settings(
            instances=workers,
            threads=max(1, machine.cores() // workers),
            execution_timeout=0,
            max_queue_bytes=1 << 40,
            install_requirements=given.install_requirements,
            skops_trust=tuple(given.skops_trust),
        )
        return ModelServer([given.model], settings, LogSettings())

    options = command.ScoreOptions(
        host,
        given.input,
        given.output,
        list(dict.fromkeys(given.keep)),
        list(dict.fromkeys(filter(None, map(str.strip, given.outputs.split(","))))),
        given.workers,
        given.encoding,
        given.split,
    )

    async def work() -> int:
        """A signal cancels it, so that it removes its unfinished file."""
        task = asyncio.create_task(command.run(options))
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        try:
            return await task
        except asyncio.CancelledError:
            return 130

    logging.basicConfig(format="modelport: %(message)s")
    return tool_flags.run(given, work)
