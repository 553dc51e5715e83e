"""Where /opt/ml is on this machine."""

import os
from pathlib import Path

ML_ROOT = Path("/opt/ml")
_VARIABLES = ("MODELPORT_ML_ROOT", "SAGEMAKER_BASE_DIR")


def root() -> Path:
    named = (os.environ.get(name, "").strip() for name in _VARIABLES)
    return Path(next(filter(None, named), ML_ROOT)).expanduser().absolute()


def relocated(path: Path, root: Path) -> Path:
    """A path as the platform writes it, on a machine where /opt/ml is at `root`."""
    moved = path.is_relative_to(ML_ROOT) and not path.is_relative_to(root)
    return root / path.relative_to(ML_ROOT) if moved else path
