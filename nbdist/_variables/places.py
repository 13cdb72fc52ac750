"""A place in an imported module or class, named so that every process can find it."""

import ast
import pkgutil
from collections.abc import MutableSequence, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from .._compat.library_recipes import is_dispatcher

PREFIX = "_patch "  # no variable of the user's can have such a name
ABSENT: Any = ...
CONTENTS = None  # as a place's last key, it stands for all that a list, set or dict holds


class _Overloads(dict[type, Any]):
    """Those of a dispatching function, as a registry like any other."""

    def __init__(self, function: Any) -> None:
        super().__init__(function.registry)
        self._function = function

    def __setitem__(self, kind: type, overload: Any) -> None:
        super().__setitem__(kind, self._function.register(kind, overload))


class Place(NamedTuple):
    anchor: str  # an import path
    steps: tuple[tuple[bool, Any], ...]  # each is an attribute's name, or else a key
    registry: bool = False  # it stands for the notebook's entries in this container, and not for all of it

    @property
    def name(self) -> str:
        return PREFIX + repr(tuple(self))

    @classmethod
    def named(cls, name: str) -> "Place":
        return cls(*ast.literal_eval(name.removeprefix(PREFIX)))

    def __str__(self) -> str:
        steps = [f".{key}" if dot else f"[{key!r}]" for dot, key in self.steps if key is not CONTENTS]
        return self.anchor.replace(":", ".") + "".join(steps)

    def then(self, dot: bool, key: Any) -> "Place":
        return self._replace(steps=(*self.steps, (dot, key)))

    def owner(self) -> Any:
        found = pkgutil.resolve_name(self.anchor)
        for dot, key in self.steps[:-1]:
            found = getattr(found, key) if dot else found[key]
        return found

    def get(self) -> Any:
        """A class's own attribute as it stands there, even if it is a property or a static method."""
        owner, (dot, key) = self.owner(), self.steps[-1]
        if key is CONTENTS:
            return tuple(owner.items() if isinstance(owner, dict) else owner)
        if not dot:
            return owner[key] if isinstance(owner, Sequence) or key in owner else ABSENT
        own = isinstance(owner, type) or type(owner) is ModuleType
        found = vars(owner).get(key, ABSENT) if own else getattr(owner, key, ABSENT)
        return _Overloads(found) if self.registry and is_dispatcher(found) else found

    def set(self, value: Any) -> None:
        owner, (dot, key) = self.owner(), self.steps[-1]
        if key is CONTENTS:
            owner.clear()
            fill = owner.extend if isinstance(owner, MutableSequence) else owner.update
            fill(value)
        elif value is not ABSENT:
            setattr(owner, key, value) if dot else owner.__setitem__(key, value)
        elif self.get() is not ABSENT:
            delattr(owner, key) if dot else owner.__delitem__(key)


def label(name: str) -> str:
    """What messages call a variable."""
    return str(Place.named(name)) if name.startswith(PREFIX) else name
