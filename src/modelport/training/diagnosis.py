"""Read a job's output as it passes, for why it failed. It keeps a bounded amount."""

import re
import signal
import time
from collections import deque
from dataclasses import dataclass, field

from modelport.training.job import Outcome

_TAIL, _MAX_LINE = 8192, 4096
_MAX_STREAMS, _MAX_MESSAGE_LINES = 64, 6
_RECENT = 200 << 10  # bytes after a traceback, past which it was not the end of its process
_MARKERS = (
    b"Traceback (",
    b'  File "',
    b"exitcode",
    b"(local_rank",
    b"closing signal",
    b"MPI_ABORT",
    b"mpirun ",
    b"Process name:",
)
_NOISE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
# mpirun's tag, and then the one that torch gives an exception that nothing caught.
_MPI_TAG = re.compile(r"(\[[^\s,\[\]]+,\d+\]<std(?:err|out)>:)")
_TAG = re.compile(r"(?:\[[^\s,]+,(\d+)\]<std(?:err|out)>:)?(?:\[rank(\d+)\]: ?)?")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(: .*|:)?")
_LAUNCHERS = re.compile(r"torch\.distributed\.elastic\.\S*(ChildFailedError|SignalException)")
_ECHO = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Dist(Network|Store)Error|ncclRemoteError"
    r"|gloo/transport|remote process exited"
)
_TORCHRUN = re.compile(r"failed \(exitcode: (-?\d+)\)|^ *exitcode *: (-?\d+)")
_TORCHRUN_RANK = re.compile(r" *rank *: (\d+) \(local_rank")
_MPI_SIGNAL = re.compile(r"mpirun noticed that process rank (\d+) .* exited on signal (\d+)")
_MPI_RANK = re.compile(r"MPI_ABORT was invoked on rank (\d+)|Process name: \[.*,(\d+)\]")
_MEMORY = (
    "The kernel sends that when memory runs out: try a smaller batch, fewer data loader workers, "
    "or a larger instance."
)


@dataclass
class _Traceback:
    timestamp: float
    offset: int
    rank: str
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=24))
    message: list[str] = field(default_factory=list)

    @property
    def is_echo(self) -> bool:
        """Whether it looks like a mere result of another rank's failure."""
        return bool(_ECHO.search(" ".join(self.message)))


