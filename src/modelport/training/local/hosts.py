"""Run a launcher for each host of this machine, and bring their output together."""

import logging
import os
import select
import signal
import traceback
from collections.abc import Callable
from pathlib import Path

from modelport.training import launcher, process_tree
from modelport.training.authentication import Credentials
from modelport.training.job import Cluster
from modelport.training.running import write_out

_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_MAX_LINE = 1 << 16


class Hosts:
    """The launchers of this machine's hosts. It takes over the signals, and passes them on."""

    def __init__(
        self, read: Callable[[str, bytes], None], credentials: Callable[[Cluster], Credentials]
    ) -> None:
        self._read, self._credentials = read, credentials
        self._running: dict[str, int] = {}
        self.stopped = False

    def run(
        self, roots: dict[str, Path], variables: Callable[[Path], dict[str, str]]
    ) -> dict[str, int]:
        """Returns their statuses, in the order in which they ended."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        before = {number: signal.getsignal(number) for number in _SIGNALS}
        pipes = {self._fork(host, root, variables(root)): host for host, root in roots.items()}
        for number in _SIGNALS:
            if before[number] != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        codes: dict[str, int] = {}
        held = dict.fromkeys(roots, b"")
        while pipes:
            for pipe in select.select(list(pipes), [], [])[0]:
                host, data = pipes[pipe], os.read(pipe, 1 << 16)
                self._read(host, data or b"\n")
                if len(roots) == 1:
                    write_out(data)
                else:
                    held[host] = _write_lines(host, held[host] + data, ended=not data)
                if not data:
                    os.close(pipe)
                    del pipes[pipe]
                    code = os.waitstatus_to_exitcode(os.waitpid(self._running.pop(host), 0)[1])
                    codes[host] = 128 - code if code < 0 else code
                    if code and not self.stopped:  # as the platform ends a job's other hosts
                        process_tree.send(self._running.values(), signal.SIGTERM)
        for number, handler in before.items():
            signal.signal(number, handler)
        return codes

    def _fork(self, host: str, root: Path, variables: dict[str, str]) -> int:
        """Start a launcher. A fork costs neither the time nor the memory of another Python."""
        output, into = os.pipe()
        if pid := os.fork():
            self._running[host] = pid
            os.close(into)
            return output
        code = 1
        try:
            os.setsid()
            process_tree.end_with_parent()
            os.close(output)
            for number in (1, 2):
                os.dup2(into, number)
            os.environ.update(variables)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            code = launcher.run(root, logging.DEBUG, self._credentials, always_meet=True)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _on_signal(self, number: int, _: object) -> None:
        self.stopped = True
        process_tree.send(list(self._running.values()), number)


def _write_lines(host: str, data: bytes, ended: bool) -> bytes:
    """Write each line with its host in front. Returns what is no complete line yet."""
    lines = data.splitlines(keepends=True)
    rest = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
    if rest and (ended or len(rest) > _MAX_LINE):
        lines, rest = [*lines, rest + b"\n"], b""
    write_out(b"".join([b"[%b] %b" % (host.encode(), line) for line in lines]))
    return rest
