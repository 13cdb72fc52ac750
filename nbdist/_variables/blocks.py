"""Tracks many small plain objects under one token.

A token and a fingerprint for each of 100,000 records would take seconds. So the lists, dicts, tuples and plain
instances of a large value become the *members* of one `Block`, and each is known by its index there.

A block does not hash its members. It remembers *which objects* they held, and later checks that they still hold the
very same ones. That is enough: an atom cannot change, and anything else is either a member itself, or an *external*,
such as a tensor, which has a token and a fingerprint of its own. If any member has changed, all are patched.

The loops over members are written with `map`, `compress` and `chain`, so that they run in C. The same loops written in
Python would cost several times as much, before every cell.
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
LEAST = 1000  # Fewer objects than this are not worth a block.
_PICKLING = ("__new__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__")
_UNHELD = next(map(sys.getrefcount, [[]]))  # the reference count of an object that only one list holds
# There is only one empty tuple. As a member, it would change the fingerprint of everything else that holds it.
_NEVER_MEMBERS = {id(())}
_plain: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def is_plain(kind: type) -> bool:
    """Whether the instances of a class are nothing but their items, or nothing but their `__dict__`."""
    if kind not in _plain:
        _plain[kind] = kind in (list, dict, tuple) or _is_named_tuple(kind) or _has_only_a_dict(kind)
    return _plain[kind]


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__


def _has_only_a_dict(kind: type) -> bool:
    if any(getattr(kind, name, None) is not getattr(object, name, None) for name in _PICKLING):
        return False
    if not kind.__dictoffset__ or any(vars(cls).get("__slots__") for cls in kind.__mro__):
        return False
    return not recipes.writers(kind)


def of_kinds(items: Sequence[Any], wanted: Callable[[type], object]) -> list[Any]:
    """Return the items whose type is wanted. `wanted` is called once for each type, and not for each item."""
    kinds = set(map(type, items))
    chosen = set(filter(wanted, kinds))
    if not chosen:
        return []
    if len(chosen) == len(kinds):
        return list(items)
    return list(compress(items, map(chosen.__contains__, map(type, items))))


def outside(items: Sequence[Any], ids: Container[int]) -> list[Any]:
    """Return the items whose ids are not among these."""
    return list(compress(items, map(not_, map(ids.__contains__, map(id, items)))))


def _is_instance(kind: type) -> bool:
    """For the type of a member: whether it keeps its contents in a `__dict__`."""
    return kind not in (list, dict, type(None)) and not issubclass(kind, tuple)


def contents(members: Sequence[Any]) -> list[Any]:
    """Return all that these plain objects hold directly: their items, keys and attributes."""
    dicts = of_kinds(members, lambda kind: kind is dict) + list(map(vars, of_kinds(members, _is_instance)))
    sequences = of_kinds(members, lambda kind: issubclass(kind, list | tuple))
    return [*chain.from_iterable(sequences), *chain.from_iterable(dicts), *chain.from_iterable(map(dict.values, dicts))]


def gather(items: Sequence[Any], taken: Sequence[Container[int]]) -> "Block | None":
    """Make a block of the plain objects in and under `items` whose ids are not taken, if there are enough of them."""
    found: dict[int, Any] = {}
    while layer := of_kinds(items, is_plain):
        for ids in (*taken, found, _NEVER_MEMBERS):
            if ids:
                layer = outside(layer, ids)
        fresh = dict(zip(map(id, layer), layer, strict=True))
        found.update(fresh)
        items = contents(list(fresh.values()))
    if len(found) < LEAST:
        return None
    return Block(list(found.values()))


class _HeldObjects(NamedTuple):
    """Which objects some containers held at one time."""

    objects: list[Any]  # They are kept alive, so that no other object can take the id of one.
    identities: int  # a hash of their ids

    @classmethod
    def of(cls, objects: list[Any]) -> "_HeldObjects":
        return cls(objects, python.identities(objects))


class Block:
    """Many plain objects that are checked together. Its twin on a rank has their copies, in the same order."""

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
        """Unpickling passes the sender's `survey`, which spares each rank that work."""
        self.members = members  # None stands where one has been let go.
        self.version = os.urandom(8)  # It serves as the fingerprint, and is drawn again after each change.
        self._probes: list[int]  # the indices of a few members that no other member holds
        self.externals: tuple[Any, ...]  # the members' classes, and all they hold that is neither an atom nor a member
        self._forget()
        if survey is None:
            self._survey()
        else:
            self._probes, self.externals = survey

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.members, (self._probes, self.externals))

    def _forget(self) -> None:
        """Drop what `_remember` noted, and so every reference to a member but the one in `members`."""
        self._lists: list[Any] = []
        self._dicts: list[Any] = []  # the members that are dicts, and each instance's `__dict__`
        self._holders: tuple[Any, ...] = ()  # those lists and dicts, and the instances
        self._sizes: list[int] | None = None
        self._keys = self._values = _HeldObjects.of([])

    def _current_values(self) -> _HeldObjects:
        """The garbage collector lists them fastest. It adds non-string keys, and an instance's class and `__dict__`."""
        return _HeldObjects.of(gc.get_referents(*self._holders))

    def _current_sizes(self) -> list[int]:
        """These show an item that has moved from the end of one container to the start of the next."""
        return [*map(len, self._lists), *map(len, self._dicts)]

    def _current_keys(self) -> _HeldObjects:
        return _HeldObjects.of(list(chain.from_iterable(self._dicts)))

    def _has_same_values(self) -> bool:
        return self._current_values().identities == self._values.identities

    def _has_same_shape(self) -> bool:
        return self._current_sizes() == self._sizes and self._current_keys().identities == self._keys.identities

    def refresh(self) -> None:
        """Bring `version` and `externals` up to date. The first call takes the members as they are for unchanged."""
        if self._sizes is None:
            self._remember()
        elif not (self._has_same_values() and self._has_same_shape()):
            self.version = os.urandom(8)
            self._remember()
            self._survey()

    def current_externals(self) -> tuple[Any, ...]:
        """Return `externals`, with only the part of `refresh` that can affect them."""
        if not self._has_same_values():
            self.refresh()
        return self.externals

    def _remember(self) -> None:
        """Note what the members hold now, for `refresh` to compare with. Tuples cannot change, and are left out."""
        instances = of_kinds(self.members, _is_instance)
        self._lists = of_kinds(self.members, lambda kind: kind is list)
        self._dicts = [*of_kinds(self.members, lambda kind: kind is dict), *map(vars, instances)]
        self._holders = (*self._lists, *self._dicts, *instances)
        self._values = self._current_values()
        self._sizes = self._current_sizes()
        self._keys = self._current_keys()

    def _survey(self) -> None:
        """Choose the probes, and find the externals."""
        held = of_kinds(contents(self.members), lambda kind: kind not in ATOMS)
        inner_ids = {id(None), *map(id, held)}
        is_outermost = map(not_, map(inner_ids.__contains__, map(id, self.members)))
        outermost = list(compress(range(len(self.members)), is_outermost))
        self._probes = outermost[:: max(1, len(outermost) // 8)] + outermost[-1:]

        if held:
            held = outside(held, set(map(id, self.members)))
        distinct = dict(zip(map(id, held), held, strict=True))
        classes = sorted(set(map(type, self.members)) - ATOMS, key=repr)
        self.externals = (*classes, *distinct.values())

    def is_self_contained(self) -> bool:
        """Whether the members are only lists, dicts and tuples that hold atoms and each other."""
        builtin = {id(list), id(dict), id(tuple)}  # An external such as an array cannot be compared with `==`.
        return builtin.issuperset(map(id, self.externals))

    def contents(self) -> list[Any]:
        """Return a shallow copy of each member that can change, with which `refill` patches the block's twin."""
        copies: list[Any] = []
        for member in self.members:
            kind = type(member)
            if kind is list or kind is dict:
                copies.append(member.copy())
            elif _is_instance(kind):
                copies.append((kind, vars(member).copy()))
            else:
                copies.append(None)
        return copies

    def refill(self, contents: list[Any]) -> None:
        for member, content in zip(self.members, contents, strict=True):
            if member is None or content is None:
                continue
            if type(content) is tuple:
                cls, attributes = content
                object.__setattr__(member, "__class__", cls)
                vars(member).clear()
                vars(member).update(attributes)
            elif type(member) is list:
                member.clear()
                member.extend(content)
            else:
                member.clear()
                member.update(content)

    def _is_unheld(self, index: int) -> bool:
        """Whether only the block holds this member. Putting it in a local variable would add a reference."""
        kind = type(self.members[index])
        if issubclass(kind, tuple):
            own_references = 0
        elif _is_instance(kind):
            own_references = 1  # in `_holders`
        else:
            own_references = 2  # in `_holders`, and in `_lists` or `_dicts`
        return sys.getrefcount(self.members[index]) <= _UNHELD + own_references

    def trim(self) -> list[int]:
        """Let go of the members that nothing else holds, and return their ids.

        Lists and dicts have no weak references, so without this a block would keep a deleted dataset alive. Counting
        every member's references after each cell would be slow, so the probes decide whether to look at all.
        """
        if not any(self._is_unheld(index) for index in self._probes):
            return []
        self.refresh()
        self._forget()
        self.externals = ()
        gone = []
        while True:  # Letting go of one member may leave those that it held unheld.
            counts = map(sys.getrefcount, self.members)
            dead = [index for index, count in enumerate(counts) if count == _UNHELD]
            if not dead:
                break
            for index in dead:
                gone.append(id(self.members[index]))
                self.members[index] = None
        self._remember()
        self._survey()
        return gone
