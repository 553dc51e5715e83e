"""Get several hosts ready for the master's mpirun."""

import os
import sys
import time
import uuid
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.training import commands, ssh, waiting
from modelport.training.job import TrainingJob
from modelport.training.rendezvous import Rendezvous
from modelport.training.running import Runner

_MARK = "MODELPORT_LAUNCH"
# For hosts whose folders or Pythons differ from the master's.
_ENTER = ["/bin/sh", "-c", 'cd "$MODELPORT_FOLDER" && exec "$MODELPORT_PYTHON" "$@"', "sh"]


def own_variables(job: TrainingJob) -> dict[str, str]:
    return _place(job) | {_MARK: uuid.uuid4().hex}


def admit_master(
    job: TrainingJob, meeting: Rendezvous, runner: Runner, scratch: Path, variables: dict[str, str]
) -> int:
    """On a worker. Returns the id of its sshd, or 0 if it did not have to start one."""
    runner.mark = f"{_MARK}={variables[_MARK]}".encode()
    ssh.write_environment(scratch / "environment", variables)
    daemon = 0
    if not (ssh.is_this_machine(job.cluster.current) or ssh.answers("localhost")):
        daemon = runner.start(ssh.daemon(), job.folder, os.environ)
    meeting.arrive(environment=str(scratch / "environment"), **_place(job))
    return daemon


def gather(job: TrainingJob, meeting: Rendezvous, scratch: Path) -> list[str]:
    """On the master. Returns the command once all can be reached, or raises SetupError."""

    def rest() -> None:
        meeting.look()
        if meeting.failure:
            raise SetupError(meeting.failure.reason)
        time.sleep(0.05)

    meeting.arrive()
    while meeting.missing:
        rest()
    workers = {host: meeting.ready[host] for host in job.cluster.hosts[1:]}
    remote = [host for host in workers if not ssh.is_this_machine(host)]
    waiting.until(ssh.answers, remote, "start sshd", rest)
    files = {host: facts.get("environment", "") for host, facts in workers.items()}
    ssh.write_agent(scratch / "agent", files)
    alike = all(_place(job).items() <= facts.items() for facts in workers.values())
    return commands.command(job, None if alike else _ENTER, str(scratch / "agent"))


def _place(job: TrainingJob) -> dict[str, str]:
    return {"MODELPORT_FOLDER": str(job.folder), "MODELPORT_PYTHON": sys.executable}
