"""What SageMaker's environment variables say about a model's script."""

import threading
from dataclasses import dataclass
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.ml_root import relocated
from modelport.formats.storage import archives, cache
from modelport.formats.storage.cache import Lease
from modelport.formats.storage.remote.mirror import Mirror

FRAMEWORKS = ("pytorch", "sklearn", "xgboost", "huggingface", "generic")


class Submitted:
    """SAGEMAKER_SUBMIT_DIRECTORY: a folder or an archive, here or remote. It is fetched once."""

    def __init__(self, location: str, root: Path) -> None:
        self._location = location.removeprefix("file://")
        self.remote = "://" in self._location
        self._root = root
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._leases: list[Lease] = []  # for as long as the server lives

    def folder(self, archive_limit: archives.ArchiveLimit) -> Path:
        """Return its local folder, which need not exist. Blocks, and raises SetupError."""
        with self._lock:
            try:
                self._folder = self._folder or self._fetch(archive_limit)
            except SetupError as error:
                raise SetupError(f"SAGEMAKER_SUBMIT_DIRECTORY: {error}") from None
            return self._folder

    def _fetch(self, archive_limit: archives.ArchiveLimit) -> Path:
        if self.remote:
            mirror = Mirror(self._location)
            items, file = mirror.list()

            def check(new: Path) -> None:
                if file:
                    archives.unpacked(new / file, mirror.identity, archive_limit).release()

            folder, lease = mirror.fetch("code", "", items, check=check)
            inside = folder.relative_to(lease.folder) / (file or "")
            self._leases.append(lease if file else cache.working_copy(lease))
            path, identity = self._leases[-1].folder / inside, mirror.identity
        else:
            path = relocated(Path(self._location).expanduser().absolute(), self._root)
            identity = str(path)
        if not path.is_file():
            return path
        self._leases.append(archives.unpacked(path, identity, archive_limit))
        return archives.contents(self._leases[-1])


@dataclass(frozen=True)
class ScriptOptions:
    """The settings of a SageMaker script, from the container's environment variables."""

    program: str = ""  # empty leaves it at inference.py, which may then be missing
    submitted: Submitted | None = None
    framework: str = ""  # one of FRAMEWORKS; empty to detect it
    hub_model: bool = False  # HF_MODEL_ID names one, so the folder may be empty
    task: str = ""  # HF_TASK
    trusted: bool = False  # whether a Hugging Face model's own code may run
    workers: int | None = None  # in all, over every device; 0 for one on each core or GPU
    timeout: float | None = None
    default_accept: str = ""
    log_level: int = 20
