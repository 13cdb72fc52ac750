"""Decides which of a rank's objects are out of date, and how each is brought up to date.

An update is a *patch* where possible: the rank's object gets the new state in place, and all that hold it see that. If
its frame has changed (see `object_state.py`), the object must be *replaced*, and then its holders need an update too.

These are pure functions over tokens. `nodes` describe the notebook's objects as they are now, and `twins` as they were
when one rank last got them.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .fingerprint import ObjectNode
from .ledger import Twin


class Updates(NamedTuple):
    patched: frozenset[int]  # these get a new state, in place
    replaced: frozenset[int]  # these cannot be patched, so whatever holds them gets a new object
    moved: frozenset[int]  # these are the patched tensors that have other memory now


def outdated(tokens: set[int], nodes: Mapping[int, ObjectNode], twins: Mapping[int, Twin]) -> set[int]:
    """Return those of the objects that the rank has in an older version.

    Either the notebook has changed the object, or an earlier cell replaced one of its children without seeing the
    object itself, which therefore still holds the old child on the rank.
    """
    if not tokens:
        return set()
    last_replacement = max((twin.replaced for twin in twins.values()), default=0)
    found = set()
    for token in tokens:
        twin = twins.get(token)
        if twin is None:
            continue
        node = nodes[token]
        if node.fingerprint != twin.node.fingerprint:
            found.add(token)
            continue
        # The first test spares most objects the look at their children.
        if twin.synced < last_replacement and any_replaced_since(node.children, twin.synced, twins):
            found.add(token)
    return found


def has_moved(sent: ObjectNode, now: ObjectNode) -> bool:
    """Whether an array has new values in other memory, as after `tensor.data = other`."""
    return sent.extent != now.extent and sent.fingerprint != now.fingerprint


def any_replaced_since(tokens: Iterable[int], time: int, twins: Mapping[int, Twin]) -> bool:
    return any(token in twins and twins[token].replaced > time for token in tokens)


def as_sent(tokens: Iterable[int], twins: Mapping[int, Twin]) -> set[int]:
    """Return those of the objects that have twins, and all that their states held when they were sent.

    The notebook may have taken an object out of its holder since, while the rank's copy of the holder still has it.
    """
    found = {token for token in tokens if token in twins}
    pending = list(found)
    while pending:
        for child in twins[pending.pop()].node.in_state:
            if child in twins and child not in found:
                found.add(child)
                pending.append(child)
    return found


def updates(
    due: set[int], reframed: frozenset[int], nodes: Mapping[int, ObjectNode], twins: Mapping[int, Twin]
) -> Updates:
    """Decide how to update the `due` objects. `reframed` are those whose frame the rank itself has changed.

    Replacing an object leaves its holders with the old one. A holder that has it in its state is patched, and there
    the matter ends. One that has it in its frame is replaced in turn, and so on upwards.
    """
    replaced = set()
    for token in due:
        if token in reframed or not _can_be_patched(nodes[token], twins[token], twins):
            replaced.add(token)

    patched = set(due)
    holders = _holders_by_child(nodes, twins) if replaced else {}
    pending = list(replaced)
    while pending:
        child = pending.pop()
        for holder in holders.get(child, set()) - replaced:
            if twins[holder].held and child not in nodes[holder].in_frame:
                patched.add(holder)
            else:
                replaced.add(holder)
                pending.append(holder)

    moved = frozenset(token for token in due - replaced if has_moved(twins[token].node, nodes[token]))
    return Updates(patched=frozenset(patched - replaced), replaced=frozenset(replaced), moved=moved)


def _can_be_patched(node: ObjectNode, twin: Twin, twins: Mapping[int, Twin]) -> bool:
    if not twin.held or twin.node.fingerprint.frame != node.fingerprint.frame:
        return False
    return not any_replaced_since(node.in_frame, twin.synced, twins)


def _holders_by_child(nodes: Mapping[int, ObjectNode], twins: Mapping[int, Twin]) -> dict[int, set[int]]:
    """A holder that has no twin is left out, since it is sent whole anyway."""
    holders: dict[int, set[int]] = {}
    for token, node in nodes.items():
        if token in twins:
            for child in node.children:
                holders.setdefault(child, set()).add(token)
    return holders
