"""Keeps what users stored under nbdist's earlier module names loadable."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# For each module that pickles may name, the class in it that users can hold, and where that lives.
_MOVED = {
    "nbdist._control.status": ("RankStatus", "nbdist._session.status"),
    "nbdist._rank.failures": ("Refused", "nbdist._collectives.rank_check"),
    "nbdist._wire.errors": ("BadOption", "nbdist._base.errors"),
}


def install() -> None:
    sys.modules.update({name: ModuleType(name) for name in ("nbdist._control", "nbdist._wire", *_MOVED)})
    for old, moved in _MOVED.items():
        vars(sys.modules[old])["__getattr__"] = partial(_find, *moved)


def _find(known: str, home: str, name: str) -> Any:
    if name != known:
        raise AttributeError(name)
    return getattr(import_module(home), name)


def stored_name(module: str) -> str:
    """Return what the fingerprints in a sweep's records call a module."""
    return module.replace("nbdist._serialize.", "nbdist._wire.")
