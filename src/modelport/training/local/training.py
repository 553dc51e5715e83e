"""Try a job until it succeeds or may not be tried again, and keep what it made."""

import logging
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.storage.cache import Lease
from modelport.training import authentication, commands, job, launcher
from modelport.training.authentication import Credentials
from modelport.training.job import Cluster
from modelport.training.local import identity, layout, results
from modelport.training.local.hosts import Hosts
from modelport.training.local.layout import TrainOptions
from modelport.training.local.metrics import MetricScraper
from modelport.training.masking import Mask

log = logging.getLogger(__name__)


def describe(order: TrainOptions) -> str:
    """Each host's variables and command. Nothing is fetched, and nothing stays."""
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for host in order.here:
            root = Path(scratch, host)
            layout.lay_out(root, order, host, dict.fromkeys(order.channels, Path(scratch)))
            own = _variables(root, order)
            os.environ.update(own)
            found = launcher.read(root, Path(scratch))
            packages = found.prepare()
            added, mask = (
                own | commands.added_variables(found),
                Mask(os.environ, found.hyperparameters),
            )
            lines += [f"# On {host}, in {order.source}"]
            lines += [mask.variable(name, added[name]) for name in sorted(added)]
            lines += [mask.command(["pip", "install", *packages])] if packages else []
            lines += [mask.command(commands.command(found))]
        return "\n".join(lines).replace(scratch, str(order.output / ".job"))


def run(order: TrainOptions, patterns: dict[str, re.Pattern[str]]) -> int:
    """Raises SetupError."""
    launcher.log_to_console(job.log_level())
    holds: list[Lease] = []
    channels = {name: layout.fetch(place, holds) for name, place in order.channels.items()}
    try:
        for folder in filter(None, (order.output, order.checkpoints)):
            folder.mkdir(parents=True, exist_ok=True)
        return _try(order, channels, patterns)
    except OSError as error:
        raise SetupError(
            f"{error.filename or order.output} cannot be written: {error.strerror}"
        ) from None


def _credentials(order: TrainOptions) -> Callable[[Cluster], Credentials]:
    """Hosts that all run here are this process's children, and need only a secret of its own."""
    own = secrets.token_bytes(32) if order.here == order.hosts else None
    about = None if own else identity.of(order)
    return lambda _: Credentials(own or authentication.users_secret(), about, shared_hosts=True)


def _try(
    order: TrainOptions, channels: dict[str, Path], patterns: dict[str, re.Pattern[str]]
) -> int:
    work = Path(tempfile.mkdtemp(prefix=".job-", dir=order.output))
    roots = {host: work / host for host in order.here}
    metrics = MetricScraper(patterns, work / results.METRICS)
    hosts, code = Hosts(metrics.read, _credentials(order)), 0
    for attempt in range(order.max_restarts + 1):
        for host, root in roots.items():
            layout.lay_out(root, order, host, channels)
        codes = hosts.run(roots, lambda root: _variables(root, order))
        failed, code = next(((h, c) for h, c in codes.items() if c), ("", 0))
        if not code or hosts.stopped or attempt == order.max_restarts:
            break
        log.warning("Starting again, %d of %d times", attempt + 1, order.max_restarts)
        for root in roots.values():
            shutil.rmtree(root)
    if lines := metrics.summary():
        log.info("Metrics, which are all in %s:\n%s", results.METRICS, "\n".join(lines))
    if code:
        results.keep_failure(order.output, work, roots[failed])
    else:
        master = min(order.hosts) in order.here
        results.keep_success(order.output, work, list(roots.values()), hosts.stopped, master)
    return code


def _variables(root: Path, order: TrainOptions) -> dict[str, str]:
    """What the user has set wins, but for the places that belong to this run."""
    usual = layout.variables(root, order)
    return {k: v if k.startswith("SM_") else os.environ.get(k, v) for k, v in usual.items()}
