"""Hands the notebook's classes and functions to workers that are spawned, and so cannot import them."""

import io
from multiprocessing import context, reduction, spawn
from types import ModuleType
from typing import Any

import cloudpickle

from .._compat import cloudpickles
from . import definitions


def install(main: ModuleType) -> None:
    """Patch multiprocessing, so that it pickles the definitions in `main` by value when it spawns a process."""
    prepare = spawn.get_preparation_data

    def applies() -> bool:  # under %run, `__main__` is a file that the worker imports as usual
        return definitions.main_namespace() is vars(main)

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = dict(prepare(name))
        if applies():
            # A script's `__file__` may have come along, but running that script would start more ranks.
            data.pop("init_main_from_path", None)
        return data

    def reducer_override(pickler: Any, value: Any) -> Any:
        if context.get_spawning_popen() is None or not applies():
            return NotImplemented
        if not hasattr(pickler, "reducers"):
            ours = definitions.Reducer(homeward=False, carry_globals=True)
            pickler.reducers = ours, cloudpickle.Pickler(io.BytesIO())
        ours, theirs = pickler.reducers
        kind = type(value)
        reduced = ours.reduce(value, theirs.reducer_override)
        if reduced is not NotImplemented:
            return reduced
        extra = None if kind in pickler.dispatch_table else cloudpickles.reducer_for(kind)
        return extra(value) if extra else NotImplemented

    spawn.get_preparation_data = get_preparation_data
    reduction.ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]
