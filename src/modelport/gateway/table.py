"""The models that the gateway has now, each with its upstreams and its fallbacks."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from modelport.core.errors import listing
from modelport.gateway.settings import Account, GatewayConfig, OpenAIRoute, Route, SageMakerRoute
from modelport.gateway.upstreams.upstream import OpenAIUpstream, Upstream
from modelport.transport.client.pool import ConnectionPools

if TYPE_CHECKING:
    from modelport.gateway.upstreams.aws import Identity

log = logging.getLogger(__name__)


@dataclass(eq=False)
class RoutedModel:
    """A model's name, with the upstreams that serve it."""

    name: str  # as its first route spells it
    upstreams: list[Upstream] = field(default_factory=list)
    chain: list["RoutedModel"] = field(default_factory=list)  # itself, and then its fallbacks
    groups: list[list[Upstream]] = field(default_factory=list)  # the upstreams of each of those


class RoutingTable:
    """The models by name, from the config's routes and those of the routes file."""

    def __init__(self, config: GatewayConfig, pools: ConnectionPools) -> None:
        self._config = config
        self._pools = pools
        self._upstreams: dict[Route, Upstream] = {}
        self.models: dict[str, RoutedModel] = {}  # by their folded names
        self.identities: dict[Account, Identity] = {}

    def update(self, from_file: Sequence[Route]) -> None:
        """Rebuild the table. A route that stays keeps its turn and cool-down; requests go on."""
        upstreams: dict[Route, Upstream] = {}
        models: dict[str, RoutedModel] = {}
        for route, count in Counter([*self._config.routes, *from_file]).items():
            upstreams[route] = upstream = self._upstreams.get(route) or self._open(route)
            upstream.weight = route.weight * count
            model = models.setdefault(route.model.casefold(), RoutedModel(route.model))
            model.upstreams.append(upstream)
        for name, model in models.items():
            model.chain = [models[each] for each in self._chain(name) if each in models]
            model.groups = [each.upstreams for each in model.chain]
        self._upstreams, self.models = upstreams, models
        config = self._config
        named = {name for first, rest in config.fallbacks.items() for name in (first, *rest)}
        named |= {name for key in config.keys for name in key.models or ()}
        if unknown := sorted(named - {"*", *models}):
            log.warning("Fallbacks or keys name %s, for which there is no route", listing(unknown))

    def _chain(self, name: str) -> list[str]:
        fallbacks = self._config.fallbacks
        chain = list(dict.fromkeys([name, *fallbacks.get(name, fallbacks.get("*", ()))]))
        for each in chain:  # which grows
            chain += [m for m in dict.fromkeys(fallbacks.get(each, ())) if m not in chain]
        return chain

    def _open(self, route: Route) -> Upstream:
        if isinstance(route, OpenAIRoute):
            return OpenAIUpstream(route, self._pools)
        assert isinstance(route, SageMakerRoute)
        from modelport.gateway.upstreams.aws import Identity
        from modelport.gateway.upstreams.sagemaker import SageMakerUpstream

        if route.account not in self.identities:
            self.identities[route.account] = Identity(route.account)
        return SageMakerUpstream(route, self.identities[route.account], self._pools)
