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

_FLUSH_TIMEOUT = 0.5  # seconds; a process that a model started may keep our pipe open


@contextlib.contextmanager
def relayed() -> Iterator[None]:
    """Relay a command's piped output, and its workers' terminal output, through threads.

    The server itself keeps the terminal, for its lines of progress.
    """
    with contextlib.ExitStack() as stack:
        for descriptors in _outputs(_is_pipe):
            target = os.dup(descriptors[0])
            writer = stack.enter_context(_relay(target))
            for descriptor in descriptors:
                os.dup2(writer, descriptor)
                stack.callback(os.dup2, target, descriptor)
            stack.callback(sys.stdout.flush)
        _relay_workers(stack, os.isatty)
        yield


@functools.cache
def relay_for_workers() -> None:
    """Relay only the workers' output, until the exit. It is for a server inside a program."""
    stack = contextlib.ExitStack()
    _relay_workers(stack, lambda descriptor: os.isatty(descriptor) or _is_pipe(descriptor))
    atexit.register(stack.close)


def _relay_workers(stack: contextlib.ExitStack, may_block: Callable[[int], bool]) -> None:
    for descriptors in _outputs(may_block):
        writer = stack.enter_context(_relay(descriptors[0]))
        prestart.worker_output |= dict.fromkeys(descriptors, writer)
    stack.callback(prestart.worker_output.clear)


def _outputs(is_wanted: Callable[[int], bool]) -> list[list[int]]:
    """Group standard output and error by their file, so that a shared one keeps its order."""
    groups: dict[tuple[int, int], list[int]] = {}
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if is_wanted(descriptor):
                groups.setdefault((status.st_dev, status.st_ino), []).append(descriptor)
    return list(groups.values())


def _is_pipe(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


@contextlib.contextmanager
def _relay(target: int) -> Iterator[int]:
    """Yield a pipe that never fills. What is written to it goes to `target`, or is dropped."""
    reader, writer = os.pipe()
    sink = console(target)
    pump = threading.Thread(target=_pump, args=(reader, sink), name="modelport-log", daemon=True)
    pump.start()
    try:
        yield writer
    finally:
        os.close(writer)
        pump.join(_FLUSH_TIMEOUT)
        sink.close()


def _pump(reader: int, sink: BackgroundWriter) -> None:
    while data := os.read(reader, 1 << 16):
        sink.write(data)
