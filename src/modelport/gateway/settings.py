"""The gateway's settings, whichever file they came from."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Account:
    """AWS credentials. By default ENV_AWS_AK and ENV_AWS_SK, or else botocore's usual search."""

    key_id: str = ""
    secret: str = field(default="", repr=False)
    token: str = field(default="", repr=False)
    profile: str = ""


@dataclass(frozen=True, kw_only=True)
class Route:
    """One upstream that serves a `model`."""

    model: str
    served_name: str | None = None  # what `model` becomes in the body
    weight: float = 1
    timeout: float | None = None


@dataclass(frozen=True, kw_only=True)
class SageMakerRoute(Route):
    """A route to a SageMaker endpoint."""

    endpoint: str
    component: str = ""
    region: str = ""
    account: Account = Account()


@dataclass(frozen=True, kw_only=True)
class OpenAIRoute(Route):
    """A route to a server of OpenAI's API."""

    base: str
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # with its key


@dataclass(frozen=True, eq=False)
class GatewayKey:
    """A client's key, with the models that it may use and its limits."""

    name: str
    digest: bytes = field(repr=False)
    models: frozenset[str] | None = None  # folded; None for all
    requests_per_minute: int = 0  # 0 for no limit
    tokens_per_minute: int = 0

    @property
    def is_limited(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute)

    def allows(self, model: str) -> bool:
        return self.models is None or model.casefold() in self.models


@dataclass
class GatewayConfig:
    """All routes, keys and routing settings of one gateway."""

    routes: list[Route] = field(default_factory=list)
    fallbacks: dict[str, list[str]] = field(default_factory=dict)  # folded; `*` for any other
    keys: list[GatewayKey] = field(default_factory=list)
    least_busy: bool = False
    cooldown: float = 5
    timeout: float = 180
    redis_url: str = field(default="", repr=False)
