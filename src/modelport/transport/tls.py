"""TLS for a port."""

import ssl

from modelport.core.errors import SetupError


def server_context(
    protocol: str,
    certificate: str,
    key: str,
    settings: tuple[str, str],
    client_authority: str | None = None,
) -> ssl.SSLContext:
    """`settings` are what the user named the two files with.

    With a `client_authority`, callers must show a certificate that it signed.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols([protocol])
    what = f"{settings[0]} {certificate!r} with {settings[1]} {key!r}"
    try:
        context.load_cert_chain(certificate, key, password="")
        if client_authority is not None:
            what = f"--grpc-root-cert {client_authority!r}"
            context.load_verify_locations(client_authority)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise SetupError(f"{what} cannot be used: {error.reason or 'expected PEM files'}") from None
    except OSError as error:
        raise SetupError(f"{what} cannot be read: {error.strerror}") from None
    return context
