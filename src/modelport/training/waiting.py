"""Wait for other hosts, within a timeout, and log which are missing."""

import logging
import socket
import time
from collections.abc import Callable, Iterable

from modelport.core.errors import SetupError, listing
from modelport.training import job

log = logging.getLogger(__name__)

_SETTING = "MODELPORT_HOST_TIMEOUT"
_FIRST_LOG, _LOG_EVERY = 1.0, 30.0  # seconds


def limit() -> int:
    return job.setting(_SETTING, 600)


class Wait:
    """One wait for hosts. `what` is what they are to do."""

    def __init__(self, what: str) -> None:
        self._what, self._limit, self._began = what, limit(), time.monotonic()
        self._next_log = self._began + _FIRST_LOG

    def check(self, missing: Iterable[str]) -> None:
        """Raises SetupError once the time is up."""
        now, whom = time.monotonic(), f"{listing(missing)} to {self._what}"
        if now > self._began + self._limit:
            raise SetupError(f"waited {self._limit} s for {whom}; {_SETTING} sets how long")
        if now > self._next_log:
            self._next_log = now + _LOG_EVERY
            log.info("Waiting for %s", whom)


def until(
    is_there: Callable[[str], bool], hosts: list[str], what: str, pause: Callable[[], None]
) -> None:
    wait = Wait(what)
    while hosts := [host for host in hosts if not is_there(host)]:
        wait.check(hosts)
        pause()


def until_named(hosts: list[str]) -> None:
    def is_known(host: str) -> bool:
        try:
            return bool(socket.getaddrinfo(host, None))
        except (OSError, UnicodeError):
            return False

    until(is_known, hosts, "have an address", lambda: time.sleep(0.2))
