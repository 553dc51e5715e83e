"""`modelport gateway`."""

import argparse
import dataclasses
from collections.abc import Callable

from modelport.cli.flags import serve_flags, values
from modelport.core.errors import SetupError
from modelport.server.settings import CONNECTIONS
from modelport.telemetry.json_lines import default_format

_EXAMPLES = """\
examples:
  ENV_AWS_ENDPOINTS_FILE=endpoints.txt modelport gateway
  MODELPORT_API_KEYS=$KEY modelport gateway --config litellm.yaml --host 0.0.0.0"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "gateway",
        help="route OpenAI requests to SageMaker and other endpoints",
        description="Route OpenAI requests to SageMaker endpoints and OpenAI-compatible servers.",
        epilog=_EXAMPLES,
    )
    parser.set_defaults(run=_run, paths=[])

    def add(flag: str, metavar: str, kind: Callable[[str], object], usual: int, what: str) -> None:
        text = f"{what} (default: {usual})"
        parser.add_argument(flag, metavar=metavar, type=kind, default=usual, help=text)

    parser.add_argument("--config", metavar="FILE", help="a LiteLLM config")
    parser.add_argument(
        "--host", help="the address to bind (default: MODELPORT_HOST, or 127.0.0.1)"
    )
    add("--port", "N", values.integer(0, 65535), 8080, "0 picks a free one")
    parser.add_argument(
        "--allow-anonymous", action="store_true", help="serve beyond loopback with no key"
    )
    parser.add_argument(
        "--balance",
        choices=("round-robin", "least-busy"),
        help="among a model's upstreams (default: round-robin)",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_some_seconds,
        help="for connecting to an upstream, and for each read (default: 180)",
    )
    add("--max-requests", "N", values.integer(1, 10**6), 1000, "open at once; more get a 503")
    add("--max-body-size", "N", values.integer(1), 64 << 20, "bytes in a request")
    add("--exit-timeout-secs", "SECONDS", values.seconds, 30, "for requests to end after a signal")
    parser.add_argument(
        "--log-format",
        choices=("default", "json"),
        help="of a line (default: MODELPORT_LOG_FORMAT)",
    )
    serve_flags.add_setting(serve_flags.add_groups(parser, CONNECTIONS), "http_workers")


def _some_seconds(text: str) -> float:
    if not (seconds := values.seconds(text)):
        raise argparse.ArgumentTypeError("expected more than 0 seconds")
    return seconds


def _run(given: argparse.Namespace) -> int:
    import uvloop

    from modelport.server import gateway, run, settings

    if given.paths:
        raise SetupError(f"`{given.paths[0]}` is no flag; a config goes after --config")
    names = [field.name for field in dataclasses.fields(gateway.GatewayOptions)]
    options = gateway.GatewayOptions(**{name: getattr(given, name) for name in names})
    with gateway.open_log((given.log_format or default_format()) == "json") as access_log:
        server = gateway.GatewayServer(
            options, settings.from_flags(settings.NetworkSettings, given), access_log
        )
        return uvloop.run(run.run(server, server.start))
