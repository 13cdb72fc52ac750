"""Pickles a small value into plain bytes. A value that may hold tensors goes through `pickling` instead."""

import io
from typing import Any

import cloudpickle

from .._compat import library_recipes, recipes  # noqa: F401 (it fills the table)
from . import definitions


class _RecipePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, homeward: bool) -> None:
        super().__init__(stream, protocol=5)
        self._homeward = homeward

    def reducer_override(self, value: Any) -> Any:
        recipe = recipes.of(value)
        if recipe is not None:
            return recipe
        if self._homeward:
            return definitions.Reducer(homeward=True).reduce(value, super().reducer_override)
        return super().reducer_override(value)


def dumps(value: object, *, homeward: bool = False) -> bytes:
    """With `homeward`, the classes and functions of the notebook's are written as a rank writes them."""
    stream = io.BytesIO()
    _RecipePickler(stream, homeward).dump(value)
    return stream.getvalue()
