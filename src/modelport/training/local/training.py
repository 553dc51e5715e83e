"""Try a job until it succeeds or may not be tried again, and keep what it made."""

import logging
import os
import re
import shutil
import tempfile
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.store import Hold
from modelport.training import commands, job, launcher
from modelport.training.local import layout, packing
from modelport.training.local.hosts import Hosts
from modelport.training.local.layout import Order
from modelport.training.local.metrics import Metrics
from modelport.training.masking import Mask

log = logging.getLogger(__name__)


def describe(order: Order) -> str:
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


def run(order: Order, patterns: dict[str, re.Pattern[str]]) -> int:
    """Raises SetupError."""
    launcher.log_to_console(job.log_level())
    holds: list[Hold] = []
    channels = {name: layout.fetch(place, holds) for name, place in order.channels.items()}
    try:
        for folder in filter(None, (order.output, order.checkpoints)):
            folder.mkdir(parents=True, exist_ok=True)
        return _try(order, channels, Metrics(patterns, order.output / "metrics.jsonl"))
    except OSError as error:
        raise SetupError(
            f"{error.filename or order.output} cannot be written: {error.strerror}"
        ) from None


def _try(order: Order, channels: dict[str, Path], metrics: Metrics) -> int:
    hosts, code = Hosts(metrics.read), 0
    for attempt in range(order.max_restarts + 1):
        work = Path(tempfile.mkdtemp(prefix=".job-", dir=order.output))
        roots = {host: work / host for host in order.here}
        for host, root in roots.items():
            layout.lay_out(root, order, host, channels)
        codes = hosts.run(roots, lambda root: _variables(root, order))
        failed, code = next(((h, c) for h, c in codes.items() if c), ("", 0))
        if not code or hosts.stopped or attempt == order.max_restarts:
            break
        log.warning("Starting again, %d of %d times", attempt + 1, order.max_restarts)
        shutil.rmtree(work, ignore_errors=True)
    if lines := metrics.summary():
        log.info(
            "Metrics, which are all in %s:\n%s", order.output / "metrics.jsonl", "\n".join(lines)
        )
    if code:
        _keep_failure(order, work, roots[failed])
    else:
        _keep_results(order, work, list(roots.values()), hosts.stopped)
    return code


def _variables(root: Path, order: Order) -> dict[str, str]:
    """What the user has set wins, but for the places that belong to this run."""
    usual = layout.variables(root, order)
    return {k: v if k.startswith("SM_") else os.environ.get(k, v) for k, v in usual.items()}


def _keep_failure(order: Order, work: Path, root: Path) -> None:
    if (root / "output/failure").is_file():
        shutil.copyfile(root / "output/failure", order.output / "failure")
    if any(work.glob("*/model/*")) or any(work.glob("*/output/data/*")):
        log.error("Nothing was packed. What the job wrote is in %s", work)
    else:
        shutil.rmtree(work, ignore_errors=True)


def _keep_results(order: Order, work: Path, roots: list[Path], stopped: bool) -> None:
    model, made = order.output / "model.tar.gz", any(work.glob("*/model/*"))
    try:
        if made or not model.exists():
            packing.pack([root / "model" for root in roots], model)
        if any(work.glob("*/output/data/*")):
            packing.pack([root / "output/data" for root in roots], order.output / "output.tar.gz")
    except OSError as error:
        raise SetupError(f"the results cannot be packed ({error}); they are in {work}") from None
    (order.output / "failure").unlink(missing_ok=True)
    shutil.rmtree(work, ignore_errors=True)
    if made:
        log.info("%s. Serve it with: modelport serve %s", "Stopped" if stopped else "Done", model)
    else:
        log.warning("The script wrote nothing into SM_MODEL_DIR, so %s has nothing new", model)
