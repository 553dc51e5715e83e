"""The flags of `modelport serve`, some of which other commands share.

Their names and defaults are those of `server.settings`.
"""

import argparse
from collections.abc import Callable
from typing import Any

import msgspec

from modelport.cli.flags import values
from modelport.server.settings import NetworkSettings, Settings
from modelport.telemetry.json_lines import FORMATS

_DEFAULTS = msgspec.structs.asdict(Settings()) | msgspec.structs.asdict(NetworkSettings())


class _Group:
    """A flag that is not given is None, so that the default of its setting holds."""

    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self._add = parser.add_argument_group(title).add_argument

    def value(
        self, flag: str, metavar: str, what: str, kind: Callable[[str], object] = str, **more: Any
    ) -> None:
        default = _DEFAULTS.get(flag[2:].replace("-", "_"), more.get("default"))
        shown = "" if default in (None, "") else f" (default: {str(default).lower()})"
        self._add(flag, metavar=metavar, type=kind, help=what + shown, **more)

    def switch(self, flag: str, what: str, **more: Any) -> None:
        self.value(flag, "BOOL", what, values.boolean, **more)

    def number(self, flag: str, what: str, least: int = 1, most: int | None = None) -> None:
        self.value(flag, "N", what, values.integer(least, most))

    def seconds(self, flag: str, what: str) -> None:
        self.value(flag, "SECONDS", what, values.seconds)

    def choice(self, flag: str, what: str, *choices: str) -> None:
        self.value(flag, "|".join(choices), what, str.lower, choices=choices)

    def repeated(self, flag: str, metavar: str, what: str, *aliases: str) -> None:
        self._add(flag, *aliases, action="append", metavar=metavar, help=f"{what}; may be repeated")

    def bare(self, flag: str, what: str) -> None:
        self._add(flag, action="store_true", default=None, help=what)


def add_flags(parser: argparse.ArgumentParser) -> None:
    _models(_Group(parser, "models"))
    _network(_Group(parser, "network"))
    _access(_Group(parser, "access"))
    _limits(_Group(parser, "limits and failures"))
    add_shared_flags(parser)
    _log(_Group(parser, "log"))


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    """For every command that runs models."""
    add = _Group(parser, "deadlines, workers and bodies")
    add.seconds("--execution-timeout", "time for a call to a model; 0 for no limit (default: 600)")
    add.seconds("--request-timeout", "the deadline of a request that brings none")
    add.value(
        "--max-worker-memory", "SIZE", "replace a larger worker (default: 80%% of the memory)"
    )
    add.number("--max-worker-failures", "replace a worker after so many in a row; 0 for never", 0)
    add.bare("--replay", "after a worker's death or a failed batch, run users' code again too")
    add.bare("--no-replay", "run no request again, even of a model that has no user's code")
    add.number("--max-json-depth", "arrays and objects inside each other", 8, 900)
    add.number("--max-form-parts", "parts of a multipart form")
    add.number("--max-tensor-elements", "elements of an input", 1, 2**40)
    add.value(
        "--max-archive-size",
        "SIZE",
        "what an archive may expand to (default: 100 times its size, and at least 1GiB)",
    )
    add.number("--max-archive-entries", "files and folders in an archive")
    add.bare("--log-requests", "log a line for each request, with its id")
    add = add_port_flags(parser)
    add.number("--max-streams", "open gRPC calls on a connection")
    add.number("--max-stream-resets", "calls that a connection may cancel in ten seconds")
    add.switch(
        "--allow-remote-management",
        "beyond loopback, let callers with no key load models and change settings",
        nargs="?",
        const=True,
    )


def add_port_flags(parser: argparse.ArgumentParser) -> _Group:
    """For every command that listens."""
    add = _Group(parser, "connections")
    add.value("--tls-cert", "FILE", "serve over TLS, with this certificate in PEM")
    add.value("--tls-key", "FILE", "its key, unless that is in the same file")
    add.value("--tls-client-ca", "FILE", "take only callers with a certificate that this signed")
    add.number("--max-header-size", "bytes in a request's line and headers", 1024)
    add.value("--max-body-memory", "SIZE", "all request bodies that the server holds at once")
    add.number("--max-connections", "on each port")
    add.number("--max-pipelined-requests", "requests that may wait on one connection")
    add.seconds("--stall-timeout", "for which a caller may hardly send, or not read")
    add.seconds("--keep-alive", "for which a connection may idle")
    return add


