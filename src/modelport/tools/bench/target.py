"""What a load is put on."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from modelport.core.tensor import Shape


@dataclass(frozen=True)
class RequestOptions:
    """The flags that say what each request holds."""

    file: Path | None
    shapes: Mapping[str, Shape]
    encoding: str | None = None  # json or binary
    max_tokens: int | None = None


class RequestResult(NamedTuple):
    """How one request ended. `failure` is empty if it succeeded."""

    failure: str = ""
    tokens: int = 0
    first_token: float = 0  # when it came, by `time.perf_counter`


SUCCESS = RequestResult()


class Target(NamedTuple):
    """A model under load, with the function that sends it one request."""

    description: str  # its protocol and its inputs
    send: Callable[[], Awaitable[RequestResult]]  # it may raise ConnectionError
    streams: bool = False  # whether its responses have tokens
