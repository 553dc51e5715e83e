"""Which settings to try next, and which to keep."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from modelport.tools.tune.trial import Choice, TrialResult

_BATCHES = (1, 4, 16, 64, 256)
_MAX_ON_A_GPU = 4
_NOISE = 0.97  # within this share of the best rate, the choice with fewer instances wins


def untuned(config: dict[str, Any], cores: int) -> Choice:
    """Return the current settings. Batching could change results, so it is never turned on."""
    groups = config.get("instance_group") or [{}]
    instances = sum(group.get("count", 1) for group in groups)
    merges = "dynamic_batching" in config and config.get("max_batch_size", 0) > 1
    threads = max(1, cores // (instances * _devices(config)))
    return Choice(instances, threads, config["max_batch_size"] if merges else None)


async def search(
    config: dict[str, Any], cores: int, attempt: Callable[[Choice], Awaitable[TrialResult]]
) -> AsyncIterator[TrialResult]:
    """Try how the cores are split, then the batch size, and then the splits at that size."""
    first, devices = untuned(config, cores), _devices(config)
    on_gpu = any(group.get("gpus") for group in config.get("instance_group") or ())
    share = max(1, cores // devices)
    max_instances = min(share, _MAX_ON_A_GPU) if on_gpu else share
    counts = sorted({max_instances, *(2**n for n in range(max_instances.bit_length()))})
    splits = [(count, share // count) for count in counts] + [(1, max(1, share // 2))]
    results: dict[Choice, TrialResult] = {}

    def as_it_is() -> list[Choice]:
        return [first]

    def at_best_batch() -> list[Choice]:
        return [Choice(*split, best(results.values()).choice.batch) for split in splits]

    def at_best_split() -> list[Choice]:
        choice = best(results.values()).choice
        return [choice._replace(batch=size) for size in _BATCHES if first.batch]

    for choices in (as_it_is, at_best_batch, at_best_split, at_best_batch):
        for choice in choices():
            if choice not in results:
                results[choice] = await attempt(choice)
                yield results[choice]


def best(results: Iterable[TrialResult]) -> TrialResult:
    """Return the fastest that meets the latency, or else the one that comes closest."""
    results = list(results)
    passing = [(result.level.rate, result) for result in results if result.meets and result.level]
    if not passing:
        return min(results, key=_p99)
    top = max(rate for rate, _ in passing)
    near = [result for rate, result in passing if rate >= _NOISE * top]
    return min(near, key=lambda result: result.choice.instances)


def _p99(result: TrialResult) -> float:
    level = result.level
    return level.latency_ms["p99"] if level and level.latency_ms else float("inf")


def _devices(config: dict[str, Any]) -> int:
    return max([1, *(len(group.get("gpus") or ()) for group in config.get("instance_group") or ())])
