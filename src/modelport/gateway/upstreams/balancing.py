"""Which upstream is asked next. It has no clock and does no I/O."""

from collections.abc import Collection, Sequence

from modelport.gateway.upstreams.failures import FailureKind, UpstreamFailure
from modelport.gateway.upstreams.upstream import Upstream


class Balancer:
    def __init__(self, least_busy: bool, cooldown: float) -> None:
        self._least_busy = least_busy
        self._cooldown = cooldown

    def choose(
        self, groups: Sequence[Sequence[Upstream]], tried: Collection[Upstream], now: float
    ) -> Upstream | None:
        """From the first group that has one which is well. Those that cool down come last.

        Once a cool-down is over, one request tries that upstream while the others keep away.
        """
        for group in groups:
            if well := [u for u in group if u.cool_until <= now and u not in tried]:
                chosen = well[0] if len(well) == 1 else self._in_turn(well)
                if chosen.cool_until:
                    chosen.cool_until = now + self._cooldown
                return chosen
        for group in groups:
            if left := [upstream for upstream in group if upstream not in tried]:
                return self._in_turn(left)
        return None

    def note(self, upstream: Upstream, failure: UpstreamFailure, now: float) -> None:
        blameless = failure.kind is FailureKind.MISTAKE or not self._cooldown
        upstream.cool_until = 0 if blameless else now + max(self._cooldown, failure.wait)

    def _in_turn(self, among: list[Upstream]) -> Upstream:
        """Each earns its weight, and the richest pays for all. So turns are spread evenly."""
        among = [upstream for upstream in among if upstream.weight] or among[:1]
        if self._least_busy and len(among) > 1:
            least = min(upstream.busy / upstream.weight for upstream in among)
            among = [upstream for upstream in among if upstream.busy / upstream.weight == least]
        for upstream in among:
            upstream.credit += upstream.weight
        chosen = max(among, key=lambda upstream: upstream.credit)
        chosen.credit -= sum([upstream.weight for upstream in among])
        return chosen
