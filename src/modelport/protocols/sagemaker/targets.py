"""Which model an invocation is for."""

from pathlib import Path

from modelport.core.errors import ServingError, clip, listing
from modelport.engine.engine import Engine
from modelport.engine.scheduling.model import ModelVersion
from modelport.formats.storage import archives
from modelport.transport.exchange import Exchange

_TARGET = b"x-amzn-sagemaker-target-model"


class TargetModels:
    def __init__(self, engine: Engine, default: str) -> None:
        self._engine = engine
        self._default = default
        self._names: dict[str, str] = {}  # by the TargetModel that the platform loaded it for

    def note(self, exchange: Exchange, name: str) -> None:
        if target := _header(exchange):
            self._names[target] = name

    def forget(self, name: str) -> None:
        self._names = {k: v for k, v in self._names.items() if v != name}

    def by_header(self, exchange: Exchange) -> ModelVersion | None:
        """A TargetModel is an archive's name, so `a.tar.gz` is the model `a`."""
        target = _header(exchange)
        if not target:
            return None
        name = self._names.get(target, target)
        stem = None if "/" in target else archives.stem(Path(target))
        if stem and not self._engine.knows(name):
            name = stem
        return self._engine.model(name, None)

    def for_invocations(self, exchange: Exchange) -> ModelVersion:
        if self._default:
            return self._engine.model(self._default, None)
        if model := self.by_header(exchange):
            return model
        names = [] if self._engine.on_demand else self._engine.top_level_models()
        if len(names) == 1:
            return self._engine.model(names[0], None)
        raise ServingError(
            (f"There are {clip(listing(names), 300)}; name" if names else "Name")
            + " a model in the header X-Amzn-SageMaker-Target-Model, or set "
            "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME",
        )


def _header(exchange: Exchange) -> str:
    return exchange.head.headers.get(_TARGET, b"").decode(errors="replace").strip()