class Diagnosis:
    """A reader of one command's output. `subject` is what a failure's reason calls the command."""

    def __init__(self, distributed: bool, subject: str = "The script") -> None:
        self._distributed, self._subject = distributed, subject
        self._size = 0
        self._tail = self._begun = b""
        self._pieces: dict[str, str] = {}  # by mpirun's tag, the start of a line
        self._open: dict[str, _Traceback] = {}  # by rank
        self._tracebacks: dict[str, _Traceback] = {}  # the last of each rank
        self._closing = False  # the launcher has begun to end the other ranks
        self._codes: list[int] = []  # of the ranks that failed by themselves
        self._rank = ""  # the one that mpirun blames
        self._reported = ""  # the rank that torchrun's report has come to
        self._ranks: dict[int, str] = {}  # by their statuses in that report
        self._timestamp = 0.0
        self._watch = 0  # the offset up to which every line is read

    def read(self, data: bytes) -> None:
        text = self._begun + data
        # Of a long line its start is kept, or that of a progress bar's last state.
        start = text.rfind(b"\n") + 1
        start = max(start, text.rfind(b"\r", start, -1) + 1)
        self._begun = text[start : start + _MAX_LINE]
        self._size += len(data)
        self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
        if any(marker in text for marker in _MARKERS):
            self._watch = self._size + _RECENT
        if self._size - len(data) < self._watch:
            for line in text.split(b"\n")[:-1]:
                self._line(self._joined(_clean(line))[:_MAX_LINE])
            for rank in [rank for rank, each in self._open.items() if each.message]:
                if not self._begun:  # a message is written at once, but for its last line's end
                    del self._open[rank]

    def outcome(self, status: int, stopped: bool) -> Outcome:
        """Explain how the command ended. `status` is its exit status, or minus its signal."""
        if not status:
            return Outcome()
        traceback = self._traceback()
        echo = traceback is not None and self._distributed and traceback.is_echo
        # An echo is an exception, and so exits with 1.
        codes = sorted(self._codes, key=lambda code: (code == 1) == (echo or traceback is None))
        status = next(iter(codes), status)
        number = -status if status < 0 else status - 128 if 128 < status < 160 else 0
        code = 128 + number if number else status
        raised_on = traceback.rank if traceback and not echo else ""
        rank = self._rank or raised_on or self._ranks.get(status)
        who = f"Rank {rank}" if rank else "A rank" if self._distributed else self._subject
        if traceback and (status == 1 or not (echo or number)):
            lines = [*traceback.message, f"{who} exited with status {code}.", "", *traceback.frames]
            return Outcome(code, "\n".join(lines), traceback.timestamp, echo)
        how = f"exited with status {code}"
        if number:
            name = _name(number)
            how = f"was killed by {name}" if status < 0 else f"{how}, which means {name}"
        summary = f"{who} {how}" + (", as the job was stopped." if stopped else ".")
        summary += f" {_MEMORY}" if number == signal.SIGKILL and not stopped else ""
        last = "\n".join(filter(None, map(_clean, self._tail.split(b"\n"))))[-500:]
        ending = f"\nIts output ended:\n{last}" if last and not self._distributed else ""
        return Outcome(code, summary + ending, self._timestamp or time.time())

    def _traceback(self) -> _Traceback | None:
        recent = [each for each in self._tracebacks.values() if self._size - each.offset < _RECENT]
        if self._rank:
            recent = [each for each in recent if each.rank == self._rank]
        return min(recent, key=lambda t: (t.is_echo, not t.rank, t.timestamp), default=None)

    def _joined(self, line: str) -> str:
        """Rejoin a line. mpirun tags each piece, and Python writes an exception's line in four."""
        _, *parts = _MPI_TAG.split(line)
        if not parts:
            return line
        for tag, piece in zip(parts[::2], parts[1::2], strict=True):
            if len(self._pieces) >= 2 * _MAX_STREAMS and tag not in self._pieces:
                self._pieces.clear()
            self._pieces[tag] = (self._pieces.get(tag, "") + piece)[:_MAX_LINE]
        return tag + self._pieces.pop(tag)

    def _line(self, line: str) -> None:
        tag = _TAG.match(line)
        assert tag
        rank, text = tag[1] or tag[2] or "", line[tag.end() :]
        current = self._open.get(rank)
        if text.endswith("Traceback (most recent call last):") or (
            current is None and text.startswith('  File "')  # a SyntaxError has no first line
        ):
            if len(self._open) < _MAX_STREAMS and not (
                current and "Exception Group" in str(current.frames) and not current.message
            ):
                self._open[rank] = current = _Traceback(time.time(), self._size, rank)
            if current:
                current.frames.append(text)
        elif current is not None:
            self._continue(current, text)
        if not rank:
            self._read_report(text)

    def _continue(self, current: _Traceback, text: str) -> None:
        text = text.removeprefix("  | ")  # in an exception group
        if current.message:
            has_room = len(current.message) < _MAX_MESSAGE_LINES
            if text and has_room and not re.match(r"[WEI]\d{4} |-{20}", text):
                current.message.append(text)
            else:
                del self._open[current.rank]
        elif not _EXCEPTION.fullmatch(text):
            if text[:1] == " ":
                current.frames.append(text[:200])
        elif _LAUNCHERS.match(text) or (self._closing and (self._tracebacks or self._codes)):
            del self._open[current.rank]
        else:
            current.message.append(text)
            earlier = self._tracebacks.get(current.rank)
            hides = earlier and self._distributed and not current.rank and _ECHO.search(text)
            if not hides and (earlier or len(self._tracebacks) < _MAX_STREAMS):
                self._tracebacks[current.rank] = current

    def _read_report(self, text: str) -> None:
        """Read what torchrun and mpirun report of their ranks."""
        if failed := _TORCHRUN.search(text):
            code = int(failed[1] or failed[2])
            if failed[2] and abs(code) < 256:  # the first to fail is reported last
                self._ranks[code] = self._reported
            if len(self._codes) < _MAX_STREAMS and not (self._codes and code == -signal.SIGTERM):
                self._codes.append(code)
        elif reported := _TORCHRUN_RANK.match(text):
            self._reported = reported[1]
        elif killed := _MPI_SIGNAL.search(text):
            self._rank, self._codes = killed[1], [-int(killed[2])]
        elif blamed := _MPI_RANK.search(text):
            self._rank = self._rank or blamed[1] or blamed[2]
            return
        elif "closing signal" not in text:
            return
        self._closing, self._timestamp = True, self._timestamp or time.time()


def _clean(line: bytes) -> str:
    """Return the line as a terminal would show it, where a progress bar writes over itself."""
    return _NOISE.sub("", line.rstrip().rpartition(b"\r")[2].decode(errors="replace"))


def _name(number: int) -> str:
    is_known = number in signal.Signals.__members__.values()
    return signal.Signals(number).name if is_known else f"signal {number}"
