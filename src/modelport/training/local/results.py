"""What `--output` holds. The model, the other output and the metrics there are always one job's."""

import logging
import shutil
import tempfile
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.storage import durable
from modelport.training.local import packing

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
_MODEL, _OUTPUT = "model.tar.gz", "output.tar.gz"


def keep_failure(output: Path, work: Path, root: Path) -> None:
    """An earlier model stays with its own outputs. `root` is the failed host's folder in `work`."""
    (output / "failure").unlink(missing_ok=True)
    if (root / "output/failure").is_file():
        shutil.copyfile(root / "output/failure", output / "failure")
    if not (output / _MODEL).exists():
        _publish(output, work)
    _leave(work, "Nothing was packed")


def keep_success(output: Path, work: Path, roots: list[Path], stopped: bool, master: bool) -> None:
    """`roots` are the hosts' folders in `work`. `master` says if the master is one of them."""
    model, made = output / _MODEL, any(work.glob("*/model/*"))
    (output / "failure").unlink(missing_ok=True)
    if not made and model.exists() and (stopped or not master):  # no model was expected here
        log.warning("The script wrote nothing into SM_MODEL_DIR, so %s has nothing new", model)
        _leave(work, "Nothing was packed")
        return
    try:
        clashes = packing.pack([root / "model" for root in roots], work / _MODEL)
        if any(work.glob("*/output/data/*")):
            clashes += packing.pack([root / "output/data" for root in roots], work / _OUTPUT)
    except OSError as error:
        raise SetupError(f"the results cannot be packed ({error}); they are in {work}") from None
    if not made and model.exists() and not packing.is_empty(model):
        earlier = Path(tempfile.mkdtemp(prefix="earlier-", dir=output))
        _publish(earlier, output)
        log.warning("The earlier job's model and outputs are now in %s", earlier)
    _publish(output, work)
    if clashes:
        _leave(work, f"The hosts differ in {', '.join(clashes[:5])}; the first one's is packed")
    else:
        shutil.rmtree(work, ignore_errors=True)
    if made:
        log.info("%s. Serve it with: modelport serve %s", "Stopped" if stopped else "Done", model)
    else:
        log.warning("The script wrote nothing into SM_MODEL_DIR, so %s is empty", model)


def _publish(target: Path, source: Path) -> None:
    """In an order that never leaves one job's outputs beside another's model."""
    for name in (_OUTPUT, METRICS):
        (target / name).unlink(missing_ok=True)
    for name in (_MODEL, _OUTPUT, METRICS):
        if (source / name).exists():
            durable.publish(source / name, target / name)


def _leave(work: Path, why: str) -> None:
    if any(any(work.glob(pattern)) for pattern in ("*/model/*", "*/output/data/*", METRICS)):
        log.warning("%s. What the job wrote is in %s", why, work)
    else:
        shutil.rmtree(work, ignore_errors=True)
