"""TLS for a port."""

import ssl
from typing import NamedTuple

from modelport.core.errors import SetupError


class File(NamedTuple):
    """A PEM file, and the setting that named it."""

    setting: str
    path: str

    def __str__(self) -> str:
        return f"{self.setting} {self.path!r}"


def server_context(
    protocol: str, certificate: File, key: File, client_authority: File | None
) -> ssl.SSLContext:
    """Return a port's context. With a `client_authority`, clients need a certificate from it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols([protocol])
    what = f"{certificate} with {key}"
    try:
        context.load_cert_chain(certificate.path, key.path, password="")
        if client_authority is not None:
            what = str(client_authority)
            context.load_verify_locations(client_authority.path)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise SetupError(f"{what} cannot be used: {error.reason or 'expected PEM files'}") from None
    except OSError as error:
        raise SetupError(f"{what} cannot be read: {error.strerror}") from None
    return context
