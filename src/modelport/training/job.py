"""A job, whichever convention described it."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from modelport.core.errors import SetupError, clip

_LEVELS = {**logging.getLevelNamesMapping(), "WARN": logging.WARNING}


class LaunchMode(Enum):
    """What starts a job's processes."""

    ALONE = "alone"  # each host runs it by itself
    TORCHRUN = "torchrun"
    MPI = "mpirun"


@dataclass(frozen=True)
class Cluster:
    """The hosts of a job, and which of them this is."""

    hosts: list[str]  # by rank; the first is the master
    current: str
    instance_type: str
    interface: str

    @property
    def is_master(self) -> bool:
        return self.current == self.hosts[0]

    @property
    def port(self) -> int:
        """torchrun's. The launchers meet on the next."""
        return setting("SM_MASTER_PORT", 7777, 65534)


@dataclass
class TrainingJob:
    """What to run on this host, and how."""

    cluster: Cluster
    folder: Path  # where it runs
    variables: dict[str, str]
    hyperparameters: dict[str, object]
    log_level: int
    # One of these two is set. A `script` may also be `-m MODULE`.
    script: list[str] = field(default_factory=list)  # for Python
    program: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    mode: LaunchMode = LaunchMode.ALONE
    per_host: int = 1
    total: int = 0  # of MPI's processes, if that is not all that the hosts have room for
    mpi_options: list[str] = field(default_factory=list)
    defaults: dict[str, str] = field(default_factory=dict)  # variables that the user's win over
    # It fetches the code and settles what runs. It returns the arguments for `pip install`.
    prepare: Callable[[], list[str]] = list


@dataclass(frozen=True)
class Outcome:
    """How a job ended on one host."""

    code: int = 0
    reason: str = ""  # its first line is the summary
    timestamp: float = 0  # of the failure, by the wall clock
    echo: bool = False  # it looks like a mere result of another rank's failure


def setting(name: str, default: int, maximum: int = 10**9) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and len(text) < 11 and 1 <= int(text) <= maximum):
        raise SetupError(f"{name} is `{clip(text)}`; expected a whole number from 1 to {maximum}")
    return int(text or default)


def log_level(default: object = logging.INFO) -> int:
    """Return the level of SM_LOG_LEVEL, which is a number or a name."""
    text = os.environ.get("SM_LOG_LEVEL", "").strip() or str(default)
    if text.isdecimal() and len(text) < 10:
        return int(text)
    if text.upper() not in _LEVELS:
        raise SetupError(f"SM_LOG_LEVEL is `{clip(text)}`; expected a number, or a name like INFO")
    return _LEVELS[text.upper()]
