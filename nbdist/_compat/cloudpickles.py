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
    """Take apart what cloudpickle has `reduced` a class to. Return None for a class that it pickles by name.

    cloudpickle gives a class an id that differs in each process. Unless `tracked`, that is left out.
    """
    if reduced is NotImplemented or len(reduced) != 6:
        return None
    make, arguments, state, _, _, fill = reduced
    if "__slots__" in vars(cls) and not issubclass(cls, Enum | tuple):
        # Slots must be in the namespace from which the class is made. Otherwise its instances get a dict instead.
        namespace = arguments[3] | {"__slots__": vars(cls)["__slots__"]}
        arguments = (*arguments[:3], namespace, *arguments[4:])
    if not tracked:
        arguments = (*arguments[:-2], None, None)
    return ClassRecipe(make, arguments, state, fill)


def reducer_for(kind: type) -> Any:
    return cloudpickle.Pickler.dispatch_table.get(kind)
