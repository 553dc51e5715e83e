"""Try a job until it succeeds or may not be tried again, and keep what it made."""

import json
import logging
import math
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.storage import manifests
from modelport.formats.storage.cache import Lease
from modelport.formats.storage.remote import signatures
from modelport.training import authentication, commands, launcher
from modelport.training.authentication import Credentials
from modelport.training.job import Cluster, log_level
from modelport.training.local import layout, results
from modelport.training.local.hosts import Hosts
from modelport.training.local.layout import TrainOptions
from modelport.training.masking import Mask

log = logging.getLogger(__name__)

_CODE = (".py", ".pyx", ".sh")
# Installed packages, and the copies of earlier jobs' code that experiment trackers keep.
_NOT_THE_JOBS = ("site-packages", "node_modules", "wandb", "mlruns")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_MAX_LINE = 1 << 16


def describe(options: TrainOptions) -> str:
    """Return each host's variables and command. Nothing is fetched, and nothing stays."""
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for host in options.here:
            root = Path(scratch, host)
            layout.lay_out(root, options, host, dict.fromkeys(options.channels, Path(scratch)))
            variables = _variables(root, options)
            os.environ.update(variables)
            job = launcher.read(root, Path(scratch))
            packages = job.prepare()
            added = variables | commands.added_variables(job)
            mask = Mask(os.environ, job.hyperparameters)
            lines += [f"# On {host}, in {options.source}"]
            lines += [mask.variable(name, added[name]) for name in sorted(added)]
            lines += [mask.command(["pip", "install", *packages])] if packages else []
            lines += [mask.command(commands.command(job))]
        return "\n".join(lines).replace(scratch, str(options.output / ".job"))


def run(options: TrainOptions, patterns: dict[str, re.Pattern[str]]) -> int:
    """Run the job, and return its exit status. Raises SetupError."""
    launcher.log_to_console(log_level())
    leases: list[Lease] = []
    channels = {name: layout.fetch(location, leases) for name, location in options.channels.items()}
    try:
        for folder in filter(None, (options.output, options.checkpoints)):
            folder.mkdir(parents=True, exist_ok=True)
        return _try(options, channels, patterns)
    except OSError as error:
        raise SetupError(
            f"{error.filename or options.output} cannot be written: {error.strerror}"
        ) from None


def _credentials(options: TrainOptions) -> Callable[[Cluster], Credentials]:
    """Hosts that all run here are this process's children, and need only a secret of its own."""
    secret = secrets.token_bytes(32) if options.here == options.hosts else None
    identity = None if secret else _identity(options)
    read_secret = authentication.users_secret
    return lambda _: Credentials(secret or read_secret(), identity, shared_hosts=True)


def _try(
    options: TrainOptions, channels: dict[str, Path], patterns: dict[str, re.Pattern[str]]
) -> int:
    work = Path(tempfile.mkdtemp(prefix=".job-", dir=options.output))
    roots = {host: work / host for host in options.here}
    metrics = _MetricScraper(patterns, work / results.METRICS)
    hosts, code = Hosts(metrics.read, _credentials(options)), 0
    for attempt in range(options.max_restarts + 1):
        for host, root in roots.items():
            layout.lay_out(root, options, host, channels)
        codes = hosts.run(roots, lambda root: _variables(root, options))
        failed, code = next(((h, c) for h, c in codes.items() if c), ("", 0))
        if not code or hosts.stopped or attempt == options.max_restarts:
            break
        log.warning("Starting again, %d of %d times", attempt + 1, options.max_restarts)
        for root in roots.values():
            shutil.rmtree(root)
    if lines := metrics.summary():
        log.info("Metrics, which are all in %s:\n%s", results.METRICS, "\n".join(lines))
    if code:
        results.keep_failure(options.output, work, roots[failed])
    else:
        master = min(options.hosts) in options.here
        results.keep_success(options.output, work, list(roots.values()), hosts.stopped, master)
    return code


