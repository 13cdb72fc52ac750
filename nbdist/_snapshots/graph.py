"""A rank's objects as plain data: one node for each object, under its path. Saved folders hold this format.

A value inside a node is *encoded*. Numbers, strings and tuples stand for themselves. Everything else is a list that
starts with a tag:

    [REFERENCE, path]           another node
    [PICKLED, bytes]            a constant, such as a dtype or an imported class
    [CALL, function, arguments] a value without an identity, which that call gives
    [GROUP, name]               a process group
    [CONTEXT]                   the object that restores the graph, from which recipes get the rank's device
"""

import io
import marshal
import pickle
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import xxhash

from .._protocol.snapshots import BYTES, Part

REFERENCE, PICKLED, CALL, GROUP, CONTEXT = range(5)

# The kinds of node.
MUTABLE = 0  # a living object can be refilled
FIXED = 1  # its state can be set only once, so a change means a new object
UNSTORED = 2  # a living object stays as it is, and the node makes a stand-in for it
MEMORY = 3  # the bytes of tensors, which are in the record's regions

# The steps from an object to its parts, beside `.name` for an attribute and `[key]` for an entry of a small dict.
FRAME = "<frame>"
ITEMS = "<items>"
PAIRS = "<pairs>"
STATE = "<state>"
OMITTED = "<omitted>"  # the attributes that the object leaves out of its own state
STATE_DICT = "<state_dict>"
KIND = "<kind>"  # of a node of memory. See `rank_memory_kinds`
# The parts of a variable's own node.
VALUE = "<value>"
BLOCKS = "<blocks>"


class StoredObject(NamedTuple):
    kind: int
    frame: tuple[Any, ...]  # what makes the object: a function, its arguments, and the setter of its state
    parts: dict[str, Any]


Graph = dict[str, StoredObject]


def variable(name: str) -> str:
    """The path of the node that binds a name to its value."""
    return f"={name}"


def dumps(graph: Graph) -> bytes:
    """Equal graphs give equal bytes, since no memo shows which strings are the same object."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=5)
    pickler.fast = True
    pickler.dump([(path, *node) for path, node in graph.items()])
    return stream.getvalue()


def loads(data: Any) -> Graph:
    return {path: StoredObject(kind, frame, parts) for path, kind, frame, parts in pickle.loads(data)}


def digest(encoded: Any) -> int:
    # Version 2 writes equal values alike, however they are shared.
    return xxhash.xxh3_64_intdigest(marshal.dumps(encoded, 2))


def references(values: Iterable[Any]) -> list[str]:
    found = []
    for encoded in values:
        if type(encoded) is tuple:
            found += references(encoded)
        elif type(encoded) is list and encoded[0] == REFERENCE:
            found.append(encoded[1])
        elif type(encoded) is list and encoded[0] == CALL:
            found += references(encoded[1:])
    return found


def children(node: StoredObject) -> list[str]:
    """Those of the frame come first."""
    return references((*node.frame, *node.parts.values()))


def reachable(graph: Graph, starts: Iterable[str]) -> set[str]:
    pending = list(starts)
    found = set(pending)
    while pending:
        for child in children(graph[pending.pop()]):
            if child not in found:
                found.add(child)
                pending.append(child)
    return found


def translated(encoded: Any, paths: Mapping[str, str], groups: Mapping[str, str]) -> Any:
    """The value as another graph would have it. A reference with no counterpart there is equal to nothing."""
    if type(encoded) is tuple:
        return tuple([translated(item, paths, groups) for item in encoded])
    if type(encoded) is not list:
        return encoded
    if encoded[0] == REFERENCE:
        return [REFERENCE, paths.get(encoded[1])]
    if encoded[0] == GROUP:
        return [GROUP, groups.get(encoded[1], encoded[1])]
    if encoded[0] == CALL:
        return [CALL, *translated(tuple(encoded[1:]), paths, groups)]
    return encoded


def merge(own: Graph, other: Graph, parts: Iterable[Part]) -> set[str]:
    """Change `own` so that it has the other graph's version of these parts. Return the paths of the nodes taken whole.

    A part that is taken may refer to objects. Where `own` has one under the same path, that one is meant, and it
    changes only if its own parts are listed too. The other objects are taken along.
    """
    taken = set()
    wanted: list[str] = []
    for path, step in sorted(parts):
        if path not in other:
            continue
        theirs = other[path]
        if step in (FRAME, BYTES) or (path in own and own[path].frame != theirs.frame):
            own[path] = theirs
            taken.add(path)
            wanted += children(theirs)
        elif path in own and path not in taken:
            own[path] = _with_part(own[path], theirs, step)
            wanted += references([theirs.parts.get(step)])
    while wanted:
        path = wanted.pop()
        if path not in own:
            own[path] = other[path]
            taken.add(path)
            wanted += children(other[path])
    return taken


def _with_part(node: StoredObject, source: StoredObject, step: str) -> StoredObject:
    parts = dict(node.parts)
    if step in source.parts:
        parts[step] = source.parts[step]
    else:
        parts.pop(step, None)
    if parts.keys() == source.parts.keys():
        # The order of a dict's keys can matter, as it does for a model's layers.
        parts = {name: parts[name] for name in source.parts}
    return node._replace(parts=parts)


def label(path: str, step: str = "") -> str:
    """A path or a part as a user would write it."""
    whole = re.sub(r"\._(?:modules|parameters|buffers)\[([^]]*)\]", r".\1", path.removeprefix("=") + step)
    whole = re.sub(r"\[([A-Za-z_][^]']*)\]", r"['\1']", whole)
    return re.sub(r"\.?<.*", "", whole) or path
