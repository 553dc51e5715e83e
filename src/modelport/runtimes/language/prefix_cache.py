"""Keep the key-value caches of recent texts, so that a prompt's known start is not read again."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from modelport.runtimes.language.decoding import Row

_MIN_TOKENS = 32  # fewer are as quick to read again
_MAX_ENTRIES = 256


class _Entry(NamedTuple):
    client: str
    tokens: Any
    cache: dict[object, Any]  # a row's own tensors, in which it only ever writes further on
    size: int


class PrefixCache:
    """Texts that the model has read, each for one client alone. The least recently used go first.

    It is for the caches of `decoding.Packed`, which copies one that is too short before it writes.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: list[_Entry] = []

    def restore(self, client: str, row: Row) -> None:
        """Let a row that has read nothing begin after the longest start that is known."""
        tokens = np.array(row.tokens[:-1])  # the last must be read, for its logits
        lengths = [_common(e.tokens, tokens) if e.client == client else 0 for e in self._entries]
        if (length := max(lengths, default=0)) >= _MIN_TOKENS:
            self._entries.append(entry := self._entries.pop(lengths.index(length)))
            row.cache.update({key: each[:, :, :length] for key, each in entry.cache.items()})
            row.read = length

    def add(self, client: str, row: Row) -> None:
        """Keep what a row has read, in the place of the texts that it begins with."""
        size = sum(each.untyped_storage().nbytes() for each in row.cache.values())
        if row.read < _MIN_TOKENS or size > self._limit:
            return
        tokens = np.array(row.tokens[: row.read])
        self._entries = [
            entry
            for entry in self._entries[1 - _MAX_ENTRIES :]
            if entry.client != client or _common(entry.tokens, tokens) < len(entry.tokens)
        ]
        self._entries.append(_Entry(client, tokens, dict(row.cache), size))
        self.shrink_to(self._limit)

    def shrink_to(self, size: int) -> None:
        total = sum(entry.size for entry in self._entries)
        while self._entries and total > size:
            total -= self._entries.pop(0).size


def _common(first: Any, second: Any) -> int:
    """The number of tokens that both begin with."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
