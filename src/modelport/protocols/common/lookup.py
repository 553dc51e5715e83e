"""How dialects whose versions are text find a model."""

from collections.abc import Callable
from typing import Protocol

from modelport.core.errors import Code, ServingError
from modelport.core.versions import Version
from modelport.engine.engine import Engine
from modelport.engine.scheduling.model import Servable
from modelport.formats.torchserve.errors import no_model, no_version


class Lookup(Protocol):
    """Each method raises ServingError for a name that is not known."""

    def model(self, name: str, version: str | None = None) -> Servable: ...

    def names(self) -> list[str]: ...

    def is_ready(self, name: str) -> bool: ...


class EngineLookup:
    """Version 3 is `3` or `3.0`. An archive also goes by the version in its manifest."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # In a front it gives no `Model`, and compiled code would check for one.
        self._find: Callable[[str, Version | None], Servable] = engine.model

    def model(self, name: str, version: str | None = None) -> Servable:
        try:
            latest = self._find(name, None)
        except ServingError as error:
            if error.code != Code.NOT_FOUND:
                raise
            if self._engine.knows(name):
                raise ServingError(error.message, Code.UNAVAILABLE) from None
            raise no_model(name) from None
        if version is None or version == latest.spec.traits.archive_version:
            return latest
        for number in self._engine.versions(name):
            if version in (str(number), f"{number}.0"):
                return self._find(name, number)
        raise no_version(name, version)

    def names(self) -> list[str]:
        demand = self._engine.on_demand
        loaded = {spec.name for spec, _ in self._engine.statistics()}
        return sorted(loaded.union(demand.found if demand else ()))

    def is_ready(self, name: str) -> bool:
        if not self._engine.knows(name):
            raise no_model(name)
        return self._engine.is_ready(name, None)
