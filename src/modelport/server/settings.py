"""All that a server is told. Each field is a flag of `modelport serve`, and a Python option."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from modelport.core import units
from modelport.core.errors import SetupError
from modelport.transport.limits import ConnectionLimits

_Count = Annotated[int, Meta(ge=1)]
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]
_SomeSeconds = Annotated[float, Meta(gt=0, le=1e9)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
# These take bytes, or text with a unit.
_SIZES = (
    "memory_budget", "max_archive_size", "max_worker_memory", "max_body_memory", "max_record_size",
)  # fmt: skip


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    model_repository: tuple[str, ...] = ()
    model_control_mode: Literal["none", "explicit", "poll"] = "none"
    model_name: str = ""
    load_model: tuple[str, ...] = ()
    repository_poll_secs: _Seconds = 15
    on_demand: bool = False
    memory_budget: _Count | None = None
    idle_unload: _SomeSeconds | None = None
    max_archive_size: _Count | None = None
    max_archive_entries: _Count = 1_000_000
    instances: Annotated[int, Meta(ge=1, le=1024)] | None = None
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    max_batch_size: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|gpu(:[0-9]{1,4})?)$")] | None = None
    trust_remote_code: bool = False
    auto_truncate: bool = False
    install_requirements: bool = False
    skops_trust: tuple[str, ...] = ()
    model_config_name: str = ""
    disable_auto_complete_config: bool = False
    backend_config: tuple[str, ...] = ()
    cache_config: tuple[str, ...] = ()
    trace_config: tuple[str, ...] = ()
    allow_client_shm: bool = False
    model_load_thread_count: _Count = 4
    max_queue_size: _Count = 10_000
    max_queue_bytes: _Count = 1 << 30
    max_json_depth: Annotated[int, Meta(ge=8, le=900)] = 256
    max_form_parts: _Count = 10_000
    max_tensor_elements: Annotated[int, Meta(ge=1, le=2**40)] = 2**32
    max_worker_memory: _Count | None = None
    max_worker_failures: Annotated[int, Meta(ge=0)] = 10
    execution_timeout: _Seconds | None = None
    request_timeout: _Seconds | None = None
    load_timeout: _Seconds = 600
    exit_timeout_secs: _Seconds = 30
    exit_on_error: bool = True
    strict_readiness: bool = True
    replay: bool = False
    no_replay: bool = False
    log_requests: bool = False
    reload: bool = False
    stateless: bool = False


class HttpSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What applies to HTTP, on a port of ours or in an ASGI app."""

    http_max_input_size: _Count = 256 << 20
    max_body_memory: _Count | None = None
    http_header_forward_pattern: str = ""
    http_restricted_api: tuple[str, ...] = ()
    allow_remote_management: bool = False
    allow_console: bool = True


class NetworkSettings(HttpSettings, frozen=True, kw_only=True):
    http_workers: Annotated[int, Meta(ge=1, le=256)] = 1
    record: str = ""
    max_record_size: _Count = 1 << 30
    allow_http: bool = True
    http_address: str | None = None
    http_port: _Port = 8000
    reuse_http_port: bool = False
    allow_grpc: bool = True
    grpc_address: str | None = None
    grpc_port: _Port = 8001
    reuse_grpc_port: bool = False
    grpc_max_input_size: _Count = 2**31 - 1
    grpc_header_forward_pattern: str = ""
    grpc_restricted_protocol: tuple[str, ...] = ()
    grpc_infer_response_compression_level: Literal["none", "low", "medium", "high"] = "none"
    grpc_use_ssl: bool = False
    grpc_use_ssl_mutual: bool = False
    grpc_server_cert: str = ""
    grpc_server_key: str = ""
    grpc_root_cert: str = ""
    allow_metrics: bool = True
    metrics_address: str | None = None
    metrics_port: _Port = 8002
    allow_sagemaker: bool = False
    sagemaker_address: str | None = None
    sagemaker_port: _Port = 8080
    sagemaker_safe_port_range: Annotated[str, Meta(pattern=r"^([0-9]{1,5}-[0-9]{1,5})?$")] = ""
    tls_cert: str = ""
    tls_key: str = ""
    tls_client_ca: str = ""
    max_header_size: Annotated[int, Meta(ge=1024, lt=2**31)] = ConnectionLimits.max_header_size
    max_connections: _Count = ConnectionLimits.max_connections
    max_pipelined_requests: _Count = ConnectionLimits.max_pipelined_requests
    max_streams: Annotated[int, Meta(ge=1, lt=2**31)] = ConnectionLimits.max_streams
    max_stream_resets: _Count = ConnectionLimits.max_stream_resets
    stall_timeout: _SomeSeconds = ConnectionLimits.stall_timeout
    keep_alive: _SomeSeconds = ConnectionLimits.keep_alive

    def limits(self) -> ConnectionLimits:
        return ConnectionLimits(
            **{name: getattr(self, name) for name in ConnectionLimits.__dataclass_fields__}
        )


Kind = TypeVar("Kind", Settings, HttpSettings, NetworkSettings)


def read(kind: type[Kind], given: Mapping[str, object]) -> Kind:
    """One value may stand for a list of one, and a Path for its text. Raises SetupError."""
    defaults = kind()
    values: dict[str, object] = {}
    for name, value in given.items():
        if name not in kind.__struct_fields__:
            close = difflib.get_close_matches(name, kind.__struct_fields__, 1)
            raise SetupError(
                f"there is no option `{name}`" + (f"; did you mean `{close[0]}`?" if close else "")
            )
        if name in _SIZES and isinstance(value, str):
            values[name] = _bytes(name, value)
        elif isinstance(getattr(defaults, name), tuple):
            items = value if isinstance(value, list | tuple) else [value]
            values[name] = [_plain(item) for item in items]
        else:
            values[name] = _plain(value)
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        raise SetupError(f"option `{where} is not valid: {problem}") from None


def _bytes(name: str, text: str) -> int:
    if (size := units.size(text)) is None:
        raise SetupError(f"option `{name}` is {text!r}; expected a size such as 4GiB or 500MB")
    return size


def from_flags(kind: type[Kind], flags: object) -> Kind:
    """A flag that a command lacks, or that is None, is left at its default."""
    values = {name: getattr(flags, name, None) for name in kind.__struct_fields__}
    return read(kind, {name: value for name, value in values.items() if value is not None})


def _plain(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
