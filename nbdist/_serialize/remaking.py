"""Picks the objects that are found or made again where they land, instead of being copied as pickle would."""

import pkgutil
import sys
from typing import Any
from weakref import WeakKeyDictionary

from .._base import debug_log, stacks
from .._compat import library_recipes, recipes, torch_recipes  # noqa: F401 (they fill the table)
from . import mapped_files, memory, small_values

# What these hold is state that the ranks follow anyway.
_FOLLOWED = {"os:environ", "matplotlib:rcParams", "pandas:options"}
_singletons: WeakKeyDictionary[type, dict[int, str]] = WeakKeyDictionary()


def recipe(value: Any, homeward: bool = False) -> recipes.Recipe | None:
    """Return how the receiver gets this value by other means than a copy, or None if pickle's way is right."""
    if (found := recipes.of(value, homeward)) is not None:
        return found
    if (backing := memory.backing(value)) is not None:
        return mapped_files.reduce(value, backing, memory.Layout.of(value).strides)
    kind = type(value)
    if kind not in _singletons:
        _singletons[kind] = _find_singletons(kind)
    name = _singletons[kind].get(id(value))
    if name and pkgutil.resolve_name(name) is value:
        return pkgutil.resolve_name, (name,)
    return None


def is_ordinary(kind: type) -> bool:
    """Whether it is a class of the user's own, with no library's among its bases."""
    return all(map(is_users, kind.__mro__[:-1]))


def is_users(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__module__ == "__main__" or bool(file and stacks.is_users(file))


def _find_singletons(kind: type) -> dict[int, str]:
    """Return, by id, the import paths of the instances that a class's own library keeps, and that cannot be copied.

    The receiver uses its own instance of the same name, as for `os.environ`.
    """
    if issubclass(kind, type):
        return {}
    found = {}
    parts = str(kind.__module__).split(".")
    for length in range(len(parts), 0, -1):
        package = ".".join(parts[:length])
        names = getattr(sys.modules.get(package), "__dict__", {})
        if not names.get("__file__") or stacks.is_users(names["__file__"]):
            continue
        for name, item in list(names.items()):
            if type(item) is kind and (f"{package}:{name}" in _FOLLOWED or not _can_be_copied(item)):
                found[id(item)] = f"{package}:{name}"
    return found


def _can_be_copied(item: object) -> bool:
    """Whether it can be pickled, and has state. An object without any only stands for state that lies elsewhere."""
    with debug_log.ignoring_errors("trying whether a library's global can be pickled"):
        small_values.dumps(item)
        return getattr(item, "__dict__", None) != {} or isinstance(item, dict | list | set | tuple)
    return False
