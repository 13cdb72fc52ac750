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
    """The overloads of a `singledispatch` function, made to look like any other registry."""

    def __init__(self, function: Any) -> None:
        super().__init__(function.registry)
        self._function = function

    def __setitem__(self, kind: type, overload: Any) -> None:
        super().__setitem__(kind, self._function.register(kind, overload))


class PatchPlace(NamedTuple):
    anchor: str  # an import path
    steps: tuple[tuple[bool, Any], ...]  # each is (True, an attribute's name), or (False, a key)
    registry: bool = False  # it stands for the notebook's entries in this container, and not for all of it

    @property
    def name(self) -> str:
        """The name of the hidden variable in which the place's value travels."""
        return PREFIX + repr(tuple(self))

    @classmethod
    def named(cls, name: str) -> "PatchPlace":
        return cls(*ast.literal_eval(name.removeprefix(PREFIX)))

    def __str__(self) -> str:
        expression = self.anchor.replace(":", ".")
        for dot, key in self.steps:
            if key is not CONTENTS:
                expression += f".{key}" if dot else f"[{key!r}]"
        return expression

    def then(self, dot: bool, key: Any) -> "PatchPlace":
        return self._replace(steps=(*self.steps, (dot, key)))

    def owner(self) -> Any:
        """Return the object that the last step starts from."""
        found = pkgutil.resolve_name(self.anchor)
        for dot, key in self.steps[:-1]:
            found = getattr(found, key) if dot else found[key]
        return found

    def get(self) -> Any:
        """Return the value, or ABSENT. A class's attribute comes as it is stored, even a property or static method."""
        owner = self.owner()
        dot, key = self.steps[-1]
        if key is CONTENTS:
            return tuple(owner.items() if isinstance(owner, dict) else owner)
        if not dot:
            if isinstance(owner, Sequence) or key in owner:
                return owner[key]
            return ABSENT
        if isinstance(owner, type) or type(owner) is ModuleType:
            found = vars(owner).get(key, ABSENT)
        else:
            found = getattr(owner, key, ABSENT)
        if self.registry and is_dispatcher(found):
            return _Overloads(found)
        return found

    def set(self, value: Any) -> None:
        """Put the value there. ABSENT deletes what is there."""
        owner = self.owner()
        dot, key = self.steps[-1]
        if key is CONTENTS:
            owner.clear()
            fill = owner.extend if isinstance(owner, MutableSequence) else owner.update
            fill(value)
        elif value is not ABSENT:
            if dot:
                setattr(owner, key, value)
            else:
                owner.__setitem__(key, value)
        elif self.get() is not ABSENT:
            if dot:
                delattr(owner, key)
            else:
                owner.__delitem__(key)


def label(name: str) -> str:
    """What messages call a variable."""
    return str(PatchPlace.named(name)) if name.startswith(PREFIX) else name
