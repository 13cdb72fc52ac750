"""Makes everything that holds an old object hold its successor."""

import gc
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from types import CellType, FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from .._base import debug_log
from .._serialize.definitions import main_namespace

_DEEPEST = 8  # tuples within tuples


def everywhere(pairs: list[tuple[Any, Any]]) -> None:
    """Replace every reference to the first of each pair by one to the second.

    The garbage collector finds the holders. Tuples and bound methods cannot change, so they are copied, and their own
    holders are repointed in the next round. This function's own containers would be found as holders too, which is why
    they are skipped or emptied.
    """
    olds = tuple(old for old, _ in pairs)
    successors = {id(old): new for old, new in pairs}
    unlisted = _unlisted() if olds else []
    for _ in range(_DEEPEST):
        if not olds:
            break
        holders = [found for found in gc.get_referrers(*olds) if found is not olds]
        holders += [found for found in unlisted if not successors.keys().isdisjoint(map(id, gc.get_referents(found)))]
        copied = []
        copies = {}
        for holder in holders:
            if holder is unlisted or isinstance(holder, FrameType):
                continue
            with debug_log.ignoring_errors("giving an object the new process group"):
                copy = _repoint(holder, successors)
                if copy is not None:
                    copied.append(holder)
                    copies[id(holder)] = copy
        holders.clear()
        olds = tuple(copied)
        successors = copies
        copied.clear()


def _unlisted() -> list[Any]:
    """Find the containers that the garbage collector does not list.

    Those are `__main__`, frozen before the fork, and any dict or tuple that holds only what cannot be part of a
    cycle, which is true of a process group.
    """
    found = [main_namespace()]
    layer = gc.get_objects() + found  # A list display would hold itself, and so keep the whole heap alive.
    while layer:
        untracked = filterfalse(gc.is_tracked, gc.get_referents(*layer))
        layer = list({id(value): value for value in untracked if type(value) in (dict, tuple)}.values())
        found += layer
    return found


def _repoint(holder: Any, successors: dict[int, Any]) -> Any:
    """Change the holder in place and return None or, if it is immutable, return a changed copy."""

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
    attributes = getattr(holder, "__dict__", None)
    if isinstance(attributes, dict):
        _repoint(attributes, successors)
    for slot in (item for cls in type(holder).__mro__ for item in vars(cls).values()):
        if isinstance(slot, MemberDescriptorType):
            with suppress(AttributeError):
                if id(slot.__get__(holder)) in successors:
                    slot.__set__(holder, new(slot.__get__(holder)))
    return None
