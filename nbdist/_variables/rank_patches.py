"""Puts the notebook's patches in their places, and what stood there back once they are gone."""

import importlib
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from .._base import after_import, debug_log, libraries, text
from .._serialize import definitions
from . import patches
from .places import ABSENT, PREFIX, PatchPlace

_UNKNOWN = object()


class _Applied(NamedTuple):
    value: Any
    undo: Callable[[], object]
    import_spec: object  # of the patched module; a reload makes a new one, and wipes the patch out


class Patches:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._applied: dict[str, _Applied] = {}

    def follow(self, namespace: dict[str, Any]) -> None:
        """Make the applied patches match the hidden variables in the namespace."""
        wanted = {name: value for name, value in namespace.items() if name.startswith(PREFIX)}
        # Two places may lead to one object, so the last patch is the first to be undone.
        for name, applied in reversed(list(self._applied.items())):
            if name not in wanted or wanted[name] is not applied.value:
                del self._applied[name]
                self._try(name, applied.undo)
        for name in sorted(wanted.keys() - self._applied.keys()):
            self._put(name, wanted[name])

    def follow_reloads(self) -> None:
        """Apply again the patches whose module has been reloaded."""
        for name, applied in list(self._applied.items()):
            if _import_spec(name) is not applied.import_spec:
                self._try(name, applied.undo)
                self._put(name, applied.value)

    def _put(self, name: str, value: Any) -> None:
        """Importing one of the user's modules may do anything, so a patch to one waits until a cell imports it."""
        module = _module_of(name)
        if module in sys.modules or not _is_own(module):
            self._put_now(name, value)
            return
        waiting = self._applied[name] = _Applied(value, _nothing, None)

        def put_if_still_wanted(_: object) -> None:
            if self._applied.get(name) is waiting:
                self._put_now(name, value)

        after_import.call(module, name, put_if_still_wanted)

    def _put_now(self, name: str, value: Any) -> None:
        undo = self._try(name, partial(_apply, PatchPlace.named(name), value))
        self._applied[name] = _Applied(value, undo or _nothing, _import_spec(name))

    def _try(self, name: str, step: Callable[[], Any]) -> Any:
        try:
            return step()
        except Exception as error:
            self._note(f"`{PatchPlace.named(name)}` is not changed on the ranks ({text.summary(error)}).")


class OwnPatches:
    """The patches that a rank's own cells make, which a new rank needs too."""

    def __init__(self) -> None:
        self._originals: dict[PatchPlace, Any] = {}

    def before_cell(self, python: str) -> None:
        for place in patches.assigned_in(python):
            self._remember_original(place)

    def after_cell(self, python: str) -> None:
        """A place in a module that the cell itself imported could not be found before."""
        for place in patches.assigned_in(python):
            self._originals.setdefault(place, _UNKNOWN)

    def _remember_original(self, place: PatchPlace) -> None:
        if place not in self._originals:
            # The cell may be about to make what it patches.
            with debug_log.ignoring_errors("reading a place that a cell may patch"):
                self._originals[place] = place.get()
                definitions.displaced.setdefault(str(place), self._originals[place])

    def capture(self) -> dict[str, Any]:
        found = {}
        for place, original in self._originals.items():
            with debug_log.ignoring_errors("reading a patched place, which may be gone"):
                value = place.get()
                if value is not original and not patches.is_original(place, value):
                    found[place.name] = value
        return found

    def restore(self, wanted: dict[str, Any]) -> None:
        for name in self.capture().keys() - wanted.keys():
            original = self._originals[PatchPlace.named(name)]
            if original is not _UNKNOWN:
                PatchPlace.named(name).set(original)
        for name, value in wanted.items():
            self._remember_original(PatchPlace.named(name))
            PatchPlace.named(name).set(value)


@cache
def _module_of(name: str) -> str:
    return PatchPlace.named(name).anchor.partition(":")[0]


def _is_own(module: str) -> bool:
    package = module.partition(".")[0]
    spec = getattr(sys.modules.get(package), "__spec__", None) or PathFinder.find_spec(package)
    return spec is not None and spec.origin is not None and not libraries.is_installed(spec.origin)


def _import_spec(name: str) -> object:
    return getattr(sys.modules.get(_module_of(name)), "__spec__", None)


def _nothing() -> None:
    """Undoes a patch that changed nothing."""


def _apply(place: PatchPlace, value: Any) -> Callable[[], object]:
    """Apply a patch, and return what undoes it. The undo leaves alone whatever a reload has put there since."""
    if not place.steps:  # Custom operators register themselves as they are unpickled.
        return _nothing
    original = place.get()
    if place.registry:
        return _enter(original, value)
    definitions.displaced.setdefault(str(place), original)
    owner = place.owner()
    place.set(value)
    import_spec = _import_spec(place.name)

    def undo() -> None:
        is_reloaded = _import_spec(place.name) is not import_spec
        with suppress(AttributeError, LookupError):  # what held the place may have been replaced meanwhile
            if place.owner() is owner and (not is_reloaded or place.get() is value):
                place.set(original)

    return undo


def _enter(registry: Any, entries: tuple[tuple[Any, Any], ...]) -> Callable[[], object]:
    """Add entries to a registry, and return what takes them out again."""
    if isinstance(registry, dict):
        before = [(key, registry.get(key, ABSENT)) for key, _ in entries]
        _update(registry, entries)
        return partial(_update, registry, before)

    add = registry.append if isinstance(registry, list) else registry.add
    for _, item in entries:
        add(item)

    def undo() -> None:
        for _, item in entries:
            registry.remove(item)

    return undo


def _update(registry: dict[Any, Any], entries: Iterable[tuple[Any, Any]]) -> None:
    for key, item in entries:
        if item is ABSENT:
            registry.pop(key, None)
        else:
            registry[key] = item


def import_with(pairs: Iterable[tuple[str, str]]) -> None:
    """For each pair, import the module as soon as the rank has imported the package."""
    for package, module in pairs:
        after_import.call(package, module, partial(_import, module))


def _import(module: str, _: object) -> None:
    with debug_log.ignoring_errors(f"importing {module}, on the guess that it registers something"):
        importlib.import_module(module)
