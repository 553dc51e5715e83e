"""A line from each host's launcher to the master's, to know who is there and how the job ended.

Messages are JSON lines, which the master passes on. None can make a host run anything.
"""

import contextlib
import json
import queue
import socket
import threading
import time
from dataclasses import astuple
from typing import Any

from modelport.core.errors import SetupError
from modelport.training.job import Cluster, Outcome
from modelport.training.waiting import Wait

_LONGEST_LINE = 1 << 18
_SILENCE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}  # two minutes in all


class Meeting:
    """Threads only listen. What they heard takes effect in `look`."""

    def __init__(self, cluster: Cluster) -> None:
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
        self._door: socket.socket | None = None
        if len(cluster.hosts) > 1:
            self._door = _open(cluster) if cluster.is_master else None
            threading.Thread(target=self._admit if self._door else self._call, daemon=True).start()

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
            with contextlib.suppress(ValueError, TypeError):  # a stranger's
                self._take(link, *message)
        if self._wait and self.missing and not (patient or self.failure):
            self._wait.go_on(self.missing)

    def close(self) -> None:
        self._closed = True
        for link in filter(None, [self._door, *self._links.values()]):
            with contextlib.suppress(OSError), link:
                link.shutdown(socket.SHUT_RDWR if link is self._door else socket.SHUT_WR)

    def _say(self, kind: str, value: object, host: str = "") -> None:
        host = host or self._cluster.current
        self._said.append(line := json.dumps([kind, host, value]).encode() + b"\n")
        for name, link in self._links.items():
            if name != host:
                _send(link, line)

    def _take(self, link: socket.socket, kind: str, host: str, value: Any) -> None:
        cluster = self._cluster
        if kind == "hello":
            if value == cluster.hosts and host in value and host != cluster.current:
                self._links[host] = link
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

    def _admit(self) -> None:
        assert self._door
        with contextlib.suppress(OSError):
            while True:
                link = self._door.accept()[0]
                threading.Thread(target=self._listen, args=(link,), daemon=True).start()

    def _call(self) -> None:
        """Until the master answers. An earlier try's may still take the call, and hang up."""
        cluster = self._cluster
        while not self._closed:
            with contextlib.suppress(OSError, UnicodeError):
                link = socket.create_connection((cluster.hosts[0], cluster.port + 1), 5)
                if self._listen(link):
                    return
            time.sleep(0.1)

    def _listen(self, link: socket.socket) -> bool:
        """Returns whether anything came."""
        cluster, heard = self._cluster, False
        with contextlib.suppress(OSError, ValueError, RecursionError), link.makefile("rb") as lines:
            link.settimeout(None)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _SILENCE.items():
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            _send(link, json.dumps(["hello", cluster.current, cluster.hosts]).encode() + b"\n")
            while line := lines.readline(_LONGEST_LINE):
                heard = True
                self._heard.put((link, json.loads(line)))
        self._heard.put((link, ("gone", "", None)))
        return heard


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
