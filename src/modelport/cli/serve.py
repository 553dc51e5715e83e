"""`modelport serve`."""

import argparse
from collections.abc import Callable

from modelport.app import settings
from modelport.cli import serve_flags, triton_flags
from modelport.core.errors import SetupError

_EXAMPLES = """\
examples:
  modelport serve model.onnx
  modelport serve classifier.joblib handler.py --instances 2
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
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a model file, a model's folder, a repository, or the URL of one",
    )
    serve_flags.add_flags(parser)
    triton_flags.add_flags(parser)


def run(given: argparse.Namespace) -> int:
    # Imported here, so that `--help` does not wait for numpy.
    import uvloop

    from modelport.app import foreground, logs
    from modelport.app.node import Node
    from modelport.protocols.v2.log_settings import LogSettings

    if not given.paths and not given.model_repository:
        raise SetupError("nothing to serve; give a model file, or --model-repository DIR")
    log_settings = LogSettings(
        given.log_file,
        given.log_info,
        given.log_warning,
        given.log_error,
        given.log_verbose,
        given.log_format,
    )
    logs.configure(log_settings)
    network = _chosen(settings.Network, given)
    node = Node(given.paths, _chosen(settings.Settings, given), log_settings)
    status = uvloop.run(foreground.run(node, network, lambda: triton_flags.warn(given)))
    if status and given.log_file:
        raise SetupError(f"stopped on an error; see {given.log_file}")
    return status


def _chosen(kind: type[settings.Kind], given: argparse.Namespace) -> settings.Kind:
    values = {name: getattr(given, name) for name in kind.__struct_fields__}
    return settings.read(kind, {name: v for name, v in values.items() if v is not None})
