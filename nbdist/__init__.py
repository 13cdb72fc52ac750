"""Run a notebook cell on N PyTorch ranks. Start with `%load_ext nbdist`, or with `nbdist.World`."""

from typing import Any

from ._api.metrics import report
from ._api.results import Results
from ._api.sweeps import sweep
from ._api.world import World
from ._api.worlds import current, distributed, launch
from ._wire.errors import Deadlock, RankCrashed, RankError, RankTimeout, TransferError

__all__ = [
    "Deadlock",
    "RankCrashed",
    "RankError",
    "RankTimeout",
    "Results",
    "TransferError",
    "World",
    "current",
    "distributed",
    "launch",
    "report",
    "sweep",
]


def load_ipython_extension(shell: Any) -> None:
    from ._notebook import magics

    magics.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from ._notebook import magics

    magics.unload(shell)
