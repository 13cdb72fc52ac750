"""Puts the notebook's patches in their places, and what stood there back once they are gone."""

import importlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from .._base import after_import, text
from .._serialize import definitions
from . import patches
from .places import PREFIX, Place

_UNKNOWN = object()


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


class OwnPatches:
    """The patches that a rank's own cells make, which a new rank needs too."""

    def __init__(self) -> None:
        self._originals: dict[Place, Any] = {}

    def before_cell(self, python: str) -> None:
        for place in patches.assigned_in(python):
            self._remember_original(place)

    def after_cell(self, python: str) -> None:
        """A place in a module that the cell itself imported could not be found before."""
        for place in patches.assigned_in(python):
            self._originals.setdefault(place, _UNKNOWN)

    def _remember_original(self, place: Place) -> None:
        if place not in self._originals:
            with suppress(Exception):  # the cell may be about to make what it patches
                self._originals[place] = place.get()
                definitions.displaced.setdefault(str(place), self._originals[place])

    def capture(self) -> dict[str, Any]:
        found = {}
        for place, original in self._originals.items():
            with suppress(Exception):  # what was patched may be gone
                value = place.get()
                if value is not original and not patches.is_original(place, value):
                    found[place.name] = value
        return found

    def restore(self, wanted: dict[str, Any]) -> None:
        for name in self.capture().keys() - wanted.keys():
            original = self._originals[Place.named(name)]
            if original is not _UNKNOWN:
                Place.named(name).set(original)
        for name, value in wanted.items():
            self._remember_original(Place.named(name))
            Place.named(name).set(value)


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
