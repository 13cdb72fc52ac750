"""Which of a rank's objects are out of date, and how each is brought up to date. Pure functions."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .fingerprint import ObjectNode
from .ledger import Twin


class Updates(NamedTuple):
    patched: frozenset[int]  # get a new state, in place
    replaced: frozenset[int]  # cannot be patched, so whatever holds them gets a new object
    moved: frozenset[int]  # patched tensors that have other memory now


def outdated(tokens: set[int], nodes: Mapping[int, ObjectNode], twins: Mapping[int, Twin]) -> set[int]:
    """The objects that the notebook changed since they were sent, or that hold one since replaced."""
    if not tokens:
        return set()
    found, latest = set(), max((twin.replaced for twin in twins.values()), default=0)
    for token in tokens:
        if (twin := twins.get(token)) is not None:
            node = nodes[token]
            if node.fingerprint != twin.node.fingerprint or (
                twin.synced < latest and _superseded((*node.in_frame, *node.in_state), twin.synced, twins)
            ):
                found.add(token)
    return found


def has_moved(sent: ObjectNode, now: ObjectNode) -> bool:
    """As after `tensor.data = other`."""
    return sent.extent != now.extent and sent.fingerprint != now.fingerprint


def _superseded(children: Iterable[int], since: int, twins: Mapping[int, Twin]) -> bool:
    return any(child in twins and twins[child].replaced > since for child in children)


def as_sent(tokens: Iterable[int], twins: Mapping[int, Twin]) -> set[int]:
    """These objects, with those that they held when sent and that the notebook has since taken out of them."""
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
    """`reframed` are the objects whose frame the rank itself has changed."""
    replaced = {
        token
        for token in due
        if not (twin := twins[token]).held
        or token in reframed
        or twin.node.fingerprint.frame != nodes[token].fingerprint.frame
        or _superseded(nodes[token].in_frame, twin.synced, twins)
    }
    patched, pending = set(due), list(replaced)
    parents: dict[int, set[int]] = {}
    for token, node in nodes.items() if replaced else ():
        for child in (*node.in_frame, *node.in_state) if token in twins else ():
            parents.setdefault(child, set()).add(token)
    while pending:
        child = pending.pop()
        for parent in parents.get(child, set()) - replaced:
            if twins[parent].held and child not in nodes[parent].in_frame:
                patched.add(parent)
            else:
                replaced.add(parent)
                pending.append(parent)
    moved = frozenset(token for token in due - replaced if has_moved(twins[token].node, nodes[token]))
    return Updates(frozenset(patched - replaced), frozenset(replaced), moved)
