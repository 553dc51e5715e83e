"""The buckets of `limits`, kept in Redis for several gateways.

A key's buckets are the hash `modelport:limits:v1:NAME`, which expires once they are full again.
"""

import asyncio
import logging
import time

from modelport.core.errors import SetupError
from modelport.gateway import limits
from modelport.gateway.limits import Buckets
from modelport.gateway.settings import GatewayKey

try:
    import redis.asyncio as redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
except ImportError:
    raise SetupError("limits in Redis need it: pip install 'modelport[gateway]'") from None

log = logging.getLogger(__name__)

_TIMEOUT = 1.0  # seconds for a response
_RETRY_SECONDS = 2.0  # seconds between tries while it is down
# The arguments are both sizes, both amounts, and whether to take them whatever is left. It returns
# the levels from before, as text, since Redis would round numbers. The clock is Redis's own.
_SCRIPT = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local kept = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'time')
local minutes = math.max(0, now - (kept[3] or now)) / 60
local before, after, empty, until_full = {}, {}, false, 60
for n = 1, 2 do
  local size = tonumber(ARGV[n])
  local level = math.min(size, (kept[n] or size) + size * minutes)
  before[n], after[n] = tostring(level), size
  if size > 0 then
    empty = empty or level < 1
    after[n] = level - ARGV[n + 2]
    until_full = math.max(until_full, (size - after[n]) * 60 / size)
  end
end
if ARGV[5] == '1' or not empty then
  redis.call('HSET', KEYS[1], 'requests', after[1], 'tokens', after[2], 'time', now)
  redis.call('EXPIRE', KEYS[1], math.ceil(math.min(until_full, 1e9)))
end
return before
"""


class RedisBuckets:
    """Limits that gateways share. While Redis is down, each enforces them by its `local` count."""

    def __init__(self, url: str, local: Buckets) -> None:
        """Raises SetupError."""
        try:
            # One more try replaces a connection from before a restart.
            pool = redis.BlockingConnectionPool.from_url(
                url, max_connections=32, retry=Retry(NoBackoff(), 1)
            )
        except ValueError:
            raise SetupError("`redis_url` is not valid; expected redis[s]://HOST:PORT") from None
        self._client = redis.Redis.from_pool(pool)
        self._script = self._client.register_script(_SCRIPT)
        self._local = local
        self._down_until = 0.0  # 0 while it is up
        self._charging: set[asyncio.Task[object]] = set()

    async def take(self, key: GatewayKey, tokens: int) -> None:
        """As `Buckets.take`."""
        levels = await self._run_script(key, 1, tokens, force=False)
        if levels is None:
            self._local.take(key, tokens, time.monotonic())
        else:
            limits.check(key, levels)
            self._local.charge(key, 1, tokens, time.monotonic())

    def charge(self, key: GatewayKey, tokens: int) -> None:
        task = asyncio.create_task(self._run_script(key, 0, tokens, force=True))
        self._charging.add(task)
        task.add_done_callback(self._charging.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._charging)
        await self._client.aclose()

    async def _run_script(
        self, key: GatewayKey, requests: int, tokens: int, force: bool
    ) -> list[float] | None:
        if time.monotonic() < self._down_until:
            return None
        was_down = bool(self._down_until)
        if was_down:  # so that only one request waits to find out
            self._down_until = time.monotonic() + _RETRY_SECONDS
        arguments = key.requests_per_minute, key.tokens_per_minute, requests, tokens, int(force)
        try:
            async with asyncio.timeout(_TIMEOUT):
                levels = await self._script([f"modelport:limits:v1:{key.name}"], arguments)
        except (redis.RedisError, OSError) as error:
            if not self._down_until:
                cause = str(error) or "it did not respond"
                log.warning("Redis is down, so this gateway counts limits by itself: %s", cause)
            self._down_until = time.monotonic() + _RETRY_SECONDS
            return None
        if was_down:
            log.info("Redis is back, and limits are shared again")
            self._down_until = 0
        return list(map(float, levels))
