"""`modelport serve`."""

import argparse
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelport.cli import triton_flags, values
from modelport.core.errors import SetupError

if TYPE_CHECKING:
    from modelport.app.settings import Settings

_EXAMPLES = """\
examples:
  modelport serve model.onnx
  modelport serve classifier.joblib handler.py --instances 2
  modelport serve --model-repository ./models --http-address 0.0.0.0

The other flags of tritonserver are accepted; the log names those that have no effect."""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "serve",
        help="serve model files or a Triton model repository",
        description="Serve model files or a Triton model repository over the v2 HTTP protocol.",
        usage="modelport serve [PATH ...] [flags]",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="a model file, a model's folder, or a repository"
    )
    _add_model_flags(parser.add_argument_group("models").add_argument)
    _add_network_flags(parser.add_argument_group("network").add_argument)
    _add_limit_flags(parser.add_argument_group("limits and failures").add_argument)
    _add_log_flags(parser.add_argument_group("log").add_argument)
    triton_flags.add_flags(parser)


def _switch(default: bool, what: str) -> dict[str, Any]:
    return {
        "type": values.boolean,
        "default": default,
        "metavar": "BOOL",
        "help": f"{what} (default: {str(default).lower()})",
    }


def _number(
    default: int | None, what: str, least: int = 1, most: int | None = None
) -> dict[str, Any]:
    shown = "" if default is None else f" (default: {default})"
    return {
        "type": values.integer(least, most),
        "default": default,
        "metavar": "N",
        "help": what + shown,
    }


def _add_model_flags(add: Callable[..., object]) -> None:
    add(
        "--model-repository",
        "--model-store",
        action="append",
        default=[],
        metavar="DIR",
        help="a Triton model repository; may be repeated",
    )
    add("--instances", **_number(None, "worker processes for each model", most=1024))
    add(
        "--threads",
        **_number(
            None,
            "threads in each worker (default: the cores, divided among the instances)",
            most=4096,
        ),
    )
    add(
        "--max-batch-size",
        **_number(
            None, "the most rows that are merged into one batch; 1 turns merging off", 0, 2**31 - 1
        ),
    )
    add("--device", type=values.device, help="auto, cpu, gpu (an instance on each) or gpu:N")
    add(
        "--model-config-name",
        default="",
        metavar="NAME",
        help="read configs/NAME.pbtxt where a model has it",
    )
    add(
        "--disable-auto-complete-config",
        action="store_true",
        help="do not complete configs from their models",
    )
    add("--strict-model-config", type=values.boolean, default=False, help=argparse.SUPPRESS)
    add(
        "--backend-config",
        type=values.backend_setting,
        action="append",
        default=[],
        metavar="BACKEND,KEY=VALUE",
        help="a setting for a backend; may be repeated",
    )
    add(
        "--model-control-mode",
        type=str.lower,
        choices=("none", "explicit", "poll"),
        default="none",
        help="with explicit, load only the models that --load-model names",
    )
    add(
        "--load-model",
        action="append",
        default=[],
        metavar="NAME",
        help="a model to load, or * for all; may be repeated",
    )
    add("--model-load-thread-count", **_number(4, "how many models load at once"))


def _add_network_flags(add: Callable[..., object]) -> None:
    add("--http-address", metavar="HOST", help="(default: MODELPORT_HOST, or else 127.0.0.1)")
    add("--http-port", **_number(8000, "0 picks a free port", 0, 65535))
    add("--metrics-address", metavar="HOST", help="(default: the HTTP address)")
    add("--metrics-port", **_number(8002, "0 picks a free port", 0, 65535))
    add("--allow-metrics", **_switch(True, "serve Prometheus metrics"))
    add("--allow-http", type=values.boolean, default=True, help=argparse.SUPPRESS)


