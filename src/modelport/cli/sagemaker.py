"""`modelport sagemaker`. Its `serve` is `modelport serve`, with flags from the environment."""

import argparse
import logging
import os
import shlex
from collections.abc import Callable

from modelport.cli import serve
from modelport.cli.flags import values
from modelport.core.errors import SetupError

log = logging.getLogger(__name__)

_SERVING = """\
Serve /opt/ml/model as a SageMaker container does: /ping and /invocations on port 8080, or the
multi-model calls if SAGEMAKER_MULTI_MODEL is true. The flags of `modelport serve` win over the
SAGEMAKER_* variables. --model-name also picks the model of a repository that responds."""
_TRAINING = """\
Run the training job that SageMaker has laid out under /opt/ml, which MODELPORT_ML_ROOT moves."""
HELP = "be a SageMaker container's entry point"
DESCRIPTION = "Be the entry point of a SageMaker container, for serving or for training."
EXAMPLES = """\
examples:
  modelport sagemaker serve
  MODELPORT_ML_ROOT=./ml MODELPORT_HOST=127.0.0.1 modelport sagemaker serve --model-name churn"""

_SWITCH, _PORT = values.boolean, values.integer(0, 65535)
_FLAGS: dict[str, tuple[str, Callable[[str], object]]] = {
    "SAGEMAKER_BIND_TO_PORT": ("--sagemaker-port", _PORT),
    "SAGEMAKER_SAFE_PORT_RANGE": ("--sagemaker-safe-port-range", values.port_range),
    "SAGEMAKER_STARTUP_TIMEOUT": ("--load-timeout", values.seconds),
    "SAGEMAKER_TRITON_ALLOW_GRPC": ("--allow-grpc", _SWITCH),
    "SAGEMAKER_TRITON_GRPC_PORT": ("--grpc-port", _PORT),
    "SAGEMAKER_TRITON_ALLOW_METRICS": ("--allow-metrics", _SWITCH),
    "SAGEMAKER_TRITON_METRICS_PORT": ("--metrics-port", _PORT),
    "SAGEMAKER_TRITON_LOG_VERBOSE": ("--log-verbose", values.level),
    "SAGEMAKER_TRITON_LOG_INFO": ("--log-info", _SWITCH),
    "SAGEMAKER_TRITON_LOG_WARNING": ("--log-warning", _SWITCH),
    "SAGEMAKER_TRITON_LOG_ERROR": ("--log-error", _SWITCH),
}
_UNUSED = """
    TRITON_BUFFER_MANAGER_THREAD_COUNT TRITON_THREAD_COUNT TRITON_SHM_DEFAULT_BYTE_SIZE
    TRITON_SHM_GROWTH_BYTE_SIZE TRITON_TENSORFLOW_VERSION TRITON_MODEL_LOAD_GPU_LIMIT
    TRITON_DISABLE_MODEL_NAMESPACING MODEL_SERVER_VMARGS TS_BATCH_SIZE TS_MAX_BATCH_DELAY
    TS_MAX_WORKERS HANDLER INFERENCE_ENSEMBLE
"""
_ADDITIONAL_ARGS = "SAGEMAKER_TRITON_ADDITIONAL_ARGS"


def add_arguments(group: argparse.ArgumentParser) -> None:
    commands = group.add_subparsers(dest="action", required=True, metavar="COMMAND")
    parser = commands.add_parser(
        "serve",
        help="serve the model under /opt/ml",
        description=_SERVING,
        usage="modelport sagemaker serve [flags]",
        epilog=EXAMPLES,
    )
    parser.set_defaults(serve_parser=parser, paths=[])
    serve.add_flags(parser)
    commands.add_parser(
        "train",
        help="run the job under /opt/ml",
        description=_TRAINING,
        epilog="examples:\n  MODELPORT_ML_ROOT=./ml modelport sagemaker train",
    )


def run(args: argparse.Namespace) -> int:
    return _train(args) if args.action == "train" else _serve(args)


def _train(args: argparse.Namespace) -> int:
    from modelport.formats import ml_root
    from modelport.training import launcher

    if args.paths:
        raise SetupError(f"`sagemaker train` takes no path; use `modelport train {args.paths[0]}`")
    return launcher.run(ml_root.root())


def _serve(args: argparse.Namespace) -> int:
    if args.paths:
        raise SetupError(
            f"`sagemaker serve` takes no path; use `modelport serve {args.paths[0]}`, "
            "or move /opt/ml with MODELPORT_ML_ROOT"
        )
    args, rest = args.serve_parser.parse_known_args([*_from_environment(), *args.words[2:]])
    if rest:
        raise SetupError(
            f"{_ADDITIONAL_ARGS} has `{rest[0]}`, which is no flag of `modelport serve`"
        )
    return serve.start(args, True, _warn_of_unused)


def _from_environment() -> list[str]:
    from modelport.server import sagemaker_env

    level = sagemaker_env.log_level()
    words = [
        *("--allow-sagemaker=true", "--allow-http=false", "--allow-grpc=false"),
        *("--allow-metrics=false", "--model-control-mode=explicit"),
        f"--http-address={sagemaker_env.text('MODELPORT_HOST') or '0.0.0.0'}",
        f"--log-info={level <= logging.INFO}",
        f"--log-warning={level <= logging.WARNING}",
    ]
    for name, (flag, check) in _FLAGS.items():
        if value := sagemaker_env.text(name):
            try:
                check(value)
            except argparse.ArgumentTypeError as error:
                raise SetupError(f"{name}: {error}") from None
            words.append(f"{flag}={value}")
    try:
        return [*words, *shlex.split(sagemaker_env.text(_ADDITIONAL_ARGS))]
    except ValueError as error:
        raise SetupError(f"{_ADDITIONAL_ARGS} cannot be split into words: {error}") from None


def _warn_of_unused() -> None:
    names = [f"SAGEMAKER_{name}" for name in _UNUSED.split()]
    if unused := [name for name in names if os.environ.get(name)]:
        log.warning("These variables have no effect here: %s", ", ".join(unused))
