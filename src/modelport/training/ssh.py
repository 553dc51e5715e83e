"""How mpirun reaches the other hosts, so that each one's ranks get that host's own environment."""

import os
import shlex
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from modelport.training import programs
from modelport.training.running import encoded

_PORT = 22
_SSH = "ssh -x -o BatchMode=yes -o StrictHostKeyChecking=accept-new -o ConnectTimeout=30"
_REMEDY = "MPI on several hosts needs OpenSSH"


def is_this_machine(host: str) -> bool:
    """Whether the host is loopback, as in a local run, where no ssh is needed."""
    return host == "localhost" or host.startswith("127.")


def is_listening(host: str) -> bool:
    with suppress(OSError, UnicodeError), socket.create_connection((host, _PORT), 2) as connection:
        return connection.recv(4) == b"SSH-"
    return False


def daemon() -> list[str]:
    """Return sshd's command, for a host that has none running. It uses the image's keys."""
    with suppress(OSError):
        os.makedirs("/run/sshd", exist_ok=True)
    return [programs.find("sshd", _REMEDY), "-D", "-e", "-o", "LogLevel=ERROR"]


def write_environment(path: Path, variables: Mapping[str, str]) -> None:
    """Write the variables for a shell to source. `path` is in a folder that only we can read."""
    names = [name for name in variables if name.isidentifier() and name.isascii()]
    lines = [
        f"command export {name}={shlex.quote(variables[name])} 2> /dev/null\n" for name in names
    ]
    path.write_bytes(b"".join(map(encoded, lines)))


def write_agent(path: Path, files: Mapping[str, str]) -> None:
    """Write the script that mpirun calls with a host and a command. `files` are environments."""
    if not all(map(is_this_machine, files)):
        programs.find("ssh", _REMEDY)
    lines = ["#!/bin/sh", "host=$1; shift", "case $host in"]
    for host, file in files.items():
        shell = "/bin/sh -c" if is_this_machine(host) else f'{_SSH} -- "$host"'
        names = dict.fromkeys([host, host if host[0].isdigit() else host.partition(".")[0]])
        start = shlex.quote(f". {shlex.quote(file)};")
        lines.append(f'{"|".join(map(shlex.quote, names))}) exec {shell} {start}" $*";;')
    path.write_text("\n".join([*lines, "esac", 'echo "no such host: $host" >&2; exit 1', ""]))
    path.chmod(0o700)
