"""All that a server is told."""

from dataclasses import dataclass
from pathlib import Path

from modelport.engine.model import Limits
from modelport.formats.artifact import LoadOptions


@dataclass(frozen=True)
class Address:
    host: str
    port: int


@dataclass(frozen=True)
class Settings:
    paths: tuple[Path, ...]
    repositories: tuple[Path, ...]
    http: Address
    metrics: Address | None
    max_body: int
    exit_timeout: float
    exit_on_error: bool
    strict_readiness: bool
    only: frozenset[str] | None  # the models to load; None for all that are found
    options: LoadOptions
    limits: Limits
