"""Finds the notebook's functions and classes in the registries of imported modules."""

import gc
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from .._compat.library_recipes import is_dispatcher
from .._serialize import definitions
from .places import PatchPlace

# Registries that lie apart from the functions that fill them.
_ELSEWHERE = {"pandas": ("pandas:DataFrame", "pandas:Series", "pandas:Index")}
_DEPTH = 3  # how many attributes deep a registry may lie in its module
_LARGEST = 3000  # A container with more entries is taken to be data.


def is_notebooks(value: Any, hops: int = 0) -> bool:
    """Whether it is one of the notebook's definitions, or holds one within so many references."""
    kind = type(value)
    if issubclass(kind, type):
        return bool(vars(value).get("__module__") == "__main__")
    if kind is FunctionType:
        if value.__globals__ is definitions.main_namespace():
            return True
        # A library's decorator may have wrapped it. The closure's tuple and cell take two hops.
        return hops > 0 and is_notebooks(value.__closure__, hops + 1)
    if not hops or issubclass(kind, ModuleType) or not gc.is_tracked(value):
        return False
    held = gc.get_referents(value)
    return len(held) <= 20 and any(is_notebooks(referent, hops - 1) for referent in held)


def entries(container: Any) -> tuple[tuple[Any, Any], ...]:
    """Return the notebook's entries in a registry, as pairs of key and item. In a list or set, the key is None."""
    if isinstance(container, dict):
        pairs = list(container.items())
    else:
        pairs = [(None, item) for item in container]
    found = []
    for key, item in pairs:
        if is_notebooks(key) or is_notebooks(item, hops=2):
            found.append((key, item))
    return tuple(found)


def find(named: Mapping[PatchPlace, Any]) -> Iterator[PatchPlace]:
    """Yield the places that hold a definition of the notebook's.

    `named` has what a cell mentions. The search covers those modules and classes, and the modules that define them.
    """
    roots = {place.anchor for place in named}
    for definition in filter(None, map(_as_definition_or_module, named.values())):
        if isinstance(definition, ModuleType):
            roots.add(str(vars(definition).get("__name__")))
        else:
            roots.add(str(definition.__module__))
    for root in list(roots):
        package = root.replace(":", ".").partition(".")[0]
        roots.update(_ELSEWHERE.get(package, ()))
    seen = {id(definitions.main_namespace()), id(sys.modules)}
    for root in sorted(roots):
        if root.partition(":")[0] in sys.modules and root != "__main__":
            place = PatchPlace(root, ())
            yield from _search(place, place.owner(), _DEPTH, seen)


def _as_definition_or_module(value: Any) -> Any:
    if type(value) in (classmethod, staticmethod):
        value = value.__func__
    return value if issubclass(type(value), FunctionType | type | ModuleType) else None


def _search(place: PatchPlace, owner: Any, depth: int, seen: set[int]) -> Iterator[PatchPlace]:
    if id(owner) in seen:
        return
    seen.add(id(owner))
    if type(owner) in (dict, list, set) or type(owner).__name__ in ("OrderedDict", "defaultdict"):
        if len(owner) <= _LARGEST and "cache" not in str(place).lower() and entries(owner):
            yield place._replace(registry=True)
        return
    for name, item in _attributes(owner).items():
        kind = type(item)
        if not gc.is_tracked(item) or issubclass(kind, ModuleType) or name in ("__builtins__", "__dict__", "__spec__"):
            continue
        if is_dispatcher(item) and not is_notebooks(item.registry[object]):
            if entries(dict(item.registry)):
                yield place.then(True, name)._replace(registry=True)
        elif is_notebooks(item, hops=2 if hasattr(kind, "__get__") else 0):  # A property may wrap the function.
            yield place.then(True, name)
        elif depth and kind is not FunctionType:
            if issubclass(kind, type) and item.__module__ != place.anchor:  # The module only imported this class.
                continue
            path = definitions.import_path(item)
            inner_place = PatchPlace(path, ()) if path else place.then(True, name)
            yield from _search(inner_place, item, depth - 1, seen)


def _attributes(owner: Any) -> Mapping[str, Any]:
    """Return an object's attributes without running its code, which could wake a lazy proxy."""
    try:
        return dict(vars(owner) if issubclass(type(owner), type) else object.__getattribute__(owner, "__dict__"))
    except AttributeError:
        return {}
