"""One host's part in a job, from its files to its exit status."""

import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from modelport.core.errors import SetupError, clip
from modelport.training import authentication, commands, inputs, mpi, toolkit, trainer
from modelport.training.authentication import Credentials
from modelport.training.diagnosis import Diagnosis
from modelport.training.job import Cluster, LaunchMode, Outcome, TrainingJob
from modelport.training.masking import Mask
from modelport.training.rendezvous import Rendezvous
from modelport.training.running import Runner, StoppedError, write_out

log = logging.getLogger(__name__)

_STOPPED = Outcome(143, "The job was stopped by SIGTERM before its script began.")
_OWN_WORD, _OTHERS_WORD = 2.0, 10.0  # seconds that a host waits to hear of a failure
_UNPASSABLE = re.compile(r"[\x00\ud800-\udc7f\udd00-\udfff]")
_MOST_GIST = 700  # SageMaker shows 1,024 characters


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Further lines are indented, so that none can pass for a record."""
        text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f]", lambda m: ascii(m[0])[1:-1], self.format(record))
        write_out(f"modelport: {text}".replace("\n", "\n    ").encode(errors="replace") + b"\n")


def log_to_console(level: int) -> None:
    own = logging.getLogger("modelport")
    own.handlers, own.propagate = [_Console()], False
    own.setLevel(level or logging.DEBUG)


def read(root: Path, scratch: Path) -> TrainingJob:
    given, source = inputs.Inputs(root), root / trainer.DRIVERS / "sourcecode.json"
    if inputs.read(source):
        found = trainer.read(given, scratch)
    elif toolkit.program_of(given):
        found = toolkit.read(given, scratch)
    else:
        raise SetupError(
            f"nothing says what to run: {source} is missing or empty, and there is no "
            "`sagemaker_program`. MODELPORT_ML_ROOT moves /opt/ml"
        )
    for name, value in found.hyperparameters.items():
        if _UNPASSABLE.search(f"{name}{value}"):
            raise SetupError(
                f"the hyperparameter `{clip(name)}` holds a null character or half of a surrogate "
                "pair, which no argument can carry"
            )
    return found


def run(
    root: Path,
    detail: int = logging.INFO,
    credentials: Callable[[Cluster], Credentials] = authentication.in_container,
    always_meet: bool = False,
) -> int:
    """It takes over the process's signals and log. The variables are logged at level `detail`.

    The hosts of a job with neither torchrun nor MPI meet only with `always_meet`. In a container
    it is the platform that ends them together.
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
    gist, _, rest = outcome.reason.partition("\n\n")
    name = clip(os.environ.get("TRAINING_JOB_NAME") or "(no name)", 100)
    about = (
        f"Training job {name}; its log is in the CloudWatch log group aws/sagemaker/TrainingJobs."
    )
    text = "\n".join([clip(gist, _MOST_GIST), about, "", rest]).rstrip() + "\n"
    folder.mkdir(exist_ok=True)
    path.write_text(text if outcome.code else "", "utf-8", "replace")


