"""Run a job's commands: pass their output and our signals on, and leave no process behind."""

import contextlib
import logging
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.training import process_tree
from modelport.training.process_tree import ProcessTree

log = logging.getLogger(__name__)

_TICK = 0.05
_GRACE = 110.0  # seconds to save a checkpoint; SageMaker kills the container after 120
_SHORT_GRACE = 5.0  # for what a script has left running
_CHUNK = 1 << 16


class StoppedError(BaseException):
    """A signal that came while no command ran that it could be passed to."""


def encoded(text: str) -> bytes:
    """Encode for the system, or as UTF-8 where the locale has no way to write the text."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def write_out(data: bytes) -> None:
    """Write to standard output. A reader that has left ends no job."""
    with contextlib.suppress(OSError):
        while data:
            try:
                data = data[os.write(1, data) :]
            except BlockingIOError:
                select.select([], [1], [])


class Runner:
    """The runner of a job's commands. It handles SIGTERM, SIGINT and SIGHUP; SIGINT twice kills."""

    def __init__(self) -> None:
        self.signalled = False
        self.interruptible = True  # whether a signal raises StoppedError
        self.mark = b""  # see `ProcessTree`
        self._child = 0
        self._terminated: set[int] = set()
        self._deadline = float("inf")  # for those that were sent SIGTERM
        self._codes: dict[int, int] = {}
        self._woken, wake = os.pipe()
        for end in (self._woken, wake):
            os.set_blocking(end, False)
        process_tree.adopt_orphans()
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # by nohup
                signal.signal(number, self._on_signal)

    def run(
        self,
        command: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        read: Callable[[bytes], None],
        poll: Callable[[], None],
    ) -> int:
        """Returns its status, or minus its signal, once all that it began has ended too.

        `poll` is called several times a second.
        """
        self.interruptible = False
        output, into = os.pipe()
        try:
            self._child = self.start(command, folder, variables, into)
        finally:
            os.close(into)
        if self.signalled:
            self._terminate()
        sources, polled_at = [output, self._woken], 0.0

        def pass_on() -> None:
            for source in select.select(sources, [], [], _TICK)[0]:
                data = os.read(source, _CHUNK)
                if source == self._woken:
                    self._reap()
                elif data:
                    write_out(data)
                    read(data)
                else:
                    sources.remove(output)

        while self._child not in self._codes:
            pass_on()
            if (now := time.monotonic()) > polled_at + _TICK:
                polled_at = now
                poll()
                if now > self._deadline:
                    process_tree.send(ProcessTree().all, signal.SIGKILL)
        code, self._child = self._codes[self._child], 0
        self.kill_remaining(pass_on)
        while output in sources and select.select([output], [], [], 0)[0]:
            pass_on()
        os.close(output)
        return code

    def start(
        self, command: Sequence[str], folder: Path, variables: Mapping[str, str], output: int = 1
    ) -> int:
        """Returns its id. In a session of its own, Ctrl-C reaches it only through us."""
        try:
            child = subprocess.Popen(
                list(map(encoded, command)),
                cwd=folder,
                env={encoded(name): encoded(value) for name, value in variables.items()},
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=process_tree.end_with_parent,  # noqa: PLW1509
            )
        except (OSError, ValueError) as error:
            raise SetupError(f"`{command[0]}` cannot be started: {error}") from None
        child.returncode = 0  # it is `_reap` that waits for it
        return child.pid

    def has_ended(self, pid: int) -> bool:
        self._reap()
        return pid in self._codes

    def stop(self, grace: float = _GRACE) -> None:
        if self._deadline == float("inf"):
            self._deadline = time.monotonic() + grace
            self._terminate()

    def kill_remaining(self, pause: Callable[[], None] = lambda: time.sleep(_TICK)) -> None:
        deadline = self._deadline if self._terminated else time.monotonic() + _SHORT_GRACE
        polled_at = 0.0
        while True:
            if (now := time.monotonic()) > polled_at + _TICK:
                polled_at, left = now, ProcessTree(self.mark).all
                self._reap()
                if not left or now > deadline + _SHORT_GRACE:  # not even SIGKILL ends some
                    return
                if now > min(deadline, self._deadline):
                    process_tree.send(left, signal.SIGKILL)
                elif (
                    not left & self._terminated
                ):  # the helpers go only after those who may need them
                    process_tree.send(left, signal.SIGTERM)
                    self._terminated |= left
            pause()

    def _terminate(self) -> None:
        alive = ProcessTree(self.mark)
        tops = [self._child] if self._child else alive.ranks()
        chosen = {pid for top in tops for pid in alive.to_stop(top)} - self._terminated
        self._terminated |= chosen
        process_tree.send(chosen, signal.SIGTERM)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                self._codes[waited[0]] = os.waitstatus_to_exitcode(waited[1])

    def _on_signal(self, number: int, _: object) -> None:
        if self.signalled and number == signal.SIGINT:
            self._deadline = 0
        self.signalled = True
        self.stop()
        if self.interruptible:
            self.interruptible = False
            raise StoppedError
