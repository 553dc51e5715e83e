"""`modelport serve`."""

import argparse
from collections.abc import Callable
from functools import partial

from modelport.cli import starting
from modelport.cli.flags import serve_flags, triton_flags
from modelport.core.errors import SetupError
from modelport.server import output, settings
from modelport.telemetry.json_lines import default_format

_EXAMPLES = """\
examples:
  modelport serve model.onnx
  modelport serve classifier.joblib handler.py --instances 2
  modelport serve handler.py --reload
  modelport serve model.tar.gz
  modelport serve ./tenants --on-demand --memory-budget 4GiB
  modelport serve --model-repository ./models --http-address 0.0.0.0
  modelport serve --model-repository s3://bucket/models --model-control-mode poll

The other flags of tritonserver are accepted; the log names those that have no effect."""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "serve",
        help="serve model files or a Triton model repository",
        description="Serve model files or a Triton model repository over HTTP and gRPC.",
        usage="modelport serve [PATH ...] [flags]",
        epilog=_EXAMPLES,
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a model file, a model's folder, a repository, or the URL of one",
    )
    add_flags(parser)


def add_flags(parser: argparse.ArgumentParser) -> None:
    serve_flags.add_flags(parser)
    triton_flags.add_flags(parser)


def run(given: argparse.Namespace) -> int:
    if not given.paths and not given.model_repository:
        raise SetupError("nothing to serve; give a model file, or --model-repository DIR")
    return start(given, False, lambda: None)


@output.relayed()
def start(given: argparse.Namespace, is_container: bool, on_ready: Callable[[], None]) -> int:
    """Serve until a signal comes. SageMaker's container also serves what is under /opt/ml."""
    from modelport.system import machine

    threads = given.threads or max(1, machine.cores() // (given.instances or 1))
    with starting.prestart_and_import(
        "modelport.server.model_server", "modelport.worker.loop", threads
    ):
        return _serve(given, is_container, on_ready)


def _serve(given: argparse.Namespace, is_container: bool, on_ready: Callable[[], None]) -> int:
    # Imported here, so that `--help` does not wait for numpy.
    import msgspec
    import uvloop

    from modelport.engine.workers import prestart
    from modelport.server import sagemaker_env
    from modelport.server.model_server import ModelServer
    from modelport.server.run import run as run_server
    from modelport.telemetry import logs
    from modelport.telemetry.logs import LogSettings

    def ready() -> None:
        prestart.discard_unused()
        triton_flags.warn(given)
        on_ready()

    log_settings = LogSettings(
        given.log_file,
        given.log_info,
        given.log_warning,
        given.log_error,
        given.log_verbose,
        given.log_format or default_format(),
    )
    logs.configure(log_settings)
    network = settings.from_flags(settings.NetworkSettings, given)
    chosen = settings.from_flags(settings.Settings, given)
    hosting = sagemaker_env.read(chosen, is_container)
    if is_container:
        chosen = msgspec.structs.replace(chosen, model_name="")
    server = ModelServer(given.paths, chosen, log_settings, hosting)
    status = uvloop.run(run_server(server, partial(server.start, network, ready)))
    if status and given.log_file:
        raise SetupError(f"stopped on an error; see {given.log_file}")
    return status
