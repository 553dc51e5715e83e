"""`modelport kserve`: TorchServe and its KServe wrapper, in one process."""

import argparse
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from modelport.cli import torchserve
from modelport.cli.flags import values
from modelport.core.errors import SetupError, clip, listing
from modelport.server import output

if TYPE_CHECKING:
    from modelport.torchserve.config import TorchServeConfig

_CONFIG = Path("/mnt/models/config/config.properties")
_STORE = "/mnt/models/model-store"
_LEVELS = ("INFO", "DEBUG", "TRACE", "WARN", "WARNING", "ERROR", "CRITICAL")
_DESCRIPTION = """\
Be the container of a KServe InferenceService with TorchServe's archives. It takes the arguments of
KServe's runtime definition, which begin with `torchserve --start`."""

_EXAMPLES = """\
examples:
  modelport kserve
  modelport kserve --config ./config.properties --http_port 9000"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "kserve",
        help="serve .mar archives in a KServe pod",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    parser.set_defaults(run=_run, paths=[])
    add, port = parser.add_argument, values.integer(0, 65535)
    add("--config", "--ts-config", metavar="FILE", help=f"config.properties (default: {_CONFIG})")
    add(
        "--http_port",
        "--http-port",
        type=port,
        default=8080,
        metavar="N",
        help="for HTTP (default: 8080)",
    )
    add(
        "--grpc_port",
        "--grpc-port",
        type=port,
        default=8081,
        metavar="N",
        help="for gRPC (default: 8081)",
    )
    add("--start", "--foreground", action="store_true", help="it always serves in the foreground")
    torchserve.add_flags(parser)


@output.relayed()
@torchserve.prestarted()
def _run(given: argparse.Namespace) -> int:
    from modelport.server.torchserve.ports import KServePorts
    from modelport.server.torchserve.server import TorchServeServer
    from modelport.telemetry import logs
    from modelport.telemetry.logs import LogSettings
    from modelport.torchserve import config
    from modelport.torchserve.properties import Property

    if given.paths not in ([], ["torchserve"]):
        raise SetupError(f"`{given.paths[-1]}` is no flag; archives go after --models")
    protocol = _choice("PROTOCOL_VERSION", ("v1", "v2", "grpc-v2"))
    level = getattr(logging, _choice("KSERVE_LOGLEVEL", _LEVELS), logging.DEBUG)
    log_settings = LogSettings(
        log_info=level <= logging.INFO,
        log_warning=level <= logging.WARNING,
        log_error=level <= logging.ERROR,
        log_verbose_level=int(level <= logging.DEBUG),
    )
    logs.configure(log_settings)
    named = given.config or os.environ.get("TS_CONFIG_FILE") or os.environ.get("CONFIG_PATH")
    path = Path(named) if named else _CONFIG if _CONFIG.exists() else None
    found = torchserve.read_values(path, given)
    usual = {
        "model_store": Property(_STORE, "the default"),
        "service_envelope": Property(
            os.environ.get("TS_SERVICE_ENVELOPE", ""), "TS_SERVICE_ENVELOPE"
        ),
    }
    found = usual | {key: value for key, value in found.items() if value.text.strip()}
    found["disable_token_authorization"] = Property("true", "the default")
    ports = KServePorts(given.http_port, given.grpc_port, protocol)
    chosen, flags = _with_a_model(config.read(found)), torchserve.read_flags(given)
    server = TorchServeServer(chosen, None, log_settings, flags, ports)
    torchserve.notice_unused(found, given)
    return torchserve.serve(server, lambda: None)


def _with_a_model(chosen: "TorchServeConfig") -> "TorchServeConfig":
    """With none listed, it is `model`: the archive of that name, or the store's only one."""
    from msgspec import structs

    from modelport.torchserve.config import SavedVersion, Snapshot
    from modelport.torchserve.model_store import ModelStore

    if chosen.model_snapshot and chosen.model_snapshot.models:
        return chosen
    if chosen.load_models or not Path(chosen.model_store).is_dir():
        return structs.replace(chosen, model_snapshot=None)
    names = ModelStore(Path(chosen.model_store), (), "Model").names()
    own = [name for name in names if name in ("model.mar", "model.tar.gz", "model")] or names
    saved = SavedVersion(
        mar_name=own[0] if len(own) == 1 else "model.mar",
        min_workers=chosen.default_workers_per_model or 1,
    )
    return structs.replace(chosen, model_snapshot=Snapshot({"model": {"1.0": saved}}))


def _choice(variable: str, choices: tuple[str, ...]) -> str:
    """The first is the default."""
    given = os.environ.get(variable, "").strip()
    for choice in choices:
        if given.lower() in ("", choice.lower()):
            return choice
    raise SetupError(f"{variable} is `{clip(given)}`; expected one of {listing(choices)}")