def _models(add: _Group) -> None:
    add.repeated("--model-repository", "DIR", "a Triton repository, or its URL", "--model-store")
    add.choice(
        "--model-control-mode",
        "load all at start; load and unload by calls; or follow the repositories",
        *("none", "explicit", "poll"),
    )
    add.value("--model-name", "NAME", "for the one model of PATH; a repository's keep their own")
    add.repeated("--load-model", "NAME", "in explicit mode, a model to load at start, or * for all")
    add.seconds("--repository-poll-secs", "time between looks in poll mode")
    add.bare("--reload", "load a model again when its files are edited")
    add.bare("--stateless", "refuse models that keep sequences, as one of several replicas must")
    add.bare("--on-demand", "load each model at its first request")
    add.value("--memory-budget", "SIZE", "with that, unload the least recently used to stay within")
    add.seconds("--idle-unload", "with that, unload a model that has had no request for so long")
    add.number("--instances", "worker processes for each model", most=1024)
    add.number("--threads", "threads in each worker (default: its share of the cores)", most=4096)
    add.number("--max-batch-size", "the most rows in a batch; 1 turns merging off", 0, 2**31 - 1)
    add.value("--device", "DEVICE", "auto, cpu, gpu (an instance on each) or gpu:N", values.device)
    add.bare("--trust-remote-code", "let a Hugging Face model run the code that comes with it")
    add.bare(
        "--auto-truncate", "cut a text that is past an embedding model's length, and not refuse it"
    )
    add.bare(
        "--install-requirements", "install the requirements.txt of an MLflow or MLServer model"
    )
    add.repeated("--skops-trust", "TYPE", "let a skops file load this type, such as my.Cleaner")
    add.value("--model-config-name", "NAME", "read configs/NAME.pbtxt where a model has it")
    add.bare("--disable-auto-complete-config", "do not complete configs from their models")
    add.repeated("--backend-config", "BACKEND,KEY=VALUE", "a setting for a backend")
    add.repeated("--cache-config", "local,size=BYTES", "the response cache")
    add.number("--model-load-thread-count", "how many models load at once")


def add_workers_flag(add: _Group) -> None:
    add.number("--http-workers", "processes that read requests and write answers", most=256)


def _network(add: _Group) -> None:
    add_workers_flag(add)
    add.switch("--allow-console", "serve the console at /ui")
    for name, title, address in (
        ("http", "HTTP", "MODELPORT_HOST, or else 127.0.0.1"),
        ("grpc", "gRPC", "the HTTP address"),
        ("metrics", "Prometheus metrics", "the HTTP address"),
        ("sagemaker", "SageMaker's container contract on a port of its own", "the HTTP address"),
    ):
        add.switch(f"--allow-{name}", f"serve {title}")
        add.value(f"--{name}-address", "HOST", f"the address to bind (default: {address})")
        add.number(f"--{name}-port", "0 picks a free port", 0, 65535)
    add.value(
        "--sagemaker-safe-port-range", "FIRST-LAST", "where the other ports lie", values.port_range
    )
    for name in ("http", "grpc"):
        add.switch(f"--reuse-{name}-port", "let other servers bind the same port")
        add.value(f"--{name}-header-forward-pattern", "REGEX", "headers that become parameters")
    add.choice(
        "--grpc-infer-response-compression-level",
        "gzip for answers",
        *("none", "low", "medium", "high"),
    )


def _access(add: _Group) -> None:
    add.switch("--allow-client-shm", "let callers use shared memory", nargs="?", const=True)
    for flag in ("--http-restricted-api", "--grpc-restricted-protocol"):
        add.repeated(flag, "AREA,...:HEADER=VALUE", "calls that need this header")
    add.switch("--grpc-use-ssl", "serve gRPC over TLS")
    add.switch("--grpc-use-ssl-mutual", "and ask callers for a certificate")
    add.value("--grpc-server-cert", "FILE", "the server's certificate, as PEM")
    add.value("--grpc-server-key", "FILE", "its key")
    add.value("--grpc-root-cert", "FILE", "what callers' certificates must be signed by")


def _limits(add: _Group) -> None:
    add.number("--http-max-input-size", "bytes in a request's body, once inflated")
    add.number("--grpc-max-input-size", "bytes in a message, once inflated")
    add.number("--max-queue-size", "requests that may wait for each model")
    add.number("--max-queue-bytes", "bytes of input that may wait for each model")
    add.seconds("--load-timeout", "time for an instance to load and warm up")
    add.seconds("--exit-timeout-secs", "time for requests to finish after SIGTERM")
    add.switch("--exit-on-error", "exit if a model fails to load at start")
    add.switch("--strict-readiness", "report ready only while every model is")


def _log(add: _Group) -> None:
    add.value("--log-verbose", "LEVEL", "above 0, log verbose lines too", values.level, default=0)
    for level in ("info", "warning", "error"):
        add.switch(f"--log-{level}", f"log {level} lines", default=True)
    what = "the form of a line (default: MODELPORT_LOG_FORMAT, or else default)"
    add.value("--log-format", "|".join(FORMATS), what, choices=FORMATS)
    add.value("--log-file", "FILE", "log there, and not to standard error", default="")
    add.value("--record", "FILE", "write inference requests there, for `modelport replay`")
    add.value("--max-record-size", "SIZE", "stop recording when the file has this size")
    add.repeated("--trace-config", "[MODE,]KEY=VALUE", "a setting for tracing")
