"""What `--output` holds. The model, the other output and the metrics there are always one job's."""

import filecmp
import logging
import shutil
import tarfile
import tempfile
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.storage import durable

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
_MODEL, _OUTPUT = "model.tar.gz", "output.tar.gz"


def keep_failure(output: Path, work: Path, root: Path) -> None:
    """Keep a failed job's reason. `root` is the failed host's folder in `work`.

    An earlier model stays with its own outputs.
    """
    (output / "failure").unlink(missing_ok=True)
    if (root / "output/failure").is_file():
        shutil.copyfile(root / "output/failure", output / "failure")
    if not (output / _MODEL).exists():
        _publish(output, work)
    _leave(work, "Nothing was packed")


def keep_success(output: Path, work: Path, roots: list[Path], stopped: bool, master: bool) -> None:
    """Pack the results of `roots`, the hosts' folders in `work`, which may include the `master`."""
    model, made = output / _MODEL, any(work.glob("*/model/*"))
    (output / "failure").unlink(missing_ok=True)
    if not made and model.exists() and (stopped or not master):  # no model was expected here
        log.warning("The script wrote nothing into SM_MODEL_DIR, so %s has nothing new", model)
        _leave(work, "Nothing was packed")
        return
    try:
        clashes = pack([root / "model" for root in roots], work / _MODEL)
        if any(work.glob("*/output/data/*")):
            clashes += pack([root / "output/data" for root in roots], work / _OUTPUT)
    except OSError as error:
        raise SetupError(f"the results cannot be packed ({error}); they are in {work}") from None
    if not made and model.exists() and not is_empty(model):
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
    """Move the results, in an order that never leaves one job's outputs beside another's model."""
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


def pack(folders: list[Path], target: Path) -> list[str]:
    """Merge folders into an archive. Of two files with one name, the first wins. Raises OSError.

    Returns the names of those that were left out though their content differs.
    """
    packed: dict[str, Path] = {}
    clashes: list[str] = []

    def once(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        path = folder / member.name
        first = packed.setdefault(member.name, path)
        if first == path or (member.isdir() and first.is_dir()):
            return member
        if not filecmp.cmp(first, path, shallow=False):
            clashes.append(member.name)
        return None

    # Weights hardly compress. A link is followed, since its target would not travel.
    with tarfile.open(target, "w:gz", compresslevel=1, dereference=True) as archive:
        for folder in folders:
            for path in sorted(folder.glob("*")):
                archive.add(path, path.name, filter=once)
    return clashes


def is_empty(archive: Path) -> bool:
    try:
        with tarfile.open(archive) as opened:
            return opened.next() is None
    except (tarfile.TarError, EOFError):
        return False
