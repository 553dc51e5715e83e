"""Connect each host's launcher to the master's, to know who is there and how the job ended.

A connection counts once both ends are authenticated. Messages are then JSON lines, which the
master passes on.
"""

import contextlib
import json
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from modelport.core.errors import SetupError
from modelport.training import authentication
from modelport.training.authentication import Credentials, Verdict
from modelport.training.job import Cluster, Outcome
from modelport.training.waiting import Wait

log = logging.getLogger(__name__)

_MAX_HANDSHAKES = 64  # at once, so that strangers cannot use up the launcher's files
_MAX_LINE = 1 << 18
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}  # two minutes in all


class Rendezvous:
    """This host's view of the others. Threads only receive; messages take effect in `poll`."""

    def __init__(self, cluster: Cluster, credentials: Callable[[Cluster], Credentials]) -> None:
        """Raises SetupError. With one host it does nothing."""
        self._cluster = cluster
        self.ready: dict[str, dict[str, str]] = {}  # with the facts that each sent
        self.ended: dict[str, Outcome] = {}  # of the other hosts
        self.stop_asked = False
        self._connections: dict[str, socket.socket] = {}
        self._received: queue.SimpleQueue[tuple[socket.socket, Any]] = queue.SimpleQueue()
        self._sent: list[bytes] = []  # all of it, for those who come later
        self._wait: Wait | None = None
        self._closed = False
        self._listener: socket.socket | None = None
        self._claimed: dict[str, socket.socket] = {}  # by the workers that were let in
        self._handshakes = threading.Semaphore(_MAX_HANDSHAKES)
        self._rejection: Verdict | None = None  # the master's last, to this worker
        self.may_start = True  # whether its ranks may connect to the master's port
        if len(cluster.hosts) > 1:
            self._credentials = credentials(cluster)
            self.may_start = cluster.is_master or not self._credentials.shared_hosts
            self._listener = _open(cluster) if cluster.is_master else None
            work = self._admit if self._listener else self._join
            threading.Thread(target=work, daemon=True).start()

    @property
    def failure(self) -> Outcome | None:
        return next((outcome for outcome in self.ended.values() if outcome.code), None)

    @property
    def all_have_ended(self) -> bool:
        return len(self.ended.keys() - {self._cluster.current}) == len(self._cluster.hosts) - 1

    @property
    def missing(self) -> list[str]:
        """The hosts that have not arrived. Only the master knows who else has."""
        hosts = self._cluster.hosts
        absent = [host for host in hosts if host not in self.ready]
        return hosts[:1] if hosts[0] in absent else absent

    def arrive(self, **facts: str) -> None:
        """Announce that this host is ready, and start the timeout for the others."""
        self.ready[self._cluster.current], self._wait = facts, Wait("join the job")
        self._broadcast("ready", facts)

    def ask_to_stop(self) -> None:
        if not self.stop_asked:
            self.stop_asked = True
            self._broadcast("stop", None)

    def report(self, outcome: Outcome) -> None:
        self.poll(ignore_timeout=True)
        self._broadcast("end", astuple(outcome))

    def poll(self, ignore_timeout: bool = False) -> None:
        """Apply the messages received. Raises SetupError if a host is overdue."""
        while not self._received.empty():
            connection, message = self._received.get()
            with contextlib.suppress(ValueError, TypeError):
                self._apply(connection, *message)
        if self._wait and self.missing and not (ignore_timeout or self.failure):
            # A master on shared hosts may be an earlier job's, and a name may be slow to resolve.
            final = self._rejection not in (None, Verdict.OTHER_ADDRESS)
            if final and not self._credentials.shared_hosts:
                raise SetupError(self._why_rejected())
            try:
                self._wait.check(self.missing)
            except SetupError as error:
                raise SetupError(self._why_rejected() or str(error)) from None

    def close(self) -> None:
        self._closed = True
        for connection in filter(None, [self._listener, *self._connections.values()]):
            with contextlib.suppress(OSError), connection:
                how = socket.SHUT_RDWR if connection is self._listener else socket.SHUT_WR
                connection.shutdown(how)

    def _broadcast(self, event: str, value: object, host: str = "") -> None:
        host = host or self._cluster.current
        self._sent.append(line := json.dumps([event, host, value]).encode() + b"\n")
        for name, connection in self._connections.items():
            if name != host:
                _send(connection, line)

    def _apply(self, connection: socket.socket, event: str, host: str, value: Any) -> None:
        cluster = self._cluster
        if event == "hello":
            self._connections[host], self.may_start = connection, True
            _send(connection, b"".join(self._sent))
            return
        peer = next((name for name, c in self._connections.items() if c is connection), None)
        if peer is None:
            return
        if event == "gone":
            if peer in self.ended:
                return
            lost = Outcome(1, f"the host `{peer}` left the job with no result", time.time())
            event, host, value = "end", peer, astuple(lost)
        if event == "ready":
            self.ready[host] = dict(value)
        elif event == "end":
            code, reason, timestamp, echo = value
            self.ended[host] = Outcome(int(code), str(reason), float(timestamp), bool(echo))
        self.stop_asked |= event == "stop"
        if cluster.is_master:
            self._broadcast(event, value, host)

    def _why_rejected(self) -> str:
        cause = self._rejection and authentication.CAUSES[self._rejection]
        return f"the master `{self._cluster.hosts[0]}` {cause}" if cause else ""

    def _admit(self) -> None:
        assert self._listener
        while not self._closed:
            self._handshakes.acquire()
            try:
                connection = self._listener.accept()[0]
            except OSError:
                self._handshakes.release()
                time.sleep(0.1)
            else:
                threading.Thread(target=self._handshake, args=(connection,), daemon=True).start()

    def _handshake(self, connection: socket.socket) -> None:
        def claim(host: str) -> bool:
            return self._claimed.setdefault(host, connection) is connection

        host = None
        with contextlib.suppress(OSError, ValueError):
            host = authentication.admit(connection, self._cluster, self._credentials, claim)
        self._handshakes.release()
        if host is None:
            connection.close()
        else:
            self._receive(connection, host)

    def _join(self) -> None:
        """Retry until this job's master lets it in. An earlier try's may still have the port."""
        cluster = self._cluster
        while not self._closed:
            with (
                contextlib.suppress(OSError, ValueError),
                contextlib.ExitStack() as unless_accepted,
            ):
                connection = socket.create_connection((cluster.hosts[0], cluster.port + 1), 5)
                unless_accepted.enter_context(connection)
                verdict = authentication.join(connection, cluster, self._credentials)
                if verdict is Verdict.ACCEPTED:
                    unless_accepted.pop_all()
                    self._rejection = None
                    self._receive(connection, cluster.hosts[0])
                    return
                if verdict is not self._rejection:
                    self._rejection = verdict
                    log.warning("This host cannot join: %s", self._why_rejected())
            time.sleep(0.1)

    def _receive(self, connection: socket.socket, host: str) -> None:
        connection.settimeout(None)
        self._received.put((connection, ("hello", host, None)))
        with (
            contextlib.suppress(OSError, ValueError, RecursionError),
            connection.makefile("rb") as lines,
        ):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            while line := lines.readline(_MAX_LINE):
                self._received.put((connection, json.loads(line)))
        self._received.put((connection, ("gone", "", None)))


def _send(connection: socket.socket, data: bytes) -> None:
    with contextlib.suppress(OSError):  # its reader reports its end
        connection.sendall(data)


def _open(cluster: Cluster) -> socket.socket:
    """Listen on all addresses, since a master's name may mean loopback on the master alone."""
    name, port = cluster.hosts[0], cluster.port + 1
    try:
        if name == "localhost" or name.startswith("127."):
            return socket.create_server((name, port))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        raise SetupError(
            f"port {port} cannot be opened ({error}); SM_MASTER_PORT moves it"
        ) from None
