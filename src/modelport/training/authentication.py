"""How the launchers of a job prove to each other that they belong to it.

The master sends a random challenge. A worker replies with its own, its rank, a tag of its job and
an HMAC of them all. The master replies with its verdict and an HMAC. The secret is never sent.
"""

import contextlib
import hmac
import ipaddress
import json
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.training import ssh
from modelport.training.job import Cluster

_VARIABLE = "MODELPORT_JOB_SECRET"
_MIN_SECRET = 16  # characters of a secret
_GREETING = b"modelport-job/1\n"
_SIZE = 32  # bytes of a challenge, and of an HMAC
_TIMEOUT = 5.0  # seconds for each message


class Verdict(Enum):
    """The master's reply to a worker that wants to join."""

    ACCEPTED = b"A"
    OTHER_SECRET = b"S"
    OTHER_JOB = b"J"
    OTHER_ADDRESS = b"N"
    TAKEN = b"T"


CAUSES = {
    Verdict.OTHER_SECRET: f"has another secret; give each host the same {_VARIABLE}, or the same "
    "file ~/.config/modelport/job-secret",
    Verdict.OTHER_JOB: "runs another job; a job's hosts need the same name, code in the "
    "source folder, channels and hyperparameters, and another job needs another SM_MASTER_PORT",
    Verdict.OTHER_ADDRESS: f"finds another address under this host's name; set {_VARIABLE}",
    Verdict.TAKEN: "has a host of this name already, from another run of this job",
}


@dataclass(frozen=True)
class Credentials:
    """What the hosts of one job share."""

    secret: bytes = field(repr=False)
    job: object  # what tells this job from another with the same secret, as JSON values
    by_address: bool = False  # the secret is none, so a worker must come from its name's address
    shared_hosts: bool = False  # other jobs may be using the same hosts and ports

    def sign(self, *parts: bytes) -> bytes:
        return hmac.digest(self.secret, b"".join(parts), "sha256")

    def tag(self, cluster: Cluster) -> bytes:
        return self.sign(b"job", json.dumps([self.job, cluster.hosts], sort_keys=True).encode())


def in_container(cluster: Cluster) -> Credentials:
    """Return a SageMaker container's credentials. Raises SetupError.

    SageMaker gives a job no secret. But each instance is the job's alone, under a name that the
    platform resolves, so there an address proves who connects.
    """
    arn, name = (os.environ.get(f"TRAINING_JOB_{end}", "") for end in ("ARN", "NAME"))
    if arn and not os.environ.get(_VARIABLE) and not any(map(ssh.is_this_machine, cluster.hosts)):
        return Credentials(b"", [arn, name], by_address=True)
    return Credentials(users_secret(), [arn, name])


def users_secret() -> bytes:
    """MODELPORT_JOB_SECRET, or else a private file, which is made if need be. Raises SetupError."""
    secret, where = os.fsencode(os.environ.get(_VARIABLE, "")).strip(), _VARIABLE
    if not secret:
        folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        path = Path(folder, "modelport/job-secret")
        try:
            if not path.exists():
                _make_secret(path)
            if path.stat().st_mode & 0o077:
                raise SetupError(f"other users can open {path}; run `chmod 600` on it")
            secret, where = path.read_bytes().strip(), str(path)
        except OSError as error:
            raise SetupError(
                f"a job's hosts need a shared secret, and {path} cannot be used: "
                f"{error.strerror}; set {_VARIABLE} on each"
            ) from None
    if len(secret) < _MIN_SECRET:
        raise SetupError(f"{where} is too short; expected at least {_MIN_SECRET} random characters")
    return secret


def _make_secret(path: Path) -> None:
    """Create the file. Of hosts that share a home and start together, the first one wins."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(_SIZE), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def admit(
    connection: socket.socket,
    cluster: Cluster,
    credentials: Credentials,
    claim: Callable[[str], bool],
) -> str | None:
    """The master's side. Returns the worker's name, if `claim` grants it. Raises OSError."""
    challenge = secrets.token_bytes(_SIZE)
    connection.sendall(_GREETING + challenge)
    request, proof = _receive(connection, 2 * _SIZE + 4), _receive(connection, _SIZE)
    tag, rank = request[_SIZE:-4], int.from_bytes(request[-4:])
    if not hmac.compare_digest(proof, credentials.sign(b"worker", challenge, request)):
        verdict = Verdict.OTHER_SECRET
    elif tag != credentials.tag(cluster) or not 0 < rank < len(cluster.hosts):
        verdict = Verdict.OTHER_JOB
    elif credentials.by_address and not _comes_from(connection, cluster.hosts[rank]):
        verdict = Verdict.OTHER_ADDRESS
    else:
        verdict = Verdict.ACCEPTED if claim(cluster.hosts[rank]) else Verdict.TAKEN
    accepted = verdict is Verdict.ACCEPTED
    proof = credentials.sign(b"master", challenge, request) if accepted else bytes(_SIZE)
    connection.sendall(verdict.value + proof)
    return cluster.hosts[rank] if accepted else None


def join(connection: socket.socket, cluster: Cluster, credentials: Credentials) -> Verdict:
    """A worker's side. Raises OSError, or ValueError if the peer is no launcher."""
    if _receive(connection, len(_GREETING)) != _GREETING:
        raise ValueError("not a launcher of this version")
    challenge, rank = _receive(connection, _SIZE), cluster.hosts.index(cluster.current)
    request = secrets.token_bytes(_SIZE) + credentials.tag(cluster) + rank.to_bytes(4)
    connection.sendall(request + credentials.sign(b"worker", challenge, request))
    verdict, proof = Verdict(_receive(connection, 1)), _receive(connection, _SIZE)
    genuine = hmac.compare_digest(proof, credentials.sign(b"master", challenge, request))
    return Verdict.OTHER_SECRET if verdict is Verdict.ACCEPTED and not genuine else verdict


def _receive(connection: socket.socket, size: int) -> bytes:
    data, deadline = b"", time.monotonic() + _TIMEOUT
    while len(data) < size:
        connection.settimeout(max(0.001, deadline - time.monotonic()))
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data


def _comes_from(connection: socket.socket, host: str) -> bool:
    peer = ipaddress.ip_address(connection.getpeername()[0])
    peer = getattr(peer, "ipv4_mapped", None) or peer
    return peer in {ipaddress.ip_address(row[4][0]) for row in socket.getaddrinfo(host, None)}
