"""Which key a caller bears. Only digests are kept."""

import hashlib
import hmac
import os
import re
from collections.abc import Mapping, Sequence

from modelport.codecs.openai import OpenAIError
from modelport.core.errors import SetupError
from modelport.gateway.plan import Key

_HASHED = "sha256:"
_ANYONE = Key("-", b"")


def digest(key: str, where: str) -> bytes:
    """Of a key, or of one that is stored as `sha256:HEX`. No message shows it."""
    if not key.strip():
        raise SetupError(f"{where} is empty")
    if not key.lower().startswith(_HASHED):
        return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
    if not re.fullmatch(r"[0-9a-fA-F]{64}", key[len(_HASHED) :]):
        raise SetupError(f"{where} begins with `{_HASHED}`; expected 64 hex digits after that")
    return bytes.fromhex(key[len(_HASHED) :])


def from_environment() -> list[Key]:
    given = filter(None, map(str.strip, os.environ.get("MODELPORT_API_KEYS", "").split(",")))
    return [
        Key(f"key-{n}", digest(key, f"key {n} of MODELPORT_API_KEYS"))
        for n, key in enumerate(given, 1)
    ]


class Keys:
    """With none, anyone may call."""

    def __init__(self, keys: Sequence[Key]) -> None:
        """Raises SetupError."""
        self._keys: dict[bytes, Key] = {}  # by the start of their digests
        names = set()
        for key in keys:
            other = self._keys.setdefault(key.digest[:8], key)
            if key.name in names:
                raise SetupError(f"two keys are named `{key.name}`")
            if _rights(other) != _rights(key):
                raise SetupError(f"the keys `{other.name}` and `{key.name}` are the same")
            names.add(key.name)

    def check(self, headers: Mapping[bytes, bytes]) -> Key:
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


def _rights(key: Key) -> object:
    return key.models, key.requests_per_minute, key.tokens_per_minute
