"""The TLS of a port, from the flags that every command shares."""

from typing import TYPE_CHECKING

from modelport.core.errors import SetupError
from modelport.server.settings import NetworkSettings

if TYPE_CHECKING:
    from ssl import SSLContext

HTTP, GRPC = "http/1.1", "h2"

Named = tuple[str, str]  # a setting, and the file that it names


def context(
    network: NetworkSettings,
    protocol: str,
    own: tuple[Named, Named] | None = None,
    callers: Named | None = None,
) -> "SSLContext | None":
    """A port's `own` certificate and key, and its `callers`' authority, win over the flags."""
    if own is None:
        if not (network.tls_cert or network.tls_key):
            return None
        own = ("--tls-cert", network.tls_cert), ("--tls-key", network.tls_key or network.tls_cert)
    if callers is None and network.tls_client_ca:
        callers = "--tls-client-ca", network.tls_client_ca
    from modelport.transport import tls

    certificate, key = (tls.File(*each) for each in own)
    return tls.server_context(protocol, certificate, key, callers and tls.File(*callers))


def check(network: NetworkSettings) -> None:
    """No port must be left open by one who meant to lock it."""
    if (network.tls_key or network.tls_client_ca) and not network.tls_cert:
        raise SetupError("--tls-key and --tls-client-ca need --tls-cert")
