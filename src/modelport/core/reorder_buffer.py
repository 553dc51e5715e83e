"""Release responses in the order of their requests."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Callable, Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class ReorderBuffer(Generic[Key, Value]):
    """A buffer that holds a key's values until every earlier key has had its last, or has left."""

    def __init__(self, release: Callable[[Key, Value], None]) -> None:
        """`release` may call this buffer again."""
        self._release = release
        self._held: OrderedDict[Key, deque[tuple[Value, bool]]] = OrderedDict()
        self._advancing = False

    def join(self, key: Key) -> None:
        """Add a key at the end, unless it is there already."""
        self._held.setdefault(key, deque())

    @property
    def first(self) -> Key | None:
        return next(iter(self._held), None)

    def put(self, key: Key, value: Value, last: bool = True) -> None:
        """Add a value. That of a key that has not joined is released at once."""
        if key in self._held:
            self._held[key].append((value, last))
            self._advance()
        else:
            self._release(key, value)

    def leave(self, key: Key) -> None:
        """Remove a key, and drop its held values."""
        if self._held.pop(key, None) is not None:
            self._advance()

    def _advance(self) -> None:
        if self._advancing:
            return
        self._advancing = True
        try:
            while self._held:
                key, values = next(iter(self._held.items()))
                if not values:
                    break
                value, last = values.popleft()
                if last:
                    del self._held[key]
                self._release(key, value)
        finally:
            self._advancing = False
