"""The ports of `modelport serve`, and what is behind each."""

import logging
from collections.abc import Iterator

import msgspec

from modelport.core.errors import SetupError
from modelport.server import certificates
from modelport.server.ports import Port, Ports, default_host
from modelport.server.routes import RouteBuilder, connector
from modelport.server.settings import NetworkSettings
from modelport.system import machine
from modelport.transport.http1.parser import BodyLimit

log = logging.getLogger(__name__)

_NO_BODY = BodyLimit(1 << 20)  # for a port that takes none


async def listen(ports: Ports, builder: RouteBuilder, network: NetworkSettings) -> dict[str, str]:
    """Open the ports that are on, and return `host:port` for each. Raises SetupError."""
    if not (network.allow_http or network.allow_grpc or network.allow_sagemaker):
        raise SetupError("with both HTTP and gRPC off, there is nothing to serve on")
    certificates.check(network)
    host = network.http_address or default_host()
    network = msgspec.structs.replace(_within_safe_range(network), http_address=host)
    ports.bind(_ports(network, host), network.limits())
    loopback = {name: listener.loopback for name, listener in ports.listeners.items()}
    routers = {name: builder.for_port(name, network, loopback[name]) for name in loopback}
    metrics = routers.pop("metrics", None)
    connects = {} if metrics is None else {"metrics": connector(metrics, _NO_BODY)}
    if network.http_workers > 1:
        from modelport.server.frontends import serving

        _warn_if_cores_are_few(network.http_workers)
        await ports.open(connects, serving.start(builder, network, routers, loopback))
    else:
        limit = BodyLimit(network.http_max_input_size)
        await ports.open(connects | {name: connector(r, limit) for name, r in routers.items()})
    is_exposed = not (loopback.get("http", True) and loopback.get("grpc", True))
    if is_exposed and builder.service.engine.mode == "explicit":
        _warn_if_unmanageable(network, bool(builder.keys))
    addresses = {name: listener.address for name, listener in ports.listeners.items()}
    return addresses | ({"metrics": addresses["http"]} if network.has_metrics_on_http else {})


def _ports(network: NetworkSettings, host: str) -> Iterator[Port]:
    for name in ("sagemaker", "http", "grpc", "metrics"):
        is_on_http = name == "metrics" and network.has_metrics_on_http
        if getattr(network, f"allow_{name}") and not is_on_http:
            yield Port(
                name,
                getattr(network, f"{name}_address") or host,
                getattr(network, f"{name}_port"),
                f"--{name}-port",
                certificates.of_port(network, name),
                getattr(network, f"reuse_{name}_port", False),
            )


def _warn_if_cores_are_few(frontends: int) -> None:
    if (cores := machine.cores()) < frontends + 2:
        log.warning(
            "--http-workers %d needs %d cores, with the main process and one model, and there are "
            "%d; small requests are likely to be faster without it",
            *(frontends, frontends + 2, cores),
        )


def _warn_if_unmanageable(network: NetworkSettings, has_keys: bool) -> None:
    is_restricted = network.http_restricted_api or network.grpc_restricted_protocol
    if not (has_keys or is_restricted or network.allow_remote_management):
        log.warning(
            "Beyond loopback, load and unload calls need a key in MODELPORT_API_KEYS, "
            "or --allow-remote-management=true"
        )


def _within_safe_range(network: NetworkSettings) -> NetworkSettings:
    """Move default ports into the range that SageMaker gives each container of a shared host."""
    if not network.sagemaker_safe_port_range:
        return network
    first, last = map(int, network.sagemaker_safe_port_range.split("-"))
    safe, moved = range(first, last + 1), {}
    ports = {name: getattr(network, f"{name}_port") for name in ("http", "grpc", "metrics")}
    free = (port for port in safe if port not in (network.sagemaker_port, *ports.values()))
    for name, port in ports.items():
        if getattr(network, f"allow_{name}") and port not in safe:
            chosen = port not in (0, getattr(NetworkSettings(), f"{name}_port"))
            moved[f"{name}_port"] = None if chosen else next(free, None)
            if moved[f"{name}_port"] is None:
                raise SetupError(
                    f"the {name} port {port} is outside SageMaker's safe port range, {first}-{last}"
                )
    return msgspec.structs.replace(network, **moved)
