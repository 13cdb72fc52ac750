"""How to make an object again where plain pickling would drop part of it, or copy what belongs to a process.

A recipe is what `__reduce__` returns. One with a setter has a dict for its state, and the setter can be called again
to change the object in place. `torch_recipes` and `library_recipes` fill the table.
"""

import pickle
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

Recipe = tuple[Any, ...]
# It gets the object and the occasion, which each Book defines for itself. None passes the object on to the next writer.
Writer = Callable[[Any, Any], Recipe | None]

# What a recipe may mark a stored variable with.
FSDP = "fsdp"  # it holds FSDP's private state, which only the same release of torch can read
UNPICKLABLE = "unpicklable"  # it holds something that a pull could not bring
LAID_OUT = "laid out"  # it holds a group, a mesh or a partition that fits only a world of this size


class MadeForOneProcess(pickle.PicklingError):
    """The object noted, when it was made, that it is the only process."""


class Book:
    """A table of the functions that write recipes, by the class of object that each is for."""

    def __init__(self) -> None:
        self._writers: dict[str, list[Writer]] = {}
        self._by_type: WeakKeyDictionary[type, list[Writer]] = WeakKeyDictionary()

    def for_instances_of(self, *classes: str) -> Callable[[Writer], Writer]:
        """Register the decorated writer. The classes are named, so that nothing has to be imported."""

        def register(writer: Writer) -> Writer:
            for name in classes:
                self._writers.setdefault(name, []).append(writer)
            return writer

        return register

    def writers(self, kind: type) -> list[Writer]:
        """List the writers for this class, those for its most specific base first."""
        found = self._by_type.get(kind)
        if found is None:
            names = [f"{cls.__module__}.{cls.__qualname__}" for cls in kind.__mro__]
            found = self._by_type[kind] = [writer for name in names for writer in self._writers.get(name, ())]
        return found

    def of(self, value: object, occasion: Any = False) -> Recipe | None:
        for writer in self.writers(type(value)):
            recipe = writer(value, occasion)
            if recipe is not None:
                return recipe
        return None


# For values that travel between the notebook and a rank. The occasion is `homeward`: whether they go to the notebook.
_TRAVEL = Book()
for_instances_of = _TRAVEL.for_instances_of
writers = _TRAVEL.writers
of = _TRAVEL.of


def in_place(make: Callable[..., Any], arguments: tuple[Any, ...], state: dict[str, Any], setter: Any) -> Recipe:
    """Make a recipe that calls `make(*arguments)`, and then `setter(made, state)`."""
    return make, arguments, state, None, None, setter


def set_attributes(target: Any, state: dict[str, Any]) -> None:
    vars(target).clear()
    vars(target).update(state)


def closed_over(function: Any, name: str) -> Any:
    """Return the value of one of a closure's free variables."""
    index = function.__code__.co_freevars.index(name)
    return function.__closure__[index].cell_contents
