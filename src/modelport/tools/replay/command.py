"""Send each request to both servers, and report."""

import asyncio
import contextlib
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import SplitResult

from tqdm import tqdm

from modelport.codecs import recording
from modelport.codecs.recording import Recorded
from modelport.content import text
from modelport.core.errors import SetupError
from modelport.system.terminal import plain
from modelport.tools import clients, contents, showing
from modelport.tools.bench.load import PERCENTILES, spread
from modelport.tools.clients import GrpcClient, HttpClient
from modelport.tools.replay.differences import Tolerance
from modelport.tools.showing import figure

_SHOWN = 20


@dataclass(frozen=True)
class ReplayOptions:
    file: Path
    old: Sequence[SplitResult]
    new: Sequence[SplitResult]
    headers: clients.Headers
    tolerance: Tolerance
    concurrency: int
    timeout: float
    json_file: str | None


class _Heard(NamedTuple):
    status: str  # or what went wrong
    content: Any = None
    refusal: str | None = None
    answered: bool = True


class _Side:
    def __init__(self, flag: str, found: Sequence[HttpClient | GrpcClient]) -> None:
        self.flag = flag
        self.clients = {"grpc" if isinstance(c, GrpcClient) else "http": c for c in found}
        self.seconds: list[float] = []
        if len(self.clients) < len(found):
            raise SetupError(f"{flag} takes one URL for HTTP, and one for gRPC")

    async def ask(self, request: Recorded) -> _Heard:
        client, began = self.clients[request.protocol], perf_counter()
        try:
            if isinstance(client, GrpcClient):
                outcome = await client.send(
                    client.head(request.path, request.headers), request.body
                )
                took, status = perf_counter() - began, f"gRPC {outcome.status}"
                if outcome.status:
                    return _Heard(status, refusal=plain(outcome.reason))
                content = contents.of_messages(request.path, outcome.messages)
            else:
                reply = await client.send(client.message(*request[1:]))
                took, status = perf_counter() - began, f"HTTP {reply.status}"
                if reply.status >= 300:
                    return _Heard(status, refusal=plain(reply.body))
                content = contents.of_reply(reply)
        except ConnectionError as error:
            if not self.seconds and isinstance(error, clients.UnreachableError):
                raise SetupError(f"{self.flag} {client.url.geturl()} {error}") from None
            return _Heard(f"no answer: it {error}", answered=False)
        self.seconds.append(took)
        return _Heard(status, content)


async def run(order: ReplayOptions) -> int:
    """The status is 1 if any answers differ, or if no request was answered well."""
    say = partial(print, file=sys.stderr if order.json_file == "-" else sys.stdout, flush=True)
    counts = Counter(request.protocol for _, request in _recorded_requests(order.file, say))
    if not counts:
        raise SetupError(f"{order.file} has no request")
    with contextlib.ExitStack() as stack:
        sides = []
        for flag, urls in (("--old", order.old), ("--new", order.new)):
            made = [clients.connect(url, order.headers, order.timeout) for url in urls]
            sides.append(_Side(flag, [stack.enter_context(contextlib.closing(c)) for c in made]))
            for protocol in counts.keys() - sides[-1].clients.keys():
                raise SetupError(
                    f"{order.file} has {counts[protocol]} requests over {protocol}; "
                    f"add {flag} {protocol}://HOST:PORT"
                )
        refused, found = await _compare(order, sides, counts.total())
    same = counts.total() - refused.total() - len(found)
    for item in found[:_SHOWN]:
        say(f"line {item['line']}, {plain(item['path'])}: {item['difference']}")
    if len(found) > _SHOWN:
        say(f"and {len(found) - _SHOWN} more; --json has them all")
    for why, count in refused.most_common(3):
        say(f"both refused {count}, the new one with {why}")
    say(f"{same} the same, {len(found)} different, {refused.total()} refused by both")
    latencies = {side.flag[2:]: spread(side.seconds) for side in sides}
    headings = ["server", *(f"{name} ms" for name in PERCENTILES)]
    say(showing.row(headings, headings))
    for name, own in latencies.items():
        say(showing.row([name, *(figure((own or {}).get(p)) for p in PERCENTILES)], headings))
    if order.json_file:
        report = {"version": 1, "same": same, "refused_by_both": refused.total()}
        text = json.dumps(report | {"differences": found, "latency_ms": latencies}, indent=2)
        showing.write(order.json_file, text + "\n")
    return int(bool(found) or not same)


async def _compare(
    order: ReplayOptions, sides: list[_Side], total: int
) -> tuple[Counter[str], list[dict[str, Any]]]:
    """The refusals that both gave, and the differences."""
    # A server may still be recording, even these very requests.
    requests = zip(range(total), _recorded_requests(order.file, lambda _: None), strict=False)
    refused, found = Counter[str](), list[dict[str, Any]]()

    async def work() -> None:
        for count, (line, request) in requests:
            turn = 1 if count % 2 else -1  # in turns, so that neither always follows the other
            old, new = [await side.ask(request) for side in sides[::turn]][::turn]
            if old.status != new.status or not new.answered:
                difference = f"it was {_whole(old)}, and is {_whole(new)}"
            elif new.refusal is not None:
                refused[_whole(new)] += 1
                difference = ""
            else:
                difference = order.tolerance.difference(old.content, new.content)
            if difference:
                found.append({"line": line, "path": request.path, "difference": difference})
            bar.update()

    with tqdm(total=total, leave=False, disable=None, unit=" requests") as bar:
        await asyncio.gather(*(work() for _ in range(order.concurrency)))
    return refused, sorted(found, key=lambda item: item["line"])


def _whole(heard: _Heard) -> str:
    return f"{heard.status} ({heard.refusal})" if heard.refusal else heard.status


def _recorded_requests(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[int, Recorded]]:
    """Each with its line. Raises SetupError.

    One that a user wrote needs no first line, and recordings may be joined end to end.
    """
    try:
        with path.open("rb") as file:
            for number, line in enumerate(text.reader(file, errors="surrogateescape"), 1):
                if found := _read(
                    line if line[:1] == "{" else text.unmarked(line), f"{path}:{number}", warn
                ):
                    yield number, found
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not a text file") from None


def _read(line: str, where: str, warn: Callable[[str], None]) -> Recorded | None:
    if not line.strip():
        return None
    if len(line) < 256 and (version := recording.version_of(line)) is not None:
        if version != recording.VERSION:
            hint = "upgrade modelport" if isinstance(version, int) else "expected a number"
            raise SetupError(f"{where}: its format is {plain(json.dumps(version))}; {hint}")
        return None
    try:
        return recording.read(line)
    except UnicodeError:
        raise SetupError(f"{where} is not UTF-8; give such a body as `body_base64`") from None
    except ValueError as error:
        if "truncated" in str(error) and line.startswith('{"path":"') and '"time":' in line[:2048]:
            warn(f"{where} was cut short while it was recorded, and is left out")
            return None
        raise SetupError(f"{where} is no request: {plain(str(error))}") from None
