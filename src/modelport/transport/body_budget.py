"""The bound on all request bodies that one process holds, from their first byte to the response."""

from modelport.core.errors import Code, ServingError

DEFAULT_SIZE = 1 << 30
_SMALL = 16 << 10
# Small bodies may pass the limit by this much, so that a flood of large ones does not stop them.
# A body that is larger than the limit is taken while the others are within this.
_RESERVE = 32 << 20


class BodyBudget:
    """A count of bytes, with a limit. Whoever calls `add` gives the bytes back with `remove`."""

    def __init__(self, limit: int, name: str = "request bodies") -> None:
        self._limit = limit
        self._name = name
        self.used = 0
        self._unverified: BodyBudget | None = None

    @property
    def unverified(self) -> "BodyBudget":
        """A quarter as much again, for bodies whose signature cannot be checked until they end."""
        if self._unverified is None:
            self._unverified = BodyBudget(self._limit // 4, "signed bodies that are still arriving")
        return self._unverified

    def add(self, size: int, total: int) -> None:
        """Count `size` more bytes of a body, which then has `total`, or raise ServingError."""
        used = self.used + size
        if used > self._limit and size > 0:
            allowed = self._limit + _RESERVE if total <= _SMALL else total + _RESERVE
            if used > allowed:
                raise ServingError(
                    f"the server holds its limit of {self._limit} bytes of {self._name} "
                    "(--max-body-memory); try again later",
                    Code.UNAVAILABLE,
                    retry_after=1,
                )
        self.used = used

    def remove(self, size: int) -> None:
        self.used -= size
