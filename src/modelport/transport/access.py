"""Who may call what. Every route and method names its area, and is guarded from here."""

import hmac
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from modelport.core.errors import Code, ServingError

Guard = Callable[[Mapping[bytes, bytes]], None]  # given a request's headers, it raises or not


class Area(StrEnum):
    """By the names in Triton's --http-restricted-api."""

    HEALTH = "health"
    METADATA = "metadata"
    INFERENCE = "inference"
    SHARED_MEMORY = "shared-memory"
    MODEL_CONFIG = "model-config"
    MODEL_REPOSITORY = "model-repository"
    STATISTICS = "statistics"
    TRACE = "trace"
    LOGGING = "logging"


@dataclass(frozen=True)
class Access:
    """The rules of one port."""

    keys: Sequence[str]  # if there are any, all but health checks need one
    restricted: Mapping[Area, tuple[str, str]]  # the header that an area needs, and its value
    open_management: bool  # whether anyone who can reach the port may manage the server
    refusal: Code = Code.FORBIDDEN  # for a restricted area; Triton's differs by protocol

    def guard(self, area: Area, manages: bool) -> Guard | None:
        """None where there is nothing to check. A call `manages` if it changes the server."""
        keyed = bool(self.keys) and area is not Area.HEALTH
        if not keyed and area not in self.restricted:
            return self._check_management if manages else None

        def check(headers: Mapping[bytes, bytes]) -> None:
            if keyed:
                self._check_key(headers)
            if area in self.restricted:
                name, value = self.restricted[area]
                if not _equal(headers.get(name.lower().encode(), b""), value):
                    message = f"This API is restricted, expecting header '{name}'"
                    raise ServingError(message, self.refusal)

        return check

    def _check_key(self, headers: Mapping[bytes, bytes]) -> None:
        if not is_bearer(headers, self.keys):
            raise ServingError(
                "This needs one of the server's MODELPORT_API_KEYS, "
                "in the header `Authorization: Bearer KEY`",
                Code.UNAUTHENTICATED,
            )

    def _check_management(self, headers: Mapping[bytes, bytes]) -> None:
        """A load call can bring code with it, so this door is shut where a stranger could come."""
        if not self.open_management:
            raise ServingError(
                "Management is off, because the server can be reached beyond loopback. Set "
                "MODELPORT_API_KEYS and send a key, or pass --allow-remote-management=true",
                Code.FORBIDDEN,
            )
        if b"origin" in headers:  # any page that the operator visits could post to localhost
            raise ServingError(
                "A web page may manage the server only with a key; see MODELPORT_API_KEYS",
                Code.FORBIDDEN,
            )


def is_bearer(headers: Mapping[bytes, bytes], keys: Sequence[str]) -> bool:
    """Whether the request bears one of the keys."""
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    return scheme.lower() == b"bearer" and any([_equal(given, key) for key in keys])  # noqa: C419


def _equal(given: bytes, secret: str) -> bool:
    return hmac.compare_digest(given.strip(), secret.encode(errors="surrogateescape"))