def _variables(root: Path, options: TrainOptions) -> dict[str, str]:
    """What the user has set wins, but for the places that belong to this run."""
    defaults = layout.variables(root, options)
    return {k: v if k.startswith("SM_") else os.environ.get(k, v) for k, v in defaults.items()}


def _identity(options: TrainOptions) -> list[object]:
    """Return what tells jobs apart, as JSON values: equal for one command on the same code."""
    code = {}
    for path in (options.source / options.script, *_code_files(options)):
        with suppress(OSError):  # the job cannot read it either
            code[str(path.relative_to(options.source))] = manifests.checksum(path)
    return [
        os.environ.get("TRAINING_JOB_NAME"),
        options.script,
        code,
        options.requirements and manifests.checksum(options.requirements),
        options.hyperparameters,
        {name: _data_name(place) for name, place in options.channels_as_given.items()},
        sorted(options.distributed),
    ]


def _code_files(options: TrainOptions) -> Iterator[Path]:
    data = {options.output, options.checkpoints, *map(Path, options.channels.values())}
    seen = set()

    def holds_code(folder: Path) -> bool:
        if folder.name.startswith(".") or folder.name in _NOT_THE_JOBS or folder in data:
            return False
        if any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS):
            return False
        return not os.path.islink(folder) or any(folder.glob("*.py"))  # or else it leads to data

    for top, folders, names in os.walk(options.source, followlinks=True):
        if (real := os.path.realpath(top)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if holds_code(Path(top, name)))
        paths = (Path(top, name) for name in names if name.endswith(_CODE) and name[0] != ".")
        yield from filter(os.path.isfile, paths)


def _data_name(location: str) -> str:
    """A channel's name for its data. Each host may have its own shard there, and its own home."""
    if "://" in location:
        address, _, query = location.partition("?")
        return f"{address.rstrip('/')}?{signatures.unsigned(query)}"
    path, home = Path(location), os.path.expanduser("~")
    return str("~" / path.relative_to(home) if path.is_relative_to(home) else path)


class _MetricScraper:
    """A scraper of numbers from a job's output, as on SageMaker. Each is written at once."""

    def __init__(self, patterns: dict[str, re.Pattern[str]], path: Path) -> None:
        self._patterns = patterns
        self._path = path
        self._rest: dict[str, bytes] = {}  # of each host's last line
        self._seen: dict[str, tuple[int, float, float, float]] = {}  # count, last, min, max
        if patterns:
            path.write_bytes(b"")

    def read(self, host: str, data: bytes) -> None:
        if not self._patterns:
            return
        *lines, rest = (self._rest.get(host, b"") + data).replace(b"\r", b"\n").split(b"\n")
        self._rest[host] = rest[-_MAX_LINE:]
        texts = [line[:_MAX_LINE].decode(errors="replace") for line in lines]
        rows = [
            row
            for text in texts
            for name, pattern in self._patterns.items()
            for match in pattern.finditer(text)
            if (row := self._record(host, name, match[1]))
        ]
        if rows:
            with suppress(OSError), self._path.open("a") as file:  # the summary still has them
                file.writelines(rows)

    def summary(self) -> list[str]:
        lines = []
        for name in self._patterns:
            count, last, lowest, highest = self._seen.get(name, (0, 0, 0, 0))
            text = f"last {last:g}, min {lowest:g}, max {highest:g}, of {count}"
            lines.append(f"{name}: {text if count else 'its pattern matched no number'}")
        return lines

    def _record(self, host: str, name: str, text: str | None) -> str:
        try:
            value = float((text or "").rstrip(".,;"))
        except ValueError:
            return ""
        count, _, lowest, highest = self._seen.get(name, (0, value, math.inf, -math.inf))
        self._seen[name] = count + 1, value, min(lowest, value), max(highest, value)
        shown = value if math.isfinite(value) else str(value)
        now = round(time.time(), 3)
        row = {"version": 1, "time": now, "host": host, "name": name, "value": shown}
        return json.dumps(row) + "\n"
