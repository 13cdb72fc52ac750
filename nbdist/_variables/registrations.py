"""Finds the notebook's functions and classes in the registries of imported modules."""

import gc
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from .._compat.library_recipes import is_dispatcher
from .._serialize import definitions
from .places import Place

# Registries that lie apart from the functions that fill them.
_ELSEWHERE = {"pandas": ("pandas:DataFrame", "pandas:Series", "pandas:Index")}
_DEPTH, _LARGEST = 3, 3000


def is_notebooks(value: Any, hops: int = 0) -> bool:
    """Whether it is one of the notebook's definitions, or holds one within so many references."""
    kind = type(value)
    if issubclass(kind, type):
        return bool(vars(value).get("__module__") == "__main__")
    if kind is FunctionType:
        return value.__globals__ is definitions.main_namespace() or (
            hops > 0 and is_notebooks(value.__closure__, hops + 1)
        )
    if not hops or issubclass(kind, ModuleType) or not gc.is_tracked(value):
        return False
    held = gc.get_referents(value)
    return len(held) <= 20 and any(is_notebooks(one, hops - 1) for one in held)


def entries(container: Any) -> tuple[tuple[Any, Any], ...]:
    pairs = container.items() if isinstance(container, dict) else ((None, item) for item in container)
    return tuple((key, item) for key, item in list(pairs) if is_notebooks(key) or is_notebooks(item, 2))


def find(named: Mapping[Place, Any]) -> Iterator[Place]:
    """In these modules and classes, and in the modules of these functions and classes."""
    roots = {place.anchor for place in named}
    roots |= {
        str(vars(one).get("__name__") if isinstance(one, ModuleType) else one.__module__)
        for one in map(_function, named.values())
        if one
    }
    roots |= {other for root in roots for other in _ELSEWHERE.get(root.replace(":", ".").partition(".")[0], ())}
    seen = {id(definitions.main_namespace()), id(sys.modules)}
    for root in sorted(roots):
        if root.partition(":")[0] in sys.modules and root != "__main__":
            yield from _search(Place(root, ()), Place(root, ((True, ""),)).owner(), _DEPTH, seen)


def _function(value: Any) -> Any:
    value = value.__func__ if type(value) in (classmethod, staticmethod) else value
    return value if issubclass(type(value), FunctionType | type | ModuleType) else None


def _search(place: Place, owner: Any, depth: int, seen: set[int]) -> Iterator[Place]:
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
            yield from [place.then(True, name)._replace(registry=True)] if entries(dict(item.registry)) else ()
        elif is_notebooks(item, 2 * hasattr(kind, "__get__")):
            yield place.then(True, name)
        elif depth and kind is not FunctionType and (not issubclass(kind, type) or item.__module__ == place.anchor):
            path = definitions.import_path(item)
            yield from _search(Place(path, ()) if path else place.then(True, name), item, depth - 1, seen)


def _attributes(owner: Any) -> Mapping[str, Any]:
    """Without waking a lazy proxy."""
    try:
        return dict(vars(owner) if issubclass(type(owner), type) else object.__getattribute__(owner, "__dict__"))
    except AttributeError:
        return {}