def _add_limit_flags(add: Callable[..., object]) -> None:
    add("--http-max-input-size", **_number(256 << 20, "bytes in a request's body, once inflated"))
    add("--max-queue-size", **_number(10_000, "requests that may wait for each model"))
    add("--max-queue-bytes", **_number(1 << 30, "bytes of input that may wait for each model"))
    add(
        "--load-timeout",
        type=values.seconds,
        default=600,
        metavar="SECONDS",
        help="time for an instance to load and warm up (default: 600)",
    )
    add(
        "--exit-timeout-secs",
        type=values.seconds,
        default=30,
        metavar="SECONDS",
        help="time for requests to finish after SIGTERM (default: 30)",
    )
    add("--exit-on-error", **_switch(True, "exit if a model fails to load"))
    add("--strict-readiness", **_switch(True, "report ready only while every model is"))
    add(
        "--no-replay",
        action="store_true",
        help="never run a request again after its worker died or its batch raised",
    )


def _add_log_flags(add: Callable[..., object]) -> None:
    add(
        "--log-verbose",
        type=values.not_off,
        default=False,
        metavar="LEVEL",
        help="above 0, log models' verbose lines too",
    )
    for level in ("info", "warning", "error"):
        add(f"--log-{level}", **_switch(True, f"log {level} lines"))
    add(
        "--log-format",
        choices=("default", "ISO8601"),
        default="default",
        help="the form of timestamps",
    )
    add("--log-file", type=Path, metavar="FILE", help="log there, and not to standard error")


def run(given: argparse.Namespace) -> int:
    # Imported here, so that `--help` does not wait for numpy.
    import uvloop

    from modelport.app import logs
    from modelport.app.server import Server

    levels = {
        logging.DEBUG: given.log_verbose,
        logging.INFO: given.log_info,
        logging.WARNING: given.log_warning,
        logging.ERROR: given.log_error,
    }
    logs.configure(
        {level for level, on in levels.items() if on}, given.log_format == "ISO8601", given.log_file
    )
    server = Server(_settings(given))
    status = uvloop.run(server.run(lambda: triton_flags.warn(given)))
    if status and given.log_file:
        raise SetupError(f"stopped on an error; see {given.log_file}")
    return status


def _settings(given: argparse.Namespace) -> "Settings":
    from modelport.app.settings import Address, Settings
    from modelport.engine.model import Limits
    from modelport.formats.artifact import LoadOptions

    _refuse_impossible(given)
    host = given.http_address or os.environ.get("MODELPORT_HOST") or "127.0.0.1"
    chosen = given.model_control_mode == "explicit" and "*" not in given.load_model
    return Settings(
        paths=tuple(Path(path).expanduser() for path in given.paths),
        repositories=tuple(Path(path).expanduser() for path in given.model_repository),
        http=Address(host, given.http_port),
        metrics=Address(given.metrics_address or host, given.metrics_port)
        if given.allow_metrics
        else None,
        max_body=given.http_max_input_size,
        exit_timeout=given.exit_timeout_secs,
        exit_on_error=given.exit_on_error,
        strict_readiness=given.strict_readiness,
        only=frozenset(given.load_model) if chosen else None,
        options=LoadOptions(
            instances=given.instances,
            threads=given.threads,
            max_batch_size=given.max_batch_size,
            device=given.device,
            auto_complete=not (given.disable_auto_complete_config or given.strict_model_config),
            config_name=given.model_config_name,
            backend_config=dict(given.backend_config),
        ),
        limits=Limits(
            max_queue_size=given.max_queue_size,
            max_queue_bytes=given.max_queue_bytes,
            load_timeout=given.load_timeout,
            load_threads=given.model_load_thread_count,
            replay=not given.no_replay,
        ),
    )


def _refuse_impossible(given: argparse.Namespace) -> None:
    if not given.paths and not given.model_repository:
        raise SetupError("nothing to serve; give a model file, or --model-repository DIR")
    for path in (*given.paths, *given.model_repository):
        if "://" in path:
            raise SetupError(f"{path} is a URL; only local paths are supported")
    if not given.allow_http:
        raise SetupError(
            "--allow-http=false leaves nothing to serve on, since gRPC is not supported"
        )
    if given.load_model and given.model_control_mode != "explicit":
        raise SetupError("--load-model needs --model-control-mode explicit")
    if vars(given)["http-restricted-api"]:
        raise SetupError(
            "--http-restricted-api is not supported, and serving without it would leave those "
            "routes open"
        )
