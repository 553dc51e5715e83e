"""Start a fork server's process. This imports little, so that one can start before the rest."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from modelport.ipc.fork_protocol import MORE_MODULES

_BOOT = Path(__file__).parents[2] / "worker" / "boot.py"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_DEFAULTS = {
    # These libraries send usage data to their makers unless they are told not to.
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # pandas imports pyarrow, whose allocator would start a thread and so make a fork unsafe.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}

Spawned = tuple[subprocess.Popen[bytes], socket.socket]  # with the server's end of its socket
# Where workers' standard output and error lead, by number, if not to the server's own.
worker_output: dict[int, int] = {}
_early: list[tuple[dict[str, str], Spawned]] = []


def environment(variables: Mapping[str, str], threads: int, forced: bool) -> dict[str, str]:
    """Thread counts among the `variables` win over `threads`, unless that is `forced`."""
    chosen = {**_DEFAULTS, **variables}
    chosen.pop("MODELPORT_API_KEYS", None)  # so that no model's error or log can show them
    if forced or chosen.keys().isdisjoint(_THREAD_VARIABLES):
        chosen |= dict.fromkeys(_THREAD_VARIABLES, str(threads))
    return chosen


def spawn(python: Sequence[str], modules: Sequence[str], variables: dict[str, str]) -> Spawned:
    if not (_early and [*python] == [sys.executable] and _early[0][0] == variables):
        return _spawn(python, modules, variables, subprocess.DEVNULL)
    process, control = _early.pop()[1]
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:  # its socket tells of its end
        process.stdin.write(" ".join(modules).encode())
    return process, control


@contextlib.contextmanager
def prestart(module: str, threads: int) -> Iterator[None]:
    """Have a fork server import `module` while the server makes its own imports (`footprint`).

    The first model that needs these `threads` gets it. See `discard_unused`.
    """
    variables = environment(os.environ, threads, forced=False)
    spawned = _spawn([sys.executable], [module, MORE_MODULES], variables, subprocess.PIPE)
    _early.append((variables, spawned))
    try:
        yield
    finally:
        discard_unused()


def discard_unused() -> None:
    """End the fork server that `prestart` began, if no model has taken it."""
    while _early:
        process, control = _early.pop()[1]
        with control, process:
            process.kill()


def _spawn(
    python: Sequence[str], modules: Sequence[str], variables: dict[str, str], stdin: int
) -> Spawned:
    ours, theirs = socket.socketpair()
    with theirs:
        # Its own process group keeps Ctrl-C from it: the server drains first.
        process = subprocess.Popen(
            [*python, "-u", _BOOT, str(theirs.fileno()), *modules],
            stdin=stdin,
            stdout=worker_output.get(1),
            stderr=worker_output.get(2),
            env=variables,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
    return process, ours
