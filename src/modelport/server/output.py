"""Keep an output that nobody reads from stopping the server, or a model that prints."""

import atexit
import contextlib
import functools
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator

from modelport.engine.workers import prestart
from modelport.telemetry.background_writer import BackgroundWriter, console

_LAST_WAIT = 0.5  # seconds; a process that a model started may keep our pipe open


@contextlib.contextmanager
def relayed() -> Iterator[None]:
    """For a command. Meanwhile its pipes, and its workers' terminal, lead to threads that read.

    The server itself keeps the terminal, for its lines of progress.
    """
    with contextlib.ExitStack() as stack:
        for numbers in _outputs(_is_pipe):
            outer = os.dup(numbers[0])
            writer = stack.enter_context(_relay(outer))
            for number in numbers:
                os.dup2(writer, number)
                stack.callback(os.dup2, outer, number)
            stack.callback(sys.stdout.flush)
        _relay_workers(stack, os.isatty)
        yield


@functools.cache
def relay_for_workers() -> None:
    """For a server inside a program, whose own output stays as it is. It lasts until the exit."""
    stack = contextlib.ExitStack()
    _relay_workers(stack, lambda number: os.isatty(number) or _is_pipe(number))
    atexit.register(stack.close)


def _relay_workers(stack: contextlib.ExitStack, may_block: Callable[[int], bool]) -> None:
    for numbers in _outputs(may_block):
        prestart.worker_output |= dict.fromkeys(numbers, stack.enter_context(_relay(numbers[0])))
    stack.callback(prestart.worker_output.clear)


def _outputs(chosen: Callable[[int], bool]) -> list[list[int]]:
    """Standard output and error. Where both are one they stay one, so lines keep their order."""
    groups: dict[tuple[int, int], list[int]] = {}
    for number in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(number)
            if chosen(number):
                groups.setdefault((status.st_dev, status.st_ino), []).append(number)
    return list(groups.values())


def _is_pipe(number: int) -> bool:
    mode = os.fstat(number).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


@contextlib.contextmanager
def _relay(outer: int) -> Iterator[int]:
    """Gives a pipe that never fills. What is written to it goes on to `outer`, or is dropped."""
    reader, writer = os.pipe()
    sink = console(outer)
    pump = threading.Thread(target=_pump, args=(reader, sink), name="modelport-log", daemon=True)
    pump.start()
    try:
        yield writer
    finally:
        os.close(writer)
        pump.join(_LAST_WAIT)
        sink.close()


def _pump(reader: int, sink: BackgroundWriter) -> None:
    while data := os.read(reader, 1 << 16):
        sink.write(data)
