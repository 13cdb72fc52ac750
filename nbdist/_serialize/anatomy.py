"""Takes one object apart, and puts parts into an existing one. Variables and snapshots both build on this.

Pickle can only make new objects. Here the same protocol, `__reduce_ex__` and `__setstate__`, is also applied to an
object that lives, so that whatever holds the object sees the change.
"""

import copyreg
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .._compat import cloudpickles
from .._compat.recipes import Recipe

MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
COLLECTIONS = (list, deque, bytearray, set)
_BLANK_MAKERS = (copyreg.__newobj__, copyreg.__newobj_ex__)  # type: ignore[attr-defined]


class Anatomy(NamedTuple):
    """What `__reduce__` returns. `make(*arguments)` gives the object, and the other fields are filled in afterwards."""

    make: Any
    arguments: tuple[Any, ...]
    state: Any = None
    items: tuple[Any, ...] | None = None
    pairs: tuple[tuple[Any, Any], ...] | None = None
    setter: Callable[[Any, Any], object] | None = None

    @property
    def starts_blank(self) -> bool:
        """Whether a new object has no attributes until its state is set."""
        return any(self.make is maker for maker in _BLANK_MAKERS)


def of_container(container: Any) -> Anatomy:
    """For an exact instance of one of MAPPINGS or COLLECTIONS."""
    kind = type(container)
    attributes = getattr(container, "__dict__", None) or None
    if kind is defaultdict:
        return Anatomy(kind, (container.default_factory,), attributes, pairs=tuple(container.items()))
    if kind in MAPPINGS:
        return Anatomy(kind, (), attributes, pairs=tuple(container.items()))
    if kind is deque:
        return Anatomy(kind, ((), container.maxlen), items=tuple(container))
    if kind is set and all(type(item) is str for item in container):
        # The order of strings in a set differs between processes.
        return Anatomy(kind, (), items=tuple(sorted(container)))
    return Anatomy(kind, (), items=tuple(container))


def reduce(value: Any) -> Recipe | str:
    """What cloudpickle would make of a value that is neither a function nor a class."""
    reducer = cloudpickles.reducer_for(type(value))
    if reducer is not None:
        return reducer(value)  # type: ignore[no-any-return]
    return value.__reduce_ex__(5)  # type: ignore[no-any-return]


def of_recipe(recipe: Recipe) -> Anatomy:
    found = Anatomy(*recipe)
    if found.items is not None:
        found = found._replace(items=tuple(found.items))
    if found.pairs is not None:
        found = found._replace(pairs=tuple(found.pairs))
    return found


def fill(target: Any, anatomy: Anatomy) -> None:
    """Complete an object that `anatomy.make` has just returned."""
    if anatomy.items and isinstance(target, set):
        target.update(anatomy.items)
    elif anatomy.items:
        target.extend(anatomy.items)
    for key, item in anatomy.pairs or ():
        target[key] = item
    if anatomy.state is None:
        return
    if anatomy.setter is not None:
        anatomy.setter(target, anatomy.state)
    elif hasattr(type(target), "__setstate__"):
        target.__setstate__(anatomy.state)
    else:
        _set_default_state(target, anatomy.state)


def refill(target: Any, anatomy: Anatomy, *, blank: bool, spared: Iterable[str] = ()) -> None:
    """Give a living object these parts in place of those that it has.

    With `blank`, it loses its attributes first. `spared` names attributes that the object leaves out of its state,
    such as a lock. They stay, unless its `__setstate__` makes them again.
    """
    if anatomy.items is not None or anatomy.pairs is not None:
        target.clear()
    if not blank or not type(target).__dictoffset__:
        fill(target, anatomy)
        return
    attributes = vars(target)
    kept = {name: attributes[name] for name in spared if name in attributes}
    attributes.clear()
    fill(target, anatomy)
    for name, item in kept.items():
        vars(target).setdefault(name, item)


def _set_default_state(target: Any, state: Any) -> None:
    if type(state) is tuple:
        attributes, slots = state
    else:
        attributes = state
        slots = {}
    if attributes:
        vars(target).update(attributes)
    for name, item in slots.items():
        setattr(target, name, item)
