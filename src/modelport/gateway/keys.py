"""Which key a caller bears. Only digests are kept."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

from modelport.codecs.openai import OpenAIError
from modelport.core.errors import SetupError
from modelport.gateway.settings import GatewayKey
from modelport.transport.auth import keys

_ANYONE = GatewayKey("-", b"")


def from_environment() -> list[GatewayKey]:
    """Raises SetupError."""
    given = keys.read()
    own = [key for key in given if key.rights & keys.Right.INFERENCE]
    if given and not own:
        raise SetupError("MODELPORT_API_KEYS has no key with the right to inference")
    return [GatewayKey(f"key-{n}", key.digest) for n, key in enumerate(own, 1)]


class Keys:
    """With none, anyone may call."""

    def __init__(self, given: Sequence[GatewayKey]) -> None:
        """Raises SetupError."""
        self._keys: dict[bytes, GatewayKey] = {}  # by the start of their digests
        names = set()
        for key in given:
            other = self._keys.setdefault(key.digest[:8], key)
            if key.name in names:
                raise SetupError(f"two keys are named `{key.name}`")
            if _rights(other) != _rights(key):
                raise SetupError(f"the keys `{other.name}` and `{key.name}` are the same")
            names.add(key.name)

    def check(self, headers: Mapping[bytes, bytes]) -> GatewayKey:
        """The time of a look-up tells only of a guess's digest, and so nothing of a key."""
        if not self._keys:
            return _ANYONE
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        found = hashlib.sha256(given.strip()).digest()
        key = self._keys.get(found[:8])
        if (
            key is not None
            and hmac.compare_digest(key.digest, found)
            and scheme.lower() == b"bearer"
        ):
            return key
        problem = "The API key is not valid" if given else "There is no API key"
        raise OpenAIError(
            401,
            f"{problem}; send one of the gateway's as `Authorization: Bearer KEY`",
            b"WWW-Authenticate: Bearer\r\n",
            code="invalid_api_key",
        )


def _rights(key: GatewayKey) -> object:
    return key.models, key.requests_per_minute, key.tokens_per_minute
