"""Calls a function with a module once something else has imported it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_hooks: dict[str, dict[str, Callable[[Any], object]]] = {}


def call(module: str, purpose: str, hook: Callable[[Any], object]) -> None:
    """At once, if it is imported already. A later hook for the same purpose replaces one that still waits."""
    if module in sys.modules:
        hook(sys.modules[module])
        return
    _hooks.setdefault(module, {})[purpose] = hook
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (hooks := _hooks.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _hooks[name] = hooks
        if spec is not None and (loader := spec.loader) is not None and not isinstance(loader, type):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for hook in _hooks.pop(module.__name__, {}).values():
                    hook(sys.modules.get(module.__name__, module))

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
