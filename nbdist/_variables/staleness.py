"""Which of the notebook's variables are older than the ranks' values of the same name."""

import ast
from collections.abc import Iterable, Mapping, Set
from functools import lru_cache

from .._serialize import definitions, global_names

_EDITING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "sort", "update"}


class Staleness:
    """The names to warn about. A name is forgotten when the notebook catches up, or once the user has been told."""

    def __init__(self) -> None:
        self.changed: set[str] = set()  # the ranks are known to have changed them
        self.used: set[str] = set()  # a cell used them, and no snapshot has yet shown whether that changed them
        self.in_flux: set[str] = set()  # the running cell is likely to change them
        self._pulled: set[str] = set()  # since the last snapshot

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.changed.discard(name)
            self.used.discard(name)
            self.in_flux.discard(name)

    def note_pull(self, name: str) -> None:
        self._pulled.add(name)

    def note_snapshot(self, changed: Set[str], stored: Set[str]) -> None:
        """`changed` are those of the `stored` names that differ from the snapshot before."""
        self.changed |= changed - (self._pulled - self.used)
        self.used -= stored
        self._pulled.clear()

    def among(self, names: Iterable[str]) -> set[str]:
        asked = set(names)
        return (asked & self.changed) | (asked & self.used) | (asked & self.in_flux)


def likely_changes(python: str, reached: Set[str], values: Mapping[str, object]) -> set[str]:
    """The notebook's variables that a cell is about to change on the ranks. Only its end will tell for sure."""
    cell = global_names.of_cell(python)
    found = set(cell.stores | _edited_names(python))
    only_evaluates = cell.attributes & {"no_grad", "inference_mode"} and not cell.attributes & {"backward", "step"}
    if not only_evaluates:
        found.update(name for name in reached if _can_be_trained(values.get(name)))
    return {name for name in found & values.keys() if not definitions.import_path(values[name])}


def _can_be_trained(value: object) -> bool:
    cls = type(value)
    if hasattr(cls, "requires_grad"):
        return getattr(value, "requires_grad", False) is True
    return hasattr(cls, "load_state_dict")


@lru_cache(maxsize=32)
def _edited_names(python: str) -> frozenset[str]:
    """Return the variables that the code seems to change in place, as in `a.b = 1`, `a.append(1)` or `a.add_(1)`."""
    edited: list[ast.expr] = []
    for node in ast.walk(ast.parse(python)):
        match node:
            case ast.Attribute(owner, _, ast.Store() | ast.Del()) | ast.Subscript(owner, _, ast.Store() | ast.Del()):
                edited.append(owner)
            case ast.Call(ast.Attribute(owner, method)) if method in _EDITING_METHODS or method.endswith("_"):
                edited.append(owner)
    return frozenset(map(global_names.root_name, edited))
