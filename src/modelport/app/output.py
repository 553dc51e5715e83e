"""Keep a pipe that nobody reads from stopping the server, or a model that prints."""

import contextlib
import os
import stat
import sys
import threading
from collections.abc import Iterator

from modelport.transport.sink import Sink, console

_LAST_WAIT = 0.5  # seconds; a process that a model started may keep our pipe open


@contextlib.contextmanager
def relayed() -> Iterator[None]:
    """Meanwhile standard output and error, if they are pipes, lead to threads that always read.

    Workers inherit them. Where both are one pipe they stay one, so lines keep their order.
    """
    groups: dict[tuple[int, int], list[int]] = {}
    for number in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(number)
            if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                groups.setdefault((status.st_dev, status.st_ino), []).append(number)
    with contextlib.ExitStack() as stack:
        for numbers in groups.values():
            stack.enter_context(_relay(numbers))
        yield


@contextlib.contextmanager
def _relay(numbers: list[int]) -> Iterator[None]:
    outer, (reader, writer) = os.dup(numbers[0]), os.pipe()
    sink = console(outer)
    pump = threading.Thread(target=_pump, args=(reader, sink), name="modelport-log", daemon=True)
    pump.start()
    for number in numbers:
        os.dup2(writer, number)
    os.close(writer)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number in numbers:
            os.dup2(outer, number)
        pump.join(_LAST_WAIT)
        sink.close()


def _pump(reader: int, sink: Sink) -> None:
    while data := os.read(reader, 1 << 16):
        sink.write(data)
