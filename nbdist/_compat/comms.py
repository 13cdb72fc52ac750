"""Comms, which ipykernel before 6.18 and ipywidgets 7 make without the `comm` package."""

import sys
from typing import Any

import comm


def to_front_end(**opening: Any) -> Any:
    if (ipykernel := sys.modules.get("ipykernel")) is not None and ipykernel.version_info < (6, 18):
        return sys.modules["ipykernel.comm"].Comm(**opening)
    return comm.create_comm(**opening)


def stand_in(kind: Any, module: Any) -> None:
    """Have those libraries make a `kind`. `module` is `ipykernel.comm`, which has just been imported."""
    kind.kernel = True  # ipywidgets 7 sends nothing without one
    module.Comm = kind
