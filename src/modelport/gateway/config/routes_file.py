"""The file of `model endpoint` lines, and following its edits."""

import asyncio
import logging
import re
from collections.abc import Callable
from pathlib import Path

from modelport.content.text import unmarked
from modelport.core.errors import SetupError, clip
from modelport.formats.documents import read_text
from modelport.formats.storage.writers import has_writer
from modelport.gateway.settings import Route, SageMakerRoute
from modelport.system.tasks import in_thread

log = logging.getLogger(__name__)

# Wider than AWS's rule, since another modelport may stand in for SageMaker.
ENDPOINT = re.compile(r"\w[\w.-]*", re.ASCII)
_POLL_SECONDS = 0.5


def parse(text: str, path: Path) -> list[Route]:
    """Return the routes of the file's text. Raises SetupError, with the line at fault."""
    routes: list[Route] = []
    for number, line in enumerate(unmarked(text).split("\n"), 1):
        words = re.sub(r"(^|\s)#.*", "", line).split()
        if not words:
            continue
        if len(words) != 2 or not (words[0].isprintable() and ENDPOINT.fullmatch(words[1])):
            raise SetupError(
                f"{path}:{number}: the line is {clip(ascii(line.strip()), 200)}; "
                "expected a model's name and an endpoint's name"
            )
        routes.append(SageMakerRoute(model=words[0], endpoint=words[1]))
    if not routes:
        raise SetupError(f"{path} has no routes; expected lines of `model endpoint`")
    return routes


class RoutesFile:
    """The file of ENV_AWS_ENDPOINTS_FILE. Raises SetupError if it is wrong at the start."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = read_text(path)
        self.routes = parse(self._text, path)

    async def follow(self, apply: Callable[[list[Route]], None]) -> None:
        """Apply each change that was the same at two polls, once nobody has the file open."""
        before: object = self._text
        handled = before
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            seen = await in_thread(self._poll)
            if seen is not None and seen == before and seen != handled:
                handled = seen
                try:
                    if isinstance(seen, tuple):
                        raise SetupError(*seen)
                    self.routes = parse(seen, self._path)
                    apply(self.routes)
                    log.info("%s has changed: it has %d routes", self._path, len(self.routes))
                except SetupError as error:
                    log.error("The last good routes stay: %s", error)
            before = seen

    def _poll(self) -> str | tuple[str] | None:
        """Its text, or why it cannot be read. None while it is being written."""
        try:
            text = read_text(self._path)
        except SetupError as error:
            return (str(error),)
        if text != self._text and has_writer(self._path):
            return None
        self._text = text
        return text
