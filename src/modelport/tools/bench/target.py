"""What a load is put on."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from modelport.core.tensor import Shape


@dataclass(frozen=True)
class RequestOptions:
    """What the user said of the requests."""

    file: Path | None
    shapes: Mapping[str, Shape]
    encoding: str | None = None  # json or binary
    max_tokens: int | None = None


class RequestResult(NamedTuple):
    failure: str = ""
    tokens: int = 0
    first_token: float = 0  # when it came, by `time.perf_counter`


WELL = RequestResult()


class Target(NamedTuple):
    about: str  # its protocol and its inputs
    ask: Callable[[], Awaitable[RequestResult]]  # it may raise ConnectionError
    streams: bool = False  # whether its answers have tokens
