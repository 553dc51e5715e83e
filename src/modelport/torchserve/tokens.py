"""Token authorization: a key for inference, one for management, and one that renews both."""

import contextlib
import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats.storage import durable
from modelport.formats.torchserve.errors import NamedError
from modelport.protocols.torchserve import middleware
from modelport.transport.auth.keys import bearer_token
from modelport.transport.auth.policy import AccessPolicy, Area, Effect, Guard
from modelport.transport.exchange import Exchange
from modelport.transport.http.router import Router

_RENEWABLE = ("management", "inference")
_NEEDS = {
    Area.INFERENCE: "inference",
    Area.METADATA: "inference",
    Area.MODEL_REPOSITORY: "management",
}
_REFUSAL = "Token Authorization failed. Token either incorrect, expired, or not provided correctly"


class Tokens:
    """The three keys, which key_file.json in the working folder holds. Raises SetupError."""

    def __init__(self, minutes: float) -> None:
        self.path = Path("key_file.json").absolute()
        self._seconds = minutes * 60
        self._keys: dict[str, tuple[str, float]] = {}  # each with the time at which it expires
        try:
            self._replace({kind: self._new() for kind in _RENEWABLE} | {"API": (_key(), 0)})
        except OSError as error:
            raise SetupError(
                f"{self.path} cannot be written: {error.strerror}; start in a folder that can be, "
                "or pass --disable-token-auth"
            ) from None

    def check(self, kind: str, headers: Mapping[bytes, bytes]) -> None:
        key, expiry = self._keys[kind]
        is_expired = 0 < expiry <= time.time()
        if is_expired or not secrets.compare_digest(bearer_token(headers), key.encode()):
            raise NamedError("InvalidKey", _REFUSAL)

    def add_routes(self, routes: Router) -> None:
        routes.add("*", "/token/?", self._renew, Area.HEALTH)  # it has a key of its own

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._keys["API"][0] in self.path.read_text():  # or else it is another server's
                self.path.unlink()

    def _renew(self, exchange: Exchange) -> None:
        self.check("API", exchange.head.headers)
        kind = middleware.query(exchange).get("type", "")
        if kind not in _RENEWABLE:
            raise NamedError("InvalidKey", "Parameter type must be `inference` or `management`")
        try:
            self._replace(self._keys | {kind: self._new()})
        except OSError as error:
            message = f"key_file.json cannot be written: {error.strerror}; the keys are unchanged"
            raise NamedError("InternalServer", message) from None
        exchange.respond(200, b"\n", b"Content-Type: application/json\r\n")

    def _new(self) -> tuple[str, float]:
        return _key(), time.time() + self._seconds

    def _replace(self, keys: dict[str, tuple[str, float]]) -> None:
        written = {kind: {"key": key} for kind, (key, _) in keys.items()}
        for kind in _RENEWABLE:
            expiry = datetime.fromtimestamp(keys[kind][1], UTC).isoformat(timespec="microseconds")
            written[kind]["expiration time"] = expiry.replace("+00:00", "Z")
        durable.write_text(self.path, json.dumps(written, indent=2), self.path.parent)  # mode 0600
        self._keys = keys


@dataclass(frozen=True)
class TokenPolicy(AccessPolicy):
    """An access policy that asks for tokens. The server's MODELPORT_API_KEYS count too."""

    tokens: Tokens | None = None

    def guard(self, area: Area, change: Effect) -> Guard | None:
        tokens = self.tokens
        if tokens is None or area not in _NEEDS:
            return super().guard(area, change)

        def check(headers: Mapping[bytes, bytes], _: Exchange | None) -> None:
            if not (self.keys and self.opens(area, headers)):
                tokens.check(_NEEDS[area], headers)

        return check


def _key() -> str:
    return secrets.token_urlsafe(24)
