"""Has each of the user's own modules recorded as its import left it, so that later changes can be told.

`import nbdist` starts this, and must stay light. So the recording is imported only when there is something to record.
"""

import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from .._base import libraries


class _Imports(threading.local):
    """The imports of own modules that one thread has under way."""

    def __init__(self) -> None:
        self.depth = 0
        self.finished: list[ModuleType] = []


_imports = _Imports()


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        __tracebackhide__ = True
        _imports.depth += 1
        try:
            super().exec_module(module)
            _imports.finished.append(module)
        finally:
            _imports.depth -= 1
            # Modules that import each other fill each other's registries, so all are recorded at the end.
            if not _imports.depth and _OwnModuleFinder in sys.meta_path:
                from . import own_modules

                finished, _imports.finished = _imports.finished, []
                own_modules.record(finished)


class _OwnModuleFinder:
    """Finds modules as Python does, and gives the user's own a loader that records them."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and type(spec.loader) is SourceFileLoader and not libraries.is_installed(spec.loader.path):
            spec.loader = _Loader(spec.loader.name, spec.loader.path)
        return spec


def start() -> None:
    if _OwnModuleFinder in sys.meta_path:
        return
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _OwnModuleFinder)
    if libraries.own_modules():
        from . import own_modules

        own_modules.adopt_unseen()


def stop() -> None:
    """Stop recording. A rank calls this, since it sends nobody its modules."""
    if _OwnModuleFinder in sys.meta_path:
        sys.meta_path.remove(_OwnModuleFinder)
