"""The shape of what cloudpickle makes of a class, and its table of reducers."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import cloudpickle


class ClassRecipe(NamedTuple):
    make: Callable[..., type]
    arguments: tuple[Any, ...]
    state: Any
    fill: Callable[[type, Any], object]


def class_recipe(cls: type, reduced: Any, tracked: bool = True) -> ClassRecipe | None:
    """None for a class that it pickles by name. One that is `tracked` has an id that differs in each process."""
    if reduced is NotImplemented or len(reduced) != 6:
        return None
    make, arguments, state, _, _, fill = reduced
    if "__slots__" in vars(cls) and not issubclass(cls, Enum | tuple):  # or instances get a dict instead
        arguments = (*arguments[:3], arguments[3] | {"__slots__": vars(cls)["__slots__"]}, *arguments[4:])
    return ClassRecipe(make, arguments if tracked else (*arguments[:-2], None, None), state, fill)


def reducer_for(kind: type) -> Any:
    return cloudpickle.Pickler.dispatch_table.get(kind)
