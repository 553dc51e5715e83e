"""Open a connection: plain, with TLS, or with TLS through the environment's HTTPS_PROXY."""

import asyncio
import base64
import http.client
import socket
import ssl
import urllib.request
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from modelport.core.errors import SetupError

P = TypeVar("P", bound=asyncio.Protocol)


class Origin(NamedTuple):
    """A server's address, and how it is reached."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    proxy: SplitResult | None


def origin_of(url: SplitResult, authorities: str | None = None) -> Origin:
    """Return a URL's origin. `authorities` is a file of certificates to replace the system's."""
    assert url.hostname
    if url.scheme == "http":
        return Origin(url.hostname, url.port or 80, None, None)
    return Origin(url.hostname, url.port or 443, _context(authorities), _proxy(url.netloc))


async def connect(origin: Origin, factory: Callable[[], P], seconds: float) -> P:
    host, port, tls, proxy = origin
    loop = asyncio.get_running_loop()
    if proxy is None:
        return (await loop.create_connection(factory, host, port, ssl=tls))[1]
    tunnel = await asyncio.to_thread(_tunnel, proxy, host, port, seconds)
    return (await loop.create_connection(factory, sock=tunnel, ssl=tls, server_hostname=host))[1]


@cache
def _context(authorities: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=authorities)
    except OSError as error:
        raise SetupError(f"the certificates in {authorities} cannot be read: {error}") from None


def _proxy(host: str) -> SplitResult | None:
    address = urllib.request.getproxies().get("https")
    if not address or urllib.request.proxy_bypass(host):
        return None
    try:
        proxy = urlsplit(address if "://" in address else f"http://{address}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    except ValueError:
        pass
    raise SetupError("HTTPS_PROXY is not valid; expected http://HOST:PORT")


def _tunnel(proxy: SplitResult, host: str, port: int, seconds: float) -> socket.socket:
    headers = {}
    if proxy.username is not None:
        secret = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}".encode()
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
    connection = http.client.HTTPConnection(proxy.hostname or "", proxy.port, seconds)
    connection.set_tunnel(host, port, headers)
    try:
        connection.connect()
    except http.client.HTTPException:
        raise OSError("HTTPS_PROXY did not respond in HTTP") from None
    tunnel: socket.socket = connection.sock
    return tunnel
