"""Gives objects tokens that mean the same object in the notebook and on a rank, without keeping them alive."""

import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from itertools import count, repeat
from operator import rshift
from typing import Any

from .._compat import python
from .._serialize import memory
from .blocks import Block

INDEX_BITS = 32  # a member's code is its block's token, and then its index


class _TokenEntry:
    __slots__ = ("key", "strong", "tokens", "weak")

    def __init__(self, key: int, token: int) -> None:
        self.key = key
        self.tokens = [token]  # two objects of the notebook can unpickle as one
        self.strong: Any = None
        self.weak: weakref.ref[Any] | None = None

    @property
    def value(self) -> Any:
        return self.strong if self.weak is None else self.weak()


class TokenTable:
    def __init__(self) -> None:
        self._by_id: dict[int, _TokenEntry] = {}
        self._by_token: dict[int, _TokenEntry] = {}
        self._dropped: list[int] = []
        self.members: dict[int, int] = {}  # by id, the code of each block's member

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return ((token, entry.value) for token, entry in list(self._by_token.items()))

    def tokens(self, value: object) -> list[int]:
        entry = self._by_id.get(id(value))
        return entry.tokens if entry is not None and entry.value is value else []

    def addresses(self) -> Collection[int]:
        return self._by_id

    def get(self, token: int) -> Any:
        """The object, or None if it is gone."""
        entry = self._by_token.get(token)
        return entry and entry.value

    def add(self, token: int, value: object) -> None:
        self.remove(token)
        if type(value) is Block:
            self.members.update(zip(map(id, value.members), count(token << INDEX_BITS)))
            self.members.pop(id(None), None)
        if self.tokens(value):
            entry = self._by_id[id(value)]
            entry.tokens.append(token)
        else:
            entry = self._by_id[id(value)] = _TokenEntry(id(value), token)
            if type(value).__weakrefoffset__ and not memory.is_tensor(value):  # torch cannot swap a watched tensor
                entry.weak = weakref.ref(value, lambda _: self._drop(entry))
            else:
                entry.strong = value
        self._by_token[token] = entry

    def remove(self, token: int) -> None:
        if (entry := self._by_token.pop(token, None)) is not None:
            entry.tokens.remove(token)
            if not entry.tokens:
                self._drop(entry)

    def sweep(self) -> None:
        """Let go of the objects that nothing else holds."""
        probe = _TokenEntry(0, 0)
        probe.strong = []
        unheld, progress = sys.getrefcount(probe.strong), True
        while progress:
            progress = False
            for entry in list(self._by_id.values()):
                if type(entry.strong) is Block:
                    progress |= self._trim(entry)
                elif entry.strong is not None and sys.getrefcount(entry.strong) <= unheld:
                    self._drop(entry)
                    progress = True

    def _trim(self, entry: _TokenEntry) -> bool:
        for key in (gone := entry.strong.trim()):
            self.members.pop(key, None)
        if gone and all(member is None for member in entry.strong.members):
            self._drop(entry)
        return bool(gone)

    def blocks_of(self, codes: Iterable[int | None]) -> list[int]:
        return sorted(set(map(rshift, filter(None, codes), repeat(INDEX_BITS))))

    def block_of_run(self, items: list[Any]) -> Block | None:
        """The block of which these are consecutive members, as the records of a large list mostly are."""
        if not items or (code := self.members.get(id(items[0]))) is None:
            return None
        token, start = divmod(code, 1 << INDEX_BITS)
        block: Block = self.get(token)
        run = block.members if len(items) == len(block.members) else block.members[start : start + len(items)]
        return block if python.identities(run) == python.identities(items) else None

    def take_dropped(self) -> list[int]:
        """The tokens whose objects died since the last call."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def _drop(self, entry: _TokenEntry) -> None:
        for member in entry.strong.members if type(entry.strong) is Block else ():
            self.members.pop(id(member), None)
        if self._by_id.get(entry.key) is entry:
            del self._by_id[entry.key]
        for token in entry.tokens:
            self._by_token.pop(token, None)
        self._dropped += entry.tokens
        entry.strong = entry.weak = None
