"""A line from each host's launcher to the master's, to know who is there and how the job ended.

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

_MOST_HANDSHAKES = 64  # at once, so that strangers cannot use up the launcher's files
_LONGEST_LINE = 1 << 18
_SILENCE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}  # two minutes in all


class Rendezvous:
    """Threads only listen. What they heard takes effect in `look`."""

    def __init__(self, cluster: Cluster, credentials: Callable[[Cluster], Credentials]) -> None:
        """Raises SetupError. With one host it does nothing."""
        self._cluster = cluster
        self.ready: dict[str, dict[str, str]] = {}  # with what each said of itself
        self.ended: dict[str, Outcome] = {}  # of the other hosts
        self.stop_asked = False
        self._links: dict[str, socket.socket] = {}
        self._heard: queue.SimpleQueue[tuple[socket.socket, Any]] = queue.SimpleQueue()
        self._said: list[bytes] = []  # all of it, for those who come later
        self._wait: Wait | None = None
        self._closed = False
        self._listener: socket.socket | None = None
        self._claimed: dict[str, socket.socket] = {}  # by the workers that were let in
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._refusal: Verdict | None = None  # the master's last, to this worker
        self.may_start = True  # whether its ranks may connect to the master's port
        if len(cluster.hosts) > 1:
            self._credentials = credentials(cluster)
            self.may_start = cluster.is_master or not self._credentials.shared_hosts
            self._listener = _open(cluster) if cluster.is_master else None
            threading.Thread(
                target=self._admit if self._listener else self._call, daemon=True
            ).start()

    @property
    def failure(self) -> Outcome | None:
        return next((outcome for outcome in self.ended.values() if outcome.code), None)

    @property
    def all_have_ended(self) -> bool:
        return len(self.ended.keys() - {self._cluster.current}) == len(self._cluster.hosts) - 1

    @property
    def missing(self) -> list[str]:
        """Only the master knows who else has come."""
        hosts = self._cluster.hosts
        absent = [host for host in hosts if host not in self.ready]
        return hosts[:1] if hosts[0] in absent else absent

    def arrive(self, **facts: str) -> None:
        """This host is ready, and the others' time begins."""
        self.ready[self._cluster.current], self._wait = facts, Wait("join the job")
        self._say("ready", facts)

    def ask_to_stop(self) -> None:
        if not self.stop_asked:
            self.stop_asked = True
            self._say("stop", None)

    def tell(self, outcome: Outcome) -> None:
        self.look(patient=True)
        self._say("end", astuple(outcome))

    def look(self, patient: bool = False) -> None:
        """Unless it is `patient`, it raises SetupError if a host is overdue."""
        while not self._heard.empty():
            link, message = self._heard.get()
            with contextlib.suppress(ValueError, TypeError):
                self._take(link, *message)
        if self._wait and self.missing and not (patient or self.failure):
            # A master on shared hosts may be an earlier job's, and a name may be slow to resolve.
            final = self._refusal not in (None, Verdict.OTHER_ADDRESS)
            if final and not self._credentials.shared_hosts:
                raise SetupError(self._why_refused())
            try:
                self._wait.go_on(self.missing)
            except SetupError as error:
                raise SetupError(self._why_refused() or str(error)) from None

    def close(self) -> None:
        self._closed = True
        for link in filter(None, [self._listener, *self._links.values()]):
            with contextlib.suppress(OSError), link:
                link.shutdown(socket.SHUT_RDWR if link is self._listener else socket.SHUT_WR)

    def _say(self, kind: str, value: object, host: str = "") -> None:
        host = host or self._cluster.current
        self._said.append(line := json.dumps([kind, host, value]).encode() + b"\n")
        for name, link in self._links.items():
            if name != host:
                _send(link, line)

    def _take(self, link: socket.socket, kind: str, host: str, value: Any) -> None:
        cluster = self._cluster
        if kind == "hello":
            self._links[host], self.may_start = link, True
            _send(link, b"".join(self._said))
            return
        peer = next((name for name, known in self._links.items() if known is link), None)
        if peer is None:
            return
        if kind == "gone":
            if peer in self.ended:
                return
            lost = Outcome(1, f"the host `{peer}` left the job without a word", time.time())
            kind, host, value = "end", peer, astuple(lost)
        if kind == "ready":
            self.ready[host] = dict(value)
        elif kind == "end":
            code, reason, moment, echo = value
            self.ended[host] = Outcome(int(code), str(reason), float(moment), bool(echo))
        self.stop_asked |= kind == "stop"
        if cluster.is_master:
            self._say(kind, value, host)

    def _why_refused(self) -> str:
        cause = self._refusal and authentication.CAUSES[self._refusal]
        return f"the master `{self._cluster.hosts[0]}` {cause}" if cause else ""

    def _admit(self) -> None:
        assert self._listener
        while not self._closed:
            self._handshakes.acquire()
            try:
                link = self._listener.accept()[0]
            except OSError:
                self._handshakes.release()
                time.sleep(0.1)
            else:
                threading.Thread(target=self._greet, args=(link,), daemon=True).start()

    def _greet(self, link: socket.socket) -> None:
        def claim(host: str) -> bool:
            return self._claimed.setdefault(host, link) is link

        host = None
        with contextlib.suppress(OSError, ValueError):
            host = authentication.admit(link, self._cluster, self._credentials, claim)
        self._handshakes.release()
        if host is None:
            link.close()
        else:
            self._listen(link, host)

    def _call(self) -> None:
        """Until this job's master lets it in. An earlier try's may still have the port."""
        cluster = self._cluster
        while not self._closed:
            with (
                contextlib.suppress(OSError, ValueError),
                contextlib.ExitStack() as unless_accepted,
            ):
                link = socket.create_connection((cluster.hosts[0], cluster.port + 1), 5)
                unless_accepted.enter_context(link)
                verdict = authentication.join(link, cluster, self._credentials)
                if verdict is Verdict.ACCEPTED:
                    unless_accepted.pop_all()
                    self._refusal = None
                    self._listen(link, cluster.hosts[0])
                    return
                if verdict is not self._refusal:
                    self._refusal = verdict
                    log.warning("This host cannot join: %s", self._why_refused())
            time.sleep(0.1)

    def _listen(self, link: socket.socket, host: str) -> None:
        link.settimeout(None)
        self._heard.put((link, ("hello", host, None)))
        with contextlib.suppress(OSError, ValueError, RecursionError), link.makefile("rb") as lines:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _SILENCE.items():
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            while line := lines.readline(_LONGEST_LINE):
                self._heard.put((link, json.loads(line)))
        self._heard.put((link, ("gone", "", None)))


def _send(link: socket.socket, data: bytes) -> None:
    with contextlib.suppress(OSError):  # its listener tells of its end
        link.sendall(data)


def _open(cluster: Cluster) -> socket.socket:
    """A master's name may stand for loopback on the master alone, so all addresses are taken."""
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
