"""Comms, which ipykernel before 6.18 and ipywidgets 7 make without the `comm` package."""

from typing import Any


def stand_in(kind: Any, module: Any) -> None:
    """Have those libraries make a `kind`. `module` is `ipykernel.comm`, which has just been imported."""
    kind.kernel = True  # ipywidgets 7 sends nothing without one
    module.Comm = kind
