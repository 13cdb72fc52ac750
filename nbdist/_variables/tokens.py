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

# A member of a block has a code in place of a token: its block's token, shifted left by this, plus its index.
INDEX_BITS = 32


class _TokenEntry:
    """One object in a `TokenTable`, held either strongly or weakly. `key` is its id."""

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
    """Maps tokens to objects and back.

    An object is held weakly if it allows that. Lists and dicts do not, so they are held strongly, and `sweep` lets go
    of those that nothing else holds.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, _TokenEntry] = {}
        self._by_token: dict[int, _TokenEntry] = {}
        self._dropped: list[int] = []
        self.members: dict[int, int] = {}  # by id, the code of each block's member

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return ((token, entry.value) for token, entry in list(self._by_token.items()))

    def tokens(self, value: object) -> list[int]:
        entry = self._by_id.get(id(value))
        if entry is None or entry.value is not value:
            return []
        return entry.tokens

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
            # `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
            if type(value).__weakrefoffset__ and not memory.is_tensor(value):
                entry.weak = weakref.ref(value, lambda _: self._drop(entry))
            else:
                entry.strong = value
        self._by_token[token] = entry

    def remove(self, token: int) -> None:
        entry = self._by_token.pop(token, None)
        if entry is None:
            return
        entry.tokens.remove(token)
        if not entry.tokens:
            self._drop(entry)

    def sweep(self) -> None:
        """Let go of the objects that nothing else holds."""
        # The reference count of such an object depends on the version of Python, so it is measured.
        probe = _TokenEntry(0, 0)
        probe.strong = []
        unheld = sys.getrefcount(probe.strong)
        progress = True
        while progress:  # Letting go of one object may leave those that it held unheld.
            progress = False
            for entry in list(self._by_id.values()):
                if type(entry.strong) is Block:
                    progress |= self._trim(entry)
                elif entry.strong is not None and sys.getrefcount(entry.strong) <= unheld:
                    self._drop(entry)
                    progress = True

    def _trim(self, entry: _TokenEntry) -> bool:
        """Trim a block, and return whether it let go of any member."""
        gone = entry.strong.trim()
        for key in gone:
            self.members.pop(key, None)
        if gone and all(member is None for member in entry.strong.members):
            self._drop(entry)
        return bool(gone)

    def blocks_of(self, codes: Iterable[int | None]) -> list[int]:
        """Return the tokens of the blocks that these members' codes belong to. None is skipped."""
        return sorted(set(map(rshift, filter(None, codes), repeat(INDEX_BITS))))

    def block_of_run(self, items: list[Any]) -> Block | None:
        """Return the block of which these are consecutive members, as the records of a large list mostly are."""
        if not items or id(items[0]) not in self.members:
            return None
        token, start = divmod(self.members[id(items[0])], 1 << INDEX_BITS)
        block: Block = self.get(token)
        run = block.members
        if len(run) != len(items):
            run = run[start : start + len(items)]
        return block if python.identities(run) == python.identities(items) else None

    def take_dropped(self) -> list[int]:
        """The tokens whose objects died since the last call."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def _drop(self, entry: _TokenEntry) -> None:
        if type(entry.strong) is Block:
            for member in entry.strong.members:
                self.members.pop(id(member), None)
        if self._by_id.get(entry.key) is entry:
            del self._by_id[entry.key]
        for token in entry.tokens:
            self._by_token.pop(token, None)
        self._dropped += entry.tokens
        entry.strong = entry.weak = None
