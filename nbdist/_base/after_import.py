"""Calls a function with a module once something else has imported it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_hooks: dict[str, dict[str, Callable[[Any], object]]] = {}


def call(module: str, purpose: str, hook: Callable[[Any], object]) -> None:
    """Call `hook` with the module once it is imported, or now if it is already.

    A later hook for the same purpose replaces one that still waits.
    """
    if module in sys.modules:
        hook(sys.modules[module])
        return
    _hooks.setdefault(module, {})[purpose] = hook
    if _AfterImportFinder not in sys.meta_path:
        sys.meta_path.insert(0, _AfterImportFinder)


class _AfterImportFinder:
    """Python has no hook for the end of an import. So this lets the other finders do the work, and wraps the loader."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # The search below comes through here again, and must then find no hooks.
        hooks = _hooks.pop(name, None)
        if hooks is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _hooks[name] = hooks
        # A loader that is a class serves all built-in or frozen modules, and must not be changed.
        if spec is None or spec.loader is None or isinstance(spec.loader, type):
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            for hook in _hooks.pop(module.__name__, {}).values():
                hook(sys.modules.get(module.__name__, module))  # A module may put another object in its place.

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
