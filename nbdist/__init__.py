"""Run a notebook cell on N PyTorch ranks. Start with `%load_ext nbdist`, or with `nbdist.World`."""

from importlib import import_module as _import
from typing import TYPE_CHECKING, Any

from ._base import debug_log as _debug_log
from ._compat import moved as _moved
from ._variables import import_watch as _import_watch

if TYPE_CHECKING:
    from ._api.marks import snapshot
    from ._api.metrics import report
    from ._api.results import Results
    from ._api.sweeps import sweep
    from ._api.world import World
    from ._api.worlds import attach, current, distributed, launch
    from ._api.worlds import map as map
    from ._base.errors import Deadlock, RankCrashed, RankError, RankTimeout, TransferError

__all__ = [
    "Deadlock",
    "RankCrashed",
    "RankError",
    "RankTimeout",
    "Results",
    "TransferError",
    "World",
    "attach",
    "current",
    "distributed",
    "launch",
    "report",
    "snapshot",
    "sweep",
]
# Each is imported when it is first used, since a rank or a node's worker needs almost none.
_HOMES = {"report": "_api.metrics", "Results": "_api.results", "sweep": "_api.sweeps", "World": "_api.world"}
_HOMES |= dict.fromkeys(("attach", "current", "distributed", "launch", "map"), "_api.worlds")
_HOMES |= {"snapshot": "_api.marks"}
_debug_log.configure()
_moved.install()
_import_watch.start()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __dir__():
            raise AttributeError(f"module 'nbdist' has no attribute {name!r}")
        globals()[name] = value = getattr(_import(f".{_HOMES.get(name, '_base.errors')}", __name__), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "map"]  # which `import *` leaves out, so as not to hide the built-in


def load_ipython_extension(shell: Any) -> None:
    from ._magics import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from ._magics import extension

    extension.unload(shell)
