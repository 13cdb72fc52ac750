"""Puts the notebook's patches in their places, and what stood there back once they are gone."""

import importlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from .._base import after_import, text
from .._serialize import definitions
from .places import PREFIX, Place


class Patches:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._applied: dict[str, tuple[Any, Callable[[], object]]] = {}  # each value, and what undoes it

    def follow(self, namespace: dict[str, Any]) -> None:
        wanted = {name: value for name, value in namespace.items() if name.startswith(PREFIX)}
        for name in [name for name, (value, _) in self._applied.items() if wanted.get(name, self) is not value]:
            self._try(name, self._applied.pop(name)[1])
        for name in wanted.keys() - self._applied.keys():
            self._applied[name] = (
                wanted[name],
                self._try(name, partial(_apply, Place.named(name), wanted[name])) or tuple,
            )

    def _try(self, name: str, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as error:
            self._note(f"`{Place.named(name)}` is not changed on the ranks ({text.summary(error)}).")


def _apply(place: Place, value: Any) -> Callable[[], object]:
    if not place.steps:  # it did its work by being unpickled
        return tuple
    original = place.get()
    if not place.registry:
        definitions.displaced.setdefault(str(place), original)
        place.set(value)
        return partial(place.set, original)
    before = original.copy()
    for key, item in value:
        if isinstance(original, dict):
            original[key] = item
        else:
            original.append(item) if isinstance(original, list) else original.add(item)

    def undo() -> None:
        for key, item in value:
            if not isinstance(original, dict):
                original.remove(item)
            elif key in before:
                original[key] = before[key]
            else:
                del original[key]

    return undo


def import_with(pairs: Iterable[tuple[str, str]]) -> None:
    for package, module in pairs:
        after_import.call(package, module, partial(_import, module))


def _import(module: str, _: object) -> None:
    with suppress(Exception):  # only a guess that it registers something
        importlib.import_module(module)
