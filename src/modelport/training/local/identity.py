"""What tells a job from another on the same hosts, where each machine runs its own command."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from modelport.formats.storage import manifests
from modelport.formats.storage.remote import signatures
from modelport.training.local.layout import TrainOptions

_CODE = (".py", ".pyx", ".sh")
# Installed packages, and the copies of earlier jobs' code that experiment trackers keep.
_NOT_THE_JOBS = ("site-packages", "node_modules", "wandb", "mlruns")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def of(order: TrainOptions) -> list[object]:
    """The same on each machine that runs one command on the same code, as JSON values."""
    code = {}
    for path in (order.source / order.script, *_code_files(order)):
        with contextlib.suppress(OSError):  # the job cannot read it either
            code[str(path.relative_to(order.source))] = manifests.checksum(path)
    return [
        os.environ.get("TRAINING_JOB_NAME"),
        order.script,
        code,
        order.requirements and manifests.checksum(order.requirements),
        order.hyperparameters,
        {name: _place(place) for name, place in order.channels_as_given.items()},
        sorted(order.distributed),
    ]


def _code_files(order: TrainOptions) -> Iterator[Path]:
    data = {order.output, order.checkpoints, *map(Path, order.channels.values())}
    seen = set()

    def holds_code(folder: Path) -> bool:
        if folder.name.startswith(".") or folder.name in _NOT_THE_JOBS or folder in data:
            return False
        if any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS):
            return False
        return not os.path.islink(folder) or any(folder.glob("*.py"))  # or else it leads to data

    for top, folders, names in os.walk(order.source, followlinks=True):
        if (real := os.path.realpath(top)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if holds_code(Path(top, name)))
        paths = (Path(top, name) for name in names if name.endswith(_CODE) and name[0] != ".")
        yield from filter(os.path.isfile, paths)


def _place(given: str) -> str:
    """A channel's name for its data. Each host may have its own shard there, and its own home."""
    if "://" in given:
        address, _, query = given.partition("?")
        return f"{address.rstrip('/')}?{signatures.unsigned(query)}"
    path, home = Path(given), os.path.expanduser("~")
    return str("~" / path.relative_to(home) if path.is_relative_to(home) else path)