class _Launch:
    _job: TrainingJob
    _meeting: Rendezvous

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
        self._trouble: Outcome | None = None  # for which we stopped the job ourselves
        self._heard = 0.0  # when another host's failure became known

    def run(self) -> Outcome:
        outcome = self._guarded(self._work)
        self._runner.interruptible = False
        if hasattr(self, "_meeting"):
            outcome = self._agree(outcome)
            self._meeting.close()
        self._runner.sweep()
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
        meets = self._always_meet or job.way is not LaunchMode.ALONE
        self._meeting = Rendezvous(job.cluster if meets else alone, self._credentials)
        for folder in ("model", "output/data"):
            (self._root / folder).mkdir(parents=True, exist_ok=True)
        if (packages := job.prepare()) and (outcome := self._install(packages)).code:
            return outcome
        added = commands.added_variables(job)
        shown = (self._mask.variable(name, added[name]) for name in sorted(added))
        log.log(self._detail, "The job's variables:\n%s", "\n".join(shown))
        variables = os.environ | added
        variables |= commands.toolkit_variables(self._root, variables)
        if job.way is LaunchMode.MPI and len(job.cluster.hosts) > 1:
            variables |= mpi.own_variables(job)
            if not job.cluster.is_master:
                return self._follow(variables)
            return self._run(mpi.gather(job, self._meeting, self._scratch), variables, True)
        self._meeting.arrive()
        # Its ranks must not join another job's. With no torchrun, nothing else waits for the hosts.
        while not self._meeting.may_start or (
            job.way is LaunchMode.ALONE and self._meeting.missing
        ):
            if failure := self._meeting.failure:
                return failure
            time.sleep(0.05)
            self._meeting.look()
        return self._run(commands.command(job), variables, job.way is not LaunchMode.ALONE)

    def _install(self, packages: list[str]) -> Outcome:
        from modelport.formats.storage.remote import codeartifact

        pip = [sys.executable, "-m", "pip", "install", "--no-input", *packages]
        outcome = self._run(pip, os.environ | codeartifact.pip_variables(), False)
        self._runner.interruptible = True
        if self._runner.signalled:
            return _STOPPED
        told = outcome.reason.removeprefix("The script ")
        return replace(outcome, reason=f"`pip install {' '.join(packages)}` failed: {told}")

    def _run(self, command: list[str], variables: dict[str, str], distributed: bool) -> Outcome:
        log.info("Running %s", self._mask.command(command))
        causes = Diagnosis(distributed)
        status = self._runner.run(command, self._job.folder, variables, causes.read, self._look)
        stopped = self._runner.signalled or self._meeting.stop_asked
        outcome = causes.outcome(status, stopped)
        return self._trouble or replace(outcome, reason=self._mask.text(outcome.reason))

    def _look(self) -> None:
        """A job stops or fails on all of its hosts together."""
        meeting, runner = self._meeting, self._runner
        try:
            meeting.look(patient=self._trouble is not None)
        except SetupError as error:
            self._trouble = Outcome(1, str(error), time.time())
        if runner.signalled:
            meeting.ask_to_stop()
        if meeting.failure and not meeting.stop_asked:
            self._heard = self._heard or time.monotonic()
            if time.monotonic() > self._heard + _OWN_WORD:
                self._trouble = self._trouble or meeting.failure
        if self._trouble or meeting.stop_asked:
            runner.stop()

    def _follow(self, variables: dict[str, str]) -> Outcome:
        """The master's mpirun starts this host's ranks."""
        meeting, runner, cluster = self._meeting, self._runner, self._job.cluster
        daemon = mpi.admit_master(self._job, meeting, runner, self._scratch, variables)
        runner.interruptible, master = False, cluster.hosts[0]
        log.info("Waiting for `%s` to run the job and tell of its end", master)
        while master not in meeting.ended and not self._trouble:
            if runner.signalled and meeting.missing:
                return _STOPPED
            if daemon and runner.has_ended(daemon):
                raise SetupError(f"the sshd of `{cluster.current}` has ended; see the log")
            self._look()
            time.sleep(0.05)
        return self._trouble or meeting.ended[master]

    def _agree(self, own: Outcome) -> Outcome:
        """Every host reports the failure that came first, and was no echo of another."""
        meeting, cluster = self._meeting, self._job.cluster
        if self._runner.signalled:
            meeting.ask_to_stop()
        way = self._job.way
        names_host = way is LaunchMode.TORCHRUN or (way is LaunchMode.ALONE and self._always_meet)
        is_ours = own.code and own not in meeting.ended.values()
        if is_ours and names_host and len(cluster.hosts) > 1:
            gist, newline, rest = own.reason.partition("\n")
            own = replace(own, reason=f"{gist} (on `{cluster.current}`){newline}{rest}")
        meeting.tell(own)
        deadline = time.monotonic() + (_OTHERS_WORD if own.echo else _OWN_WORD)
        while own.code and not meeting.all_have_ended and time.monotonic() < deadline:
            time.sleep(0.05)
            meeting.look(patient=True)
        failures = [each for each in (own, *meeting.ended.values()) if each.code]
        return min(failures, key=lambda each: (each.echo, each.moment)) if own.code else own
