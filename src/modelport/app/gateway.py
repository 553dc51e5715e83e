"""Assemble `modelport gateway`: its log, its routes and its port."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import shlex
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from modelport.app import certificates, foreground, logs
from modelport.app.settings import Network
from modelport.codecs import openai
from modelport.core.errors import SetupError, clip
from modelport.gateway import config, keys, log_files
from modelport.gateway.gateway import Gateway
from modelport.gateway.journal import Journal
from modelport.gateway.plan import Plan
from modelport.gateway.routes_file import RoutesFile
from modelport.gateway.table import Table
from modelport.protocols.v2.log_settings import LogSettings
from modelport.transport.client.pool import Pools
from modelport.transport.connection import Connection
from modelport.transport.listener import Listener
from modelport.transport.reader import BodyLimit
from modelport.transport.sink import console

log = logging.getLogger(__name__)

_SPARE_FILES = 256


@dataclass(frozen=True)
class Options:
    """The flags."""

    config: str | None
    host: str | None
    port: int
    allow_anonymous: bool
    balance: str | None
    timeout: float | None
    max_requests: int
    max_body_size: int
    exit_timeout_secs: float


@contextlib.contextmanager
def open_log() -> Iterator[Journal]:
    """access.log has the requests' lines, and the others have everything."""
    everything = [console(2)]
    every_sink = list(everything)
    if folder := os.environ.get("ENV_LOG_DIR"):
        everything.append(log_files.sink(Path(folder, f"serving-{os.getpid()}.log")))
        every_sink = [*everything, log_files.sink(Path(folder, "access.log"))]
    for sink in everything:
        logs.attach(logging.StreamHandler(sink), LogSettings(log_format="ISO8601"))
    journal = Journal(every_sink)
    try:
        yield journal
    finally:
        journal.flush()
        for sink in every_sink:
            sink.close()


class Portal:
    """Making one reads the files, and may raise SetupError."""

    def __init__(self, options: Options, network: Network, journal: Journal) -> None:
        """Of the `network`, only TLS and the limits on connections count."""
        certificates.check(network)
        self._network = network
        self._options = options
        self._plan = plan = _plan(options)
        self._host = options.host or os.environ.get("MODELPORT_HOST") or "127.0.0.1"
        if not (plan.keys or options.allow_anonymous or _is_loopback(self._host)):
            raise SetupError(
                f"with no key, anyone who reaches {self._host} could use your models; set "
                "MODELPORT_API_KEYS or the config's `master_key`, or pass --allow-anonymous"
            )
        named = os.environ.get("ENV_AWS_ENDPOINTS_FILE")
        self._file = RoutesFile(Path(named)) if named else None
        self._pools = Pools()
        self._table = Table(plan, self._pools)
        self._table.update(self._file.routes if self._file else ())
        if not self._table.models:
            raise SetupError(
                f"{options.config} has no model that can be served"
                if options.config
                else "there are no routes; pass --config FILE, or set ENV_AWS_ENDPOINTS_FILE"
            )
        self._limit = BodyLimit(options.max_body_size, "--max-body-size")
        self._gateway = Gateway(plan, self._table, journal, options.max_requests, self._limit)
        self._listener: Listener | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> str:
        options, identities = self._options, self._table.identities.values()
        needed = 2 * options.max_requests + _SPARE_FILES
        if (allowed := foreground.allow_files(needed)) < needed:
            log.warning(
                "%d requests need %d open files, and the hard limit (ulimit -Hn) is %d",
                *(options.max_requests, needed, allowed),
            )
        self._listener = listener = Listener(
            self._host, options.port, "--port", self._network.limits()
        )
        await asyncio.gather(*(identity.refresh() for identity in identities))
        work = [identity.keep_fresh() for identity in identities]
        work += [self._file.follow(self._table.update)] if self._file else []
        self._tasks = list(map(asyncio.create_task, work))
        self._pools.start()
        connect = partial(Connection, self._gateway, self._limit, explain=openai.error_body)
        await listener.open(connect, certificates.context(self._network, certificates.HTTP))
        return self._banner("https://" if listener.secure else "http://", listener.address)

    async def drain(self) -> bool:
        assert self._listener
        try:
            async with asyncio.timeout(max(self._options.exit_timeout_secs, 0.2)):
                await self._listener.drain()
        except TimeoutError:
            return False
        return True

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._gateway.close()
        if self._listener is not None:
            self._listener.close()
        self._pools.close()

    def _banner(self, scheme: str, address: str) -> str:
        lines = [f"modelport is serving on {scheme}{address}"]
        for model in self._table.models.values():
            labels = ", ".join(upstream.label for upstream in model.upstreams)
            lines.append(f"  {model.name}: {clip(labels)}")
        url = scheme + address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        key = ' -H "Authorization: Bearer $KEY"' if self._plan.keys else ""
        return "\n".join([*lines, "Try it:", f"  curl {shlex.quote(f'{url}/v1/models')}{key}"])


def _plan(options: Options) -> Plan:
    """Flags win over the config."""
    plan = config.read(Path(options.config)) if options.config else Plan()
    plan.keys += keys.from_environment()
    plan.timeout = options.timeout or plan.timeout
    if options.balance:
        plan.least_busy = options.balance == "least-busy"
    return plan


def _is_loopback(host: str) -> bool:
    """A name that is not known passes, since binding to it fails with the better reason."""
    try:
        found = [] if host.startswith("/") else socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return True
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)
