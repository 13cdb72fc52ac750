"""Many small plain objects, followed as one.

A token and a hash for each of 100,000 records would take seconds. A block names its members by index instead, and
notices a change by comparing the identities of what they hold, in loops that all run in C. Whatever is not plain,
such as a tensor, stays an object of its own, which the block holds.
"""

import gc
import os
import sys
from collections.abc import Callable, Container, Sequence
from itertools import chain, compress
from operator import not_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .._compat import python, recipes

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
LEAST = 1000  # members
_PICKLING = ("__new__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__")
_UNHELD = next(map(sys.getrefcount, [[]]))  # of an object that only one list holds
_EVERYONES = {id(())}  # as a member, it would change the fingerprint of all else that holds it
_plain: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def is_plain(kind: type) -> bool:
    """Whether its instances are nothing but their items, or nothing but their `__dict__`."""
    if kind not in _plain:
        record = issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__
        ordinary = all(getattr(kind, name, None) is getattr(object, name, None) for name in _PICKLING)
        slots = any(vars(cls).get("__slots__") for cls in kind.__mro__)
        instance = ordinary and kind.__dictoffset__ and not slots and not recipes.writers(kind)
        _plain[kind] = kind in (list, dict, tuple) or record or bool(instance)
    return _plain[kind]


def of_kinds(items: Sequence[Any], wanted: Callable[[type], object]) -> list[Any]:
    kinds = set(map(type, items))
    chosen = set(filter(wanted, kinds))
    if len(chosen) in (0, len(kinds)):
        return list(items) if chosen else []
    return list(compress(items, map(chosen.__contains__, map(type, items))))


def outside(items: Sequence[Any], ids: Container[int]) -> list[Any]:
    return list(compress(items, map(not_, map(ids.__contains__, map(id, items)))))


def _is_instance(kind: type) -> bool:
    return kind not in (list, dict, type(None)) and not issubclass(kind, tuple)


def contents(members: Sequence[Any]) -> list[Any]:
    dicts = of_kinds(members, lambda kind: kind is dict) + list(map(vars, of_kinds(members, _is_instance)))
    sequences = of_kinds(members, lambda kind: issubclass(kind, list | tuple))
    return [*chain.from_iterable(sequences), *chain.from_iterable(dicts), *chain.from_iterable(map(dict.values, dicts))]


def gather(items: Sequence[Any], taken: Sequence[Container[int]]) -> "Block | None":
    """A block of the plain objects in and under `items` whose ids are not taken, if there are enough."""
    found: dict[int, Any] = {}
    while layer := of_kinds(items, is_plain):
        for ids in (*taken, found, _EVERYONES):
            layer = outside(layer, ids) if ids else layer
        found.update(fresh := dict(zip(map(id, layer), layer, strict=True)))
        items = contents(list(fresh.values()))
    return Block(list(found.values())) if len(found) >= LEAST else None


class _Look(NamedTuple):
    """What some containers held. It holds all that too, so that no other object can take the id of one."""

    held: list[Any]
    identities: int

    @classmethod
    def at(cls, held: list[Any]) -> "_Look":
        return cls(held, python.identities(held))


class Block:
    __slots__ = (
        "_dicts",
        "_holders",
        "_keys",
        "_lists",
        "_probes",
        "_sizes",
        "_values",
        "externals",
        "members",
        "version",
    )

    def __init__(self, members: list[Any], survey: tuple[list[int], tuple[Any, ...]] | None = None) -> None:
        self.members = members  # None stands where one has been let go
        self.version = os.urandom(8)  # unique to each state of its members
        self._probes: list[int]  # the indices of a few members that no other member holds
        self.externals: tuple[Any, ...]  # what they hold that is neither an atom nor a member
        self._forget()
        if survey is None:
            self._survey()
        else:
            self._probes, self.externals = survey

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.members, (self._probes, self.externals))

    def _forget(self) -> None:
        self._lists: list[Any] = []
        self._dicts: list[Any] = []
        self._holders: tuple[Any, ...] = ()
        self._sizes: list[int] | None = None
        self._keys = self._values = _Look.at([])

    def _look_at_values(self) -> _Look:
        """It includes the keys that are not strings, and an instance's class and `__dict__`."""
        return _Look.at(gc.get_referents(*self._holders))

    def _look_at_shape(self) -> tuple[list[int], _Look]:
        return [*map(len, self._lists), *map(len, self._dicts)], _Look.at(list(chain.from_iterable(self._dicts)))

    def refresh(self) -> None:
        """Bring `version` and `externals` up to date. The first call takes the members as they are for unchanged."""
        if self._sizes is None:
            return self._remember()
        if self._look_at_values().identities == self._values.identities:
            sizes, keys = self._look_at_shape()
            if sizes == self._sizes and keys.identities == self._keys.identities:
                return
        self.version = os.urandom(8)
        self._remember()
        self._survey()

    def current_externals(self) -> tuple[Any, ...]:
        if self._look_at_values().identities != self._values.identities:
            self.refresh()
        return self.externals

    def _remember(self) -> None:
        instances = of_kinds(self.members, _is_instance)
        self._lists = of_kinds(self.members, lambda kind: kind is list)
        self._dicts = [*of_kinds(self.members, lambda kind: kind is dict), *map(vars, instances)]
        self._holders = (*self._lists, *self._dicts, *instances)
        self._values, (self._sizes, self._keys) = self._look_at_values(), self._look_at_shape()

    def _survey(self) -> None:
        others = of_kinds(contents(self.members), lambda kind: kind not in ATOMS)
        inner = {id(None), *map(id, others)}
        tops = list(compress(range(len(self.members)), map(not_, map(inner.__contains__, map(id, self.members)))))
        self._probes = tops[:: max(1, len(tops) // 8)] + tops[-1:]
        others = outside(others, set(map(id, self.members))) if others else []
        classes = sorted(set(map(type, self.members)) - ATOMS, key=repr)
        self.externals = (*classes, *dict(zip(map(id, others), others, strict=True)).values())

    def is_self_contained(self) -> bool:
        return all(one is list or one is dict or one is tuple for one in self.externals)

    def contents(self) -> list[Any]:
        """For `refill`, on its twin."""
        return [
            one.copy()
            if type(one) in (list, dict)
            else (type(one), vars(one).copy())
            if _is_instance(type(one))
            else None
            for one in self.members
        ]

    def refill(self, contents: list[Any]) -> None:
        for member, content in zip(self.members, contents, strict=True):
            if member is None or content is None:
                continue
            if type(content) is tuple:
                object.__setattr__(member, "__class__", content[0])
                member, content = vars(member), content[1]
            member.clear()
            member.extend(content) if type(member) is list else member.update(content)

    def _is_unheld(self, index: int) -> bool:
        kind = type(self.members[index])
        listed = 0 if issubclass(kind, tuple) else 1 if _is_instance(kind) else 2  # by the block, besides as a member
        return sys.getrefcount(self.members[index]) <= _UNHELD + listed

    def trim(self) -> list[int]:
        """Let go of the members that nothing else holds, and return their ids. A few tell whether to look."""
        if not any(self._is_unheld(index) for index in self._probes):
            return []
        self.refresh()
        self._forget()
        self.externals, gone = (), []
        while dead := [index for index, count in enumerate(map(sys.getrefcount, self.members)) if count == _UNHELD]:
            for index in dead:
                gone.append(id(self.members[index]))
                self.members[index] = None
        self._remember()
        self._survey()
        return gone
