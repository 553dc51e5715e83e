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
_BAD_KEY = "Token Authorization failed. Token either incorrect, expired, or not provided correctly"


class Tokens:
    """The three keys, which key_file.json in the working folder holds. Raises SetupError."""

    def __init__(self, minutes: float) -> None:
        self.path = Path("key_file.json").absolute()
        self._seconds = minutes * 60
        self._keys: dict[str, tuple[str, float]] = {}  # each with the time at which it expires
        try:
            self._replace({key_type: self._new() for key_type in _RENEWABLE} | {"API": (_key(), 0)})
        except OSError as error:
            raise SetupError(
                f"{self.path} cannot be written: {error.strerror}; start in a folder that can be, "
                "or pass --disable-token-auth"
            ) from None

    def check(self, key_type: str, headers: Mapping[bytes, bytes]) -> None:
        key, expiry = self._keys[key_type]
        is_expired = 0 < expiry <= time.time()
        if is_expired or not secrets.compare_digest(bearer_token(headers), key.encode()):
            raise NamedError("InvalidKey", _BAD_KEY)

    def add_routes(self, routes: Router) -> None:
        routes.add("*", "/token/?", self._renew, Area.HEALTH)  # it has a key of its own

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._keys["API"][0] in self.path.read_text():  # or else it is another server's
                self.path.unlink()

    def _renew(self, exchange: Exchange) -> None:
        self.check("API", exchange.head.headers)
        key_type = middleware.query(exchange).get("type", "")
        if key_type not in _RENEWABLE:
            raise NamedError("InvalidKey", "Parameter type must be `inference` or `management`")
        try:
            self._replace(self._keys | {key_type: self._new()})
        except OSError as error:
            message = f"key_file.json cannot be written: {error.strerror}; the keys are unchanged"
            raise NamedError("InternalServer", message) from None
        exchange.respond(200, b"\n", b"Content-Type: application/json\r\n")

    def _new(self) -> tuple[str, float]:
        return _key(), time.time() + self._seconds

    def _replace(self, keys: dict[str, tuple[str, float]]) -> None:
        written = {key_type: {"key": key} for key_type, (key, _) in keys.items()}
        for key_type in _RENEWABLE:
            moment = datetime.fromtimestamp(keys[key_type][1], UTC)
            expiry = moment.isoformat(timespec="microseconds")
            written[key_type]["expiration time"] = expiry.replace("+00:00", "Z")
        durable.write_text(self.path, json.dumps(written, indent=2), self.path.parent)  # mode 0600
        self._keys = keys


@dataclass(frozen=True)
class TokenPolicy(AccessPolicy):
    """An access policy that asks for tokens. The server's MODELPORT_API_KEYS count too."""

    tokens: Tokens | None = None

    def guard(self, area: Area, effect: Effect) -> Guard | None:
        tokens = self.tokens
        if tokens is None or area not in _NEEDS:
            return super().guard(area, effect)

        def check(headers: Mapping[bytes, bytes], _: Exchange | None) -> None:
            if not (self.keys and self.opens(area, headers)):
                tokens.check(_NEEDS[area], headers)

        return check


def _key() -> str:
    return secrets.token_urlsafe(24)
