"""One host's part in a job, from its files to its exit status."""

import logging
import os
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from modelport.core.errors import SetupError, clip
from modelport.training import authentication, commands, inputs, ssh, toolkit, trainer, waiting
from modelport.training.authentication import Credentials
from modelport.training.diagnosis import Diagnosis
from modelport.training.job import Cluster, LaunchMode, Outcome, TrainingJob
from modelport.training.masking import Mask
from modelport.training.rendezvous import Rendezvous
from modelport.training.running import Runner, StoppedError, write_out

log = logging.getLogger(__name__)

_STOPPED = Outcome(143, "The job was stopped by SIGTERM before its script began.")
# Seconds that a host waits for a failure's report: as a rule, and if its own is only an echo.
_REPORT_TIMEOUT, _ECHO_TIMEOUT = 2.0, 10.0
_UNPASSABLE = re.compile(r"[\x00\ud800-\udc7f\udd00-\udfff]")
_MAX_SUMMARY = 700  # SageMaker shows 1,024 characters
_MARK = "MODELPORT_LAUNCH"
# For hosts whose folders or Pythons differ from the master's.
_ENTER = ["/bin/sh", "-c", 'cd "$MODELPORT_FOLDER" && exec "$MODELPORT_PYTHON" "$@"', "sh"]


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Further lines are indented, so that none can pass for a record."""
        text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f]", lambda m: ascii(m[0])[1:-1], self.format(record))
        write_out(f"modelport: {text}".replace("\n", "\n    ").encode(errors="replace") + b"\n")


def log_to_console(level: int) -> None:
    logger = logging.getLogger("modelport")
    logger.handlers, logger.propagate = [_Console()], False
    logger.setLevel(level or logging.DEBUG)


def read(root: Path, scratch: Path) -> TrainingJob:
    job_inputs, source = inputs.Inputs(root), root / trainer.DRIVERS / "sourcecode.json"
    if inputs.read(source):
        job = trainer.read(job_inputs, scratch)
    elif toolkit.program_of(job_inputs):
        job = toolkit.read(job_inputs, scratch)
    else:
        raise SetupError(
            f"nothing says what to run: {source} is missing or empty, and there is no "
            "`sagemaker_program`. MODELPORT_ML_ROOT moves /opt/ml"
        )
    for name, value in job.hyperparameters.items():
        if _UNPASSABLE.search(f"{name}{value}"):
            raise SetupError(
                f"the hyperparameter `{clip(name)}` holds a null character or half of a surrogate "
                "pair, which no argument can carry"
            )
    return job


def run(
    root: Path,
    detail: int = logging.INFO,
    credentials: Callable[[Cluster], Credentials] = authentication.in_container,
    always_meet: bool = False,
) -> int:
    """Run this host's part, and return its status. It takes over the process's signals and log.

    The variables are logged at level `detail`. The hosts of a job with neither torchrun nor MPI
    meet only with `always_meet`. In a container it is the platform that ends them together.
    """
    log_to_console(logging.INFO)
    with tempfile.TemporaryDirectory(prefix="modelport-", ignore_cleanup_errors=True) as scratch:
        outcome = _Launch(root, Path(scratch), detail, credentials, always_meet).run()
    if outcome.code:
        log.error("The job failed: %s", outcome.reason.partition("\n")[0])
    try:
        _record(root / "output", outcome)
    except OSError as error:
        log.error("The job's result cannot be written: %s", error)
    return outcome.code


def _record(folder: Path, outcome: Outcome) -> None:
    path = folder / ("failure" if outcome.code else "success")
    if not folder.parent.is_dir() or (path.exists() and path.stat().st_size):  # the script's own
        return
    summary, _, rest = outcome.reason.partition("\n\n")
    name = clip(os.environ.get("TRAINING_JOB_NAME") or "(no name)", 100)
    log_group = "aws/sagemaker/TrainingJobs"
    about = f"Training job {name}; its log is in the CloudWatch log group {log_group}."
    text = "\n".join([clip(summary, _MAX_SUMMARY), about, "", rest]).rstrip() + "\n"
    folder.mkdir(exist_ok=True)
    path.write_text(text if outcome.code else "", "utf-8", "replace")


class _Launch:
    _job: TrainingJob
    _rendezvous: Rendezvous

    def __init__(
        self,
        root: Path,
        scratch: Path,
        detail: int,
        credentials: Callable[[Cluster], Credentials],
        always_meet: bool,
    ) -> None:
        self._credentials, self._always_meet = credentials, always_meet
        self._root, self._scratch, self._detail = root, scratch, detail
        self._runner = Runner()
        self._mask = Mask()
        self._failure: Outcome | None = None  # for which we stopped the job ourselves
        self._failure_seen_at = 0.0  # when another host's failure became known

    def run(self) -> Outcome:
        outcome = self._guarded(self._work)
        self._runner.interruptible = False
        if hasattr(self, "_rendezvous"):
            outcome = self._agree(outcome)
            self._rendezvous.close()
        self._runner.kill_remaining()
        return outcome

    def _guarded(self, work: Callable[[], Outcome]) -> Outcome:
        try:
            return work()
        except StoppedError:
            return _STOPPED
        except (SetupError, OSError) as error:
            return Outcome(1, self._mask.text(str(error)), time.time())

    def _work(self) -> Outcome:
        self._job = job = read(self._root, self._scratch)
        log_to_console(job.log_level)
        self._mask = Mask(os.environ, job.hyperparameters)
        alone = replace(job.cluster, hosts=[job.cluster.current])
        meets = self._always_meet or job.mode is not LaunchMode.ALONE
        self._rendezvous = Rendezvous(job.cluster if meets else alone, self._credentials)
        for folder in ("model", "output/data"):
            (self._root / folder).mkdir(parents=True, exist_ok=True)
        if (packages := job.prepare()) and (outcome := self._install(packages)).code:
            return outcome
        added = commands.added_variables(job)
        shown = (self._mask.variable(name, added[name]) for name in sorted(added))
        log.log(self._detail, "The job's variables:\n%s", "\n".join(shown))
        variables = os.environ | added
        variables |= commands.toolkit_variables(self._root, variables)
        diagnosis = Diagnosis(distributed=job.mode is not LaunchMode.ALONE)
        if job.mode is LaunchMode.MPI and len(job.cluster.hosts) > 1:
            variables |= _location(job) | {_MARK: uuid.uuid4().hex}
            if not job.cluster.is_master:
                return self._follow(variables)
            command = _gather_hosts(job, self._rendezvous, self._scratch)
            return self._run(command, variables, diagnosis)
        self._rendezvous.arrive()
        # Its ranks must not join another job's. With no torchrun, nothing else waits for the hosts.
        while not self._rendezvous.may_start or (
            job.mode is LaunchMode.ALONE and self._rendezvous.missing
        ):
            if failure := self._rendezvous.failure:
                return failure
            time.sleep(0.05)
            self._rendezvous.poll()
        return self._run(commands.command(job), variables, diagnosis)

    def _install(self, packages: list[str]) -> Outcome:
        from modelport.formats.storage.remote import codeartifact

        pip = [sys.executable, "-m", "pip", "install", "--no-input", *packages]
        outcome = self._run(pip, os.environ | codeartifact.pip_variables(), Diagnosis(False, "pip"))
        self._runner.interruptible = True
        if self._runner.signalled:
            return _STOPPED
        reason = f"`pip install {' '.join(packages)}` failed: {outcome.reason}"
        return replace(outcome, reason=reason)

    def _run(self, command: list[str], variables: dict[str, str], diagnosis: Diagnosis) -> Outcome:
        log.info("Running %s", self._mask.command(command))
        status = self._runner.run(command, self._job.folder, variables, diagnosis.read, self._poll)
        stopped = self._runner.signalled or self._rendezvous.stop_asked
        outcome = diagnosis.outcome(status, stopped)
        return self._failure or replace(outcome, reason=self._mask.text(outcome.reason))

    def _poll(self) -> None:
        """Check on the other hosts: a job stops or fails on all of them together."""
        rendezvous, runner = self._rendezvous, self._runner
        try:
            rendezvous.poll(ignore_timeout=self._failure is not None)
        except SetupError as error:
            self._failure = Outcome(1, str(error), time.time())
        if runner.signalled:
            rendezvous.ask_to_stop()
        if rendezvous.failure and not rendezvous.stop_asked:
            self._failure_seen_at = self._failure_seen_at or time.monotonic()
            if time.monotonic() > self._failure_seen_at + _REPORT_TIMEOUT:
                self._failure = self._failure or rendezvous.failure
        if self._failure or rendezvous.stop_asked:
            runner.stop()

    def _follow(self, variables: dict[str, str]) -> Outcome:
        """Wait for the job's end on a worker, whose ranks the master's mpirun starts."""
        rendezvous, runner, cluster = self._rendezvous, self._runner, self._job.cluster
        daemon = _admit_master(self._job, rendezvous, runner, self._scratch, variables)
        runner.interruptible, master = False, cluster.hosts[0]
        log.info("Waiting for `%s` to run the job and report its end", master)
        while master not in rendezvous.ended and not self._failure:
            if runner.signalled and rendezvous.missing:
                return _STOPPED
            if daemon and runner.has_ended(daemon):
                raise SetupError(f"the sshd of `{cluster.current}` has ended; see the log")
            self._poll()
            time.sleep(0.05)
        return self._failure or rendezvous.ended[master]

    def _agree(self, outcome: Outcome) -> Outcome:
        """Return the failure that came first on any host, and was no echo of another."""
        rendezvous, cluster = self._rendezvous, self._job.cluster
        if self._runner.signalled:
            rendezvous.ask_to_stop()
        mode = self._job.mode
        names_host = mode is LaunchMode.TORCHRUN or (mode is LaunchMode.ALONE and self._always_meet)
        is_ours = outcome.code and outcome not in rendezvous.ended.values()
        if is_ours and names_host and len(cluster.hosts) > 1:
            summary, newline, rest = outcome.reason.partition("\n")
            outcome = replace(outcome, reason=f"{summary} (on `{cluster.current}`){newline}{rest}")
        rendezvous.report(outcome)
        deadline = time.monotonic() + (_ECHO_TIMEOUT if outcome.echo else _REPORT_TIMEOUT)
        while outcome.code and not rendezvous.all_have_ended and time.monotonic() < deadline:
            time.sleep(0.05)
            rendezvous.poll(ignore_timeout=True)
        failures = [each for each in (outcome, *rendezvous.ended.values()) if each.code]
        return min(failures, key=lambda f: (f.echo, f.timestamp)) if outcome.code else outcome


def _admit_master(
    job: TrainingJob,
    rendezvous: Rendezvous,
    runner: Runner,
    scratch: Path,
    variables: dict[str, str],
) -> int:
    """Ready a worker for the master's mpirun. Returns the id of the sshd that it started, or 0."""
    runner.mark = f"{_MARK}={variables[_MARK]}".encode()
    ssh.write_environment(scratch / "environment", variables)
    daemon = 0
    if not (ssh.is_this_machine(job.cluster.current) or ssh.is_listening("localhost")):
        daemon = runner.start(ssh.daemon(), job.folder, os.environ)
    rendezvous.arrive(environment=str(scratch / "environment"), **_location(job))
    return daemon


def _gather_hosts(job: TrainingJob, rendezvous: Rendezvous, scratch: Path) -> list[str]:
    """Return the master's mpirun command once all hosts can be reached, or raise SetupError."""

    def pause() -> None:
        rendezvous.poll()
        if rendezvous.failure:
            raise SetupError(rendezvous.failure.reason)
        time.sleep(0.05)

    rendezvous.arrive()
    while rendezvous.missing:
        pause()
    workers = {host: rendezvous.ready[host] for host in job.cluster.hosts[1:]}
    remote = [host for host in workers if not ssh.is_this_machine(host)]
    waiting.until(ssh.is_listening, remote, "start sshd", pause)
    files = {host: facts.get("environment", "") for host, facts in workers.items()}
    ssh.write_agent(scratch / "agent", files)
    alike = all(_location(job).items() <= facts.items() for facts in workers.values())
    return commands.command(job, None if alike else _ENTER, str(scratch / "agent"))


def _location(job: TrainingJob) -> dict[str, str]:
    return {"MODELPORT_FOLDER": str(job.folder), "MODELPORT_PYTHON": sys.executable}
