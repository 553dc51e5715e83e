"""Serve a model with one choice of settings, and find what it carries within a latency."""

import asyncio
import contextlib
import math
import os
import re
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import SplitResult

from modelport.codecs import model_routes
from modelport.core.errors import SetupError, listing
from modelport.tools import clients, v2_client
from modelport.tools.bench import load, sweep
from modelport.tools.bench.load import Level
from modelport.tools.bench.target import RequestOptions, Target

_PORTS = ("--http-address=127.0.0.1", "--http-port=0", "--allow-grpc=off", "--allow-metrics=off")
_TIMEOUT = 600
_MAX_CONCURRENCY = 512


class Choice(NamedTuple):
    """One set of the settings that are tuned."""

    instances: int
    threads: int
    batch: int | None  # None where the model's requests are not merged

    def flags(self) -> list[str]:
        flags = ["--instances", str(self.instances), "--threads", str(self.threads)]
        return flags + (["--max-batch-size", str(self.batch)] if self.batch else [])


class TrialResult(NamedTuple):
    """What a model carried with one choice, and whether it met the latency."""

    choice: Choice
    level: Level | None  # its best within the latency, or else that of one client
    meets: bool
    failure: str = ""


@dataclass(frozen=True)
class Subject:
    """The model that is tuned, with the load and the latency that it is tried at."""

    path: str
    model: str | None
    flags: Sequence[str]  # for every server
    request_options: RequestOptions
    p99_ms: float | None
    seconds: float

    async def describe(self) -> tuple[str, dict[str, Any]]:
        """The model's name and its config, as it is served with no tuning."""
        async with self._serving([]) as url:
            with contextlib.closing(clients.HttpClient(url, {}, _TIMEOUT)) as client:
                rows = (await v2_client.get(client, "/v2/models/stats"))["model_stats"]
                names = sorted({row["name"] for row in rows})
                if self.model not in names and (self.model or len(names) != 1):
                    raise SetupError(f"{self.path} has {listing(names)}; name one with --model")
                name = self.model or names[0]
                config = await v2_client.get(client, f"{model_routes.path_of(name)}/config")
            async with sweep.open_target(url, name, self.request_options, {}, _TIMEOUT):
                return name, config

    async def attempt(self, name: str, choice: Choice) -> TrialResult:
        try:
            async with (
                self._serving(choice.flags()) as url,
                sweep.open_target(url, name, self.request_options, {}, _TIMEOUT) as target,
            ):
                return await self._climb(target, choice)
        except SetupError as error:
            return TrialResult(choice, None, False, str(error))

    async def _climb(self, target: Target, choice: Choice) -> TrialResult:
        """Double the clients while the latency holds, and then try once between the last two."""

        async def measure(concurrency: int) -> Level:
            async with sweep.progress(f"{concurrency} at once", 1.25 * self.seconds):
                await load.closed_loop(target, concurrency, self.seconds / 4)
                return await load.closed_loop(target, concurrency, self.seconds)

        # Fewer clients cannot keep every instance busy, and more only lengthen the queue.
        concurrency, enough = choice.instances, 2 * choice.instances * (choice.batch or 1)
        tried = [await measure(concurrency)]
        while self._holds(tried[-1]) and concurrency < min(enough, _MAX_CONCURRENCY):
            concurrency *= 2 if enough < 32 or concurrency >= 16 else 4
            tried.append(await measure(concurrency))
        if not self._holds(tried[-1]) and concurrency > 1:
            before = (tried[-2].concurrency or 0) if len(tried) > 1 else 0
            if (between := (before + concurrency) // 2 if before else 1) > before:
                tried.append(await measure(between))
        if holding := list(filter(self._holds, tried)):
            return TrialResult(choice, max(holding, key=lambda level: level.rate), True)
        return TrialResult(choice, tried[-1], False, next(iter(tried[-1].errors), ""))

    def _holds(self, level: Level) -> bool:
        return not level.errors and (level.latency_ms or {})["p99"] <= (self.p99_ms or math.inf)

    @contextlib.asynccontextmanager
    async def _serving(self, flags: Sequence[str]) -> AsyncIterator[SplitResult]:
        command = [sys.executable, "-P", "-m", "modelport", "serve", *self.flags, *_PORTS, *flags]
        variables = {k: v for k, v in os.environ.items() if not k.startswith("MODELPORT_API_KEYS")}
        with tempfile.TemporaryFile() as log:
            process = await asyncio.create_subprocess_exec(
                *command,
                *("--exit-timeout-secs=1", "--", self.path),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
            )
            try:
                while not (banner := re.search(r"serving on (http://\S+)\s", text := _read(log))):
                    if process.returncode is not None:
                        raise SetupError(f"the server did not start:\n{text[-2000:].strip()}")
                    await asyncio.sleep(0.05)
                yield clients.parse_url(banner[1])
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.terminate()
                await process.wait()


def _read(log: Any) -> str:
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
