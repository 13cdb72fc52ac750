"""Decides which living object each stored one is. Pure functions of two graphs.

A stored object that has a partner is written into it, so that all that holds the partner sees the change. One without
is made anew.
"""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from . import graph
from .graph import Graph, StoredObject

Pairs = dict[str, str]  # from stored paths to living ones
Candidates = Iterable[tuple[str, str]]


def by_place(stored: Graph, living: Graph, roots: Candidates, may_pair: Callable[[str, str], bool]) -> Pairs:
    """For state from elsewhere, as in a load: an object's partner is what the same steps lead to now."""

    def in_same_places(old: StoredObject, new: StoredObject) -> Candidates:
        yield from _side_by_side(old.frame, new.frame)
        for step, value in old.parts.items():
            yield from _side_by_side(value, new.parts.get(step))

    return _spread(stored, living, roots, in_same_places, may_pair)


def by_identity(
    stored: Graph, living: Graph, certain: Pairs, addresses: Mapping[str, int], living_at: Mapping[int, str]
) -> Pairs:
    """For the rank's own past, as in an undo: an object's partner is that very object, if it still lives.

    Weak references tell that for most objects, which are the `certain` pairs. A list, a dict or a tensor cannot have
    one, and a strong reference would keep a deleted model in memory. So only its address is known, which another
    object may have by now. It counts as the same if it also has the same path, or is still held by the same object.
    """

    def still_held(old: StoredObject, new: StoredObject) -> Candidates:
        held = set(graph.children(new))
        for child in graph.children(old):
            found = living_at.get(addresses.get(child, 0))
            if found is not None and found in held:
                yield child, found

    unmoved = [(path, path) for path, address in addresses.items() if living_at.get(address) == path]
    return _spread(stored, living, [*certain.items(), *unmoved], still_held, lambda old, new: True)


def _spread(
    stored: Graph,
    living: Graph,
    seeds: Candidates,
    candidates_in: Callable[[StoredObject, StoredObject], Candidates],
    may_pair: Callable[[str, str], bool],
) -> Pairs:
    """Pair the seeds, and then, breadth first, the candidates that each new pair holds. An object pairs only once."""
    pairs: Pairs = {}
    partners = set()
    pending = deque(seeds)
    while pending:
        old, new = pending.popleft()
        is_taken = old in pairs or new in partners
        if is_taken or old not in stored or not may_pair(old, new):
            continue
        pairs[old] = new
        partners.add(new)
        pending.extend(candidates_in(stored[old], living[new]))
    return pairs


def _side_by_side(old: Any, new: Any) -> Iterator[tuple[str, str]]:
    if type(old) is not type(new):
        return
    if type(old) is tuple:
        for items in zip(old, new, strict=False):
            yield from _side_by_side(*items)
    elif type(old) is list and old[0] == new[0] == graph.REFERENCE:
        yield old[1], new[1]
    elif type(old) is list and old[0] == new[0] == graph.CALL:
        yield from _side_by_side(tuple(old[1:]), tuple(new[1:]))


def reusable(stored: Graph, living: Graph, pairs: Pairs, standing: Container[str], groups: Mapping[str, str]) -> Pairs:
    """The pairs in which the living object can become the stored one. `standing` ones are used as they are."""
    kept = dict(pairs)
    # An object that is made anew may be in the frame of another, which must then be made anew too.
    dependents: dict[str, list[str]] = {}
    for path in pairs:
        for child in graph.references(_unchangeable(stored[path])):
            dependents.setdefault(child, []).append(path)
    unverified = list(pairs)
    while unverified:
        path = unverified.pop()
        if path in kept and path not in standing and not _fits(stored[path], living[kept[path]], kept, groups):
            del kept[path]
            unverified += dependents.get(path, ())
    return kept


def _unchangeable(node: StoredObject) -> tuple[Any, ...]:
    if node.kind == graph.FIXED:
        return node.frame, tuple(node.parts.items())
    return node.frame


def _fits(old: StoredObject, new: StoredObject, pairs: Pairs, groups: Mapping[str, str]) -> bool:
    if old.kind != new.kind:
        return False
    if old.kind == graph.UNSTORED:
        return bool(old.frame[0] == new.frame[0])
    return bool(graph.translated(_unchangeable(old), pairs, groups) == _unchangeable(new))


def is_unchanged(old: StoredObject, new: StoredObject, pairs: Pairs, groups: Mapping[str, str]) -> bool:
    """Whether a reusable object has the stored parts already. Digests tell 1 from 1.0 and from True."""
    wanted = graph.translated(tuple(old.parts.items()), pairs, groups)
    return graph.digest(wanted) == graph.digest(tuple(new.parts.items()))
