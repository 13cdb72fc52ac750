"""Lets a loop over a tqdm bar keep its place. Saved folders name the class here.

A bar's iterator is a generator, which cannot be stored. So in the header of a loop that has safe points, a bar gives a
`BarIterator`, which holds the iterator under the bar apart from the bar itself.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

MODULES = ("tqdm.std", "tqdm.notebook")
is_in_header = False  # `Loops` sets this while the header of a loop is evaluated.


class BarIterator:
    def __init__(self, source: Iterator[Any], looks: dict[str, Any], given: int = 0) -> None:
        self.source = source
        self._looks = looks
        self._given = given
        self._bar: Any = None
        self._drawing: Any = None  # the bar's own generator

    def draw_with(self, bar: Any, drawing: Iterator[Any]) -> None:
        self._bar = bar
        self._drawing = drawing

    def __iter__(self) -> "BarIterator":
        return self

    def __next__(self) -> Any:
        if self._drawing is None:
            bar = importlib.import_module("tqdm").tqdm(self.source, initial=self._given, **self._looks)
            self._drawing = iter(bar)
        if self._bar is None:
            item = next(self._drawing)
        else:
            item = self._first_item()
        self._given += 1
        return item

    def _first_item(self) -> Any:
        """The generator reads the bar's `iterable` only as it starts."""
        bar, self._bar = self._bar, None
        iterable, bar.iterable = bar.iterable, self.source
        try:
            return next(self._drawing)
        finally:
            bar.iterable = iterable

    def close_bar(self) -> None:
        """If the loop goes on later, it gets a new bar."""
        if self._drawing is not None:
            self._drawing.close()
        self._bar = self._drawing = None

    def __reduce__(self) -> Any:
        return BarIterator, (self.source, self._looks, self._given)


def track(module: Any) -> None:
    original: Callable[[Any], Iterator[Any]] | None = vars(module.tqdm).get("__iter__")
    if original is None:
        return

    @wraps(original)
    def iterate(bar: Any) -> Iterator[Any]:
        if not is_in_header:
            return original(bar)
        looks = {name: getattr(bar, name, None) for name in ("desc", "total", "disable")}
        iterator = BarIterator(iter(bar.iterable), looks)
        iterator.draw_with(bar, original(bar))
        return iterator

    module.tqdm.__iter__ = iterate


def without_bar(iterable: Any) -> Any:
    if any(cls.__module__ == "tqdm.std" for cls in type(iterable).__mro__):
        return iterable.iterable
    return iterable
