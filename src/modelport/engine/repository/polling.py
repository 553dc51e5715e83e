"""Follow the repositories. A change counts once it has held still from one look to the next."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Mapping

from modelport.core.errors import SetupError
from modelport.engine.repository.loader import Loader, LoadRequest, ReloadPolicy
from modelport.engine.repository.registry import Registry
from modelport.formats.discovery import Catalog
from modelport.formats.sources import Fingerprint, Source
from modelport.system.tasks import in_thread

log = logging.getLogger(__name__)

_LONGEST_MENDING = 4.0  # seconds between looks at a model that failed at start


class Poller:
    def __init__(self, catalog: Catalog, registry: Registry, loader: Loader) -> None:
        self._catalog = catalog
        self._registry = registry
        self._loader = loader
        self._seen: dict[str, Fingerprint] = {}
        self._said: dict[str, str] = {}  # so that what lasts is logged once
        self._looking = asyncio.Lock()

    async def whole(self, sources: Mapping[str, Source]) -> dict[str, Source]:
        """At start: those with no file open for writing. The others are left to later looks."""
        self._seen = await in_thread(_stamps, sources)
        return {k: v for k, v in sources.items() if await self._is_whole(v, self._seen[k], {})}

    async def run(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            try:
                await self.look()
                self._said.pop("", None)
            except (SetupError, OSError) as error:
                self._say("", logging.WARNING, f"Polling failed, and changes nothing: {error}")

    async def mend(self, names: Collection[str], longest: float) -> None:
        """Load each of these once its files have changed, until it serves or is unloaded."""
        pause, entries = 0.25, self._registry.entries
        while names := [n for n in names if entries[n].failure and not entries[n].versions]:
            await asyncio.sleep(pause := min(2 * pause, longest, _LONGEST_MENDING))
            with contextlib.suppress(SetupError, OSError):
                sources = await in_thread(self._catalog.scan)
                own = {name: sources[name] for name in names if name in sources}
                before, self._seen = self._seen, await in_thread(_stamps, own)
                for name, stamp in self._seen.items():
                    entry = entries[name]
                    changed = stamp == before.get(name) and stamp != entry.tried
                    if changed and await self._is_whole(own[name], stamp, {}) and entry.failure:
                        await self._loader.load(
                            name, LoadRequest(sources, ReloadPolicy.UNLESS_TRIED)
                        )

    async def look(self) -> tuple[bool, dict[str, str]]:
        """Returns whether a change has yet to hold still, and why each load failed that did."""
        async with self._looking:
            sources = await in_thread(self._catalog.scan)
            before, self._seen = self._seen, await in_thread(_stamps, sources)
            entries, due, unsettled = self._registry.entries, {}, False
            for name in [name for name, entry in entries.items() if entry.wanted]:
                if name not in sources and name not in before:
                    self._loader.unload(name, steps_too=False)
                unsettled |= name not in sources and name in before
            for name, stamp in self._seen.items():
                tried = entries[name].tried if name in entries else None
                if stamp == tried:
                    continue
                if stamp != before.get(name):
                    unsettled = True
                elif await self._is_whole(sources[name], stamp, tried or {}):
                    due[name] = sources[name]
            order = LoadRequest(due, ReloadPolicy.UNLESS_TRIED, stamps=self._seen)
            failures = await asyncio.gather(*(self._loader.load(name, order) for name in due))
            return unsettled, {k: v.whole for k, v in zip(due, failures, strict=True) if v}

    async def _is_whole(self, source: Source, stamp: Fingerprint, earlier: Fingerprint) -> bool:
        changed = [path for path, mark in stamp.items() if earlier.get(path) != mark]
        file = await in_thread(source.being_written, changed)
        if file is None:
            self._said.pop(source.name, None)
        else:
            text = f"Model `{source.name}` waits for {file}, which is still being written"
            self._say(source.name, logging.INFO, text)
        return file is None

    def _say(self, subject: str, level: int, text: str) -> None:
        if self._said.get(subject) != text:
            self._said[subject] = text
            log.log(level, "%s", text)


def _stamps(sources: Mapping[str, Source]) -> dict[str, Fingerprint]:
    return {name: source.stamp() for name, source in sources.items()}
