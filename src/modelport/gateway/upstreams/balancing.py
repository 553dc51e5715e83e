"""Which upstream is tried next. It has no clock and does no I/O."""

from collections.abc import Collection, Sequence

from modelport.gateway.upstreams.failures import FailureKind, UpstreamFailure
from modelport.gateway.upstreams.upstream import Upstream


class Balancer:
    """A weighted round robin over upstreams, with a cool-down for each one that fails."""

    def __init__(self, least_busy: bool, cooldown: float) -> None:
        self._least_busy = least_busy
        self._cooldown = cooldown

    def choose(
        self, groups: Sequence[Sequence[Upstream]], tried: Collection[Upstream], now: float
    ) -> Upstream | None:
        """Choose from the first group with a healthy upstream. Those that cool down come last.

        Once a cool-down is over, one request tries that upstream while the others keep away.
        """
        for group in groups:
            if healthy := [u for u in group if u.cool_until <= now and u not in tried]:
                chosen = healthy[0] if len(healthy) == 1 else self._round_robin(healthy)
                if chosen.cool_until:
                    chosen.cool_until = now + self._cooldown
                return chosen
        for group in groups:
            if left := [upstream for upstream in group if upstream not in tried]:
                return self._round_robin(left)
        return None

    def record_failure(self, upstream: Upstream, failure: UpstreamFailure, now: float) -> None:
        blameless = failure.kind is FailureKind.CLIENT_ERROR or not self._cooldown
        upstream.cool_until = 0 if blameless else now + max(self._cooldown, failure.wait)

    def _round_robin(self, candidates: list[Upstream]) -> Upstream:
        """Smooth weighted round robin: each gains its weight, and the leader loses their sum."""
        candidates = [upstream for upstream in candidates if upstream.weight] or candidates[:1]
        if self._least_busy and len(candidates) > 1:
            min_load = min(upstream.busy / upstream.weight for upstream in candidates)
            candidates = [u for u in candidates if u.busy / u.weight == min_load]
        for upstream in candidates:
            upstream.credit += upstream.weight
        chosen = max(candidates, key=lambda upstream: upstream.credit)
        chosen.credit -= sum([upstream.weight for upstream in candidates])
        return chosen
