"""Picks the objects that are found or made again where they land, instead of being copied as pickle would."""

import io
import pkgutil
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

from .._base import stacks
from .._compat import library_recipes, recipes, torch_recipes  # noqa: F401 (they fill the table)
from . import mapped_files, memory

# What these hold is state that the ranks follow anyway.
_FOLLOWED = {"os:environ", "matplotlib:rcParams", "pandas:options"}
_singletons: WeakKeyDictionary[type, dict[int, str]] = WeakKeyDictionary()


def recipe(value: Any, homeward: bool = False) -> recipes.Recipe | None:
    if (found := recipes.of(value, homeward)) is not None:
        return found
    if (backing := memory.backing(value)) is not None:
        return mapped_files.reduce(value, backing, memory.Layout.of(value).strides)
    if (kind := type(value)) not in _singletons:
        _singletons[kind] = _find_singletons(kind)
    name = _singletons[kind].get(id(value))
    return (pkgutil.resolve_name, (name,)) if name and pkgutil.resolve_name(name) is value else None


def is_ordinary(kind: type) -> bool:
    """Whether it is a class of the user's own, with no library's among its bases."""
    return all(map(is_users, kind.__mro__[:-1]))


def is_users(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__module__ == "__main__" or bool(file and stacks.is_users(file))


def _find_singletons(kind: type) -> dict[int, str]:
    """A library's own instances of a class of its own, of which a copy would be no use."""
    found, parts = {}, [] if issubclass(kind, type) else str(kind.__module__).split(".")
    for package in (".".join(parts[:length]) for length in range(len(parts), 0, -1)):
        names = getattr(sys.modules.get(package), "__dict__", {})
        if names.get("__file__") and not stacks.is_users(names["__file__"]):
            for name, item in list(names.items()):
                if type(item) is kind and (f"{package}:{name}" in _FOLLOWED or not _can_be_copied(item)):
                    found[id(item)] = f"{package}:{name}"
    return found


class _Trial(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return recipes.of(value) or super().reducer_override(value)


def _can_be_copied(item: object) -> bool:
    """One without attributes only stands for state that lies elsewhere."""
    with suppress(Exception):
        _Trial(io.BytesIO(), 5).dump(item)
        return getattr(item, "__dict__", None) != {} or isinstance(item, dict | list | set | tuple)
    return False
