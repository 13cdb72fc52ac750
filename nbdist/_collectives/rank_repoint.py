"""Makes everything that holds an old object hold its successor."""

import gc
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from types import CellType, FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from .._serialize.definitions import main_namespace

_DEEPEST = 8  # tuples within tuples


def everywhere(pairs: list[tuple[Any, Any]]) -> None:
    """Tuples and bound methods cannot change, so they are copied, and their holders are repointed in turn."""
    olds, successors = tuple(old for old, _ in pairs), {id(old): new for old, new in pairs}
    unlisted = _unlisted() if olds else []
    for _ in range(_DEEPEST):
        if not olds:
            break
        holders = [one for one in gc.get_referrers(*olds) if one is not olds]
        holders += [one for one in unlisted if not successors.keys().isdisjoint(map(id, gc.get_referents(one)))]
        copied, copies = [], {}
        for holder in holders:
            if holder is not unlisted and not isinstance(holder, FrameType):
                with suppress(Exception):
                    if (copy := _repoint(holder, successors)) is not None:
                        copied.append(holder)
                        copies[id(holder)] = copy
        holders.clear()
        olds, successors = tuple(copied), copies
        copied.clear()


def _unlisted() -> list[Any]:
    """The containers that the garbage collector does not list.

    Those are `__main__`, frozen before the fork, and any dict or tuple that holds only what cannot be part of a
    cycle, which is true of a process group.
    """
    found = [main_namespace()]
    layer = gc.get_objects() + found  # a display would list itself, and so keep the whole heap alive
    while layer:
        untracked = filterfalse(gc.is_tracked, gc.get_referents(*layer))
        layer = list({id(one): one for one in untracked if type(one) in (dict, tuple)}.values())
        found += layer
    return found


def _repoint(holder: Any, successors: dict[int, Any]) -> Any:
    def new(value: Any) -> Any:
        return successors.get(id(value), value)

    if isinstance(holder, tuple):
        return tuple.__new__(type(holder), map(new, holder))
    if isinstance(holder, MethodType):
        return MethodType(holder.__func__, new(holder.__self__))
    if isinstance(holder, dict):
        for key, value in list(holder.items()):
            if id(key) in successors:
                del holder[key]
            if id(key) in successors or id(value) in successors:
                holder[new(key)] = new(value)
    elif isinstance(holder, list | deque):
        for index, value in enumerate(list(holder)):
            holder[index] = new(value)
    elif isinstance(holder, set):
        for value in [value for value in holder if id(value) in successors]:
            holder.remove(value)
            holder.add(new(value))
    elif isinstance(holder, CellType):
        holder.cell_contents = new(holder.cell_contents)
    elif isinstance(holder, FunctionType):
        holder.__defaults__ = new(holder.__defaults__)
    elif isinstance(holder, partial):
        holder.__setstate__((new(holder.func), new(holder.args), holder.keywords, vars(holder)))  # type: ignore[attr-defined]
    if isinstance(attributes := getattr(holder, "__dict__", None), dict):
        _repoint(attributes, successors)
    for slot in (item for cls in type(holder).__mro__ for item in vars(cls).values()):
        if isinstance(slot, MemberDescriptorType):
            with suppress(AttributeError):
                if id(slot.__get__(holder)) in successors:
                    slot.__set__(holder, new(slot.__get__(holder)))
    return None
