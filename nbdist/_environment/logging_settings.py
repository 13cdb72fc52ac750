"""How the loggers of `logging` are set up."""

import io
import logging
import pickle
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

from .._base import after_import, debug_log
from .._compat import library_recipes, recipes  # noqa: F401 (it fills the table)

_pickles: WeakKeyDictionary[Any, tuple[object, bytes]] = WeakKeyDictionary()
_followed: dict[str, list[Any]] = {}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return recipes.of(value) or super().reducer_override(value)


def _pickled(part: Any) -> bytes:
    """Of a handler or a filter, once for each way in which it is set up. Empty if it cannot travel."""
    setup = [getattr(part, name, None) for name in ("level", "formatter")] + list(getattr(part, "filters", ()))
    if part not in _pickles or _pickles[part][0] != setup:
        _pickles[part] = (setup, b"")
        with suppress(Exception):
            _Pickler(stream := io.BytesIO()).dump(part)
            _pickles[part] = (setup, stream.getvalue())
    return _pickles[part][1]


def _is_users(logger: logging.Logger, part: Any) -> bool:
    """A library gives its loggers handlers wherever it is imported, and a test runner's serve only that."""
    package = logger.name.partition(".")[0]
    home = getattr(part, "__module__", "").partition(".")[0]
    return home in ("logging", "rich", "__main__") and (
        package == "__main__" or (package not in sys.modules and package != "IPKernelApp")
    )


def read(_: object) -> dict[str, Any]:
    found: dict[str, Any] = {"disable": logging.root.manager.disable}
    for logger in (logging.root, *logging.root.manager.loggerDict.copy().values()):
        # Each process sets up nbdist's own logger for itself.
        if not isinstance(logger, logging.Logger) or logger.name == debug_log.NAME:
            continue
        if logger.level or logger.handlers or logger.filters or logger.disabled:
            found[f"level {logger.name}"] = (logger.level, logger.disabled)
            if parts := [part for part in (*logger.handlers, *logger.filters) if _is_users(logger, part)]:
                found[f"parts {logger.name}"] = (logger.propagate, *filter(None, map(_pickled, parts)))
    return found


def write(_: object, key: str, *value: Any) -> None:
    kind, _, name = key.partition(" ")
    if kind == "disable":
        if value != (logging.root.manager.disable,):  # setting a level visits every logger
            logging.disable(*value)
    elif kind == "level":
        level, disabled = value[0] if value else (0, False)
        _set_level(name, level, disabled)
        # A library sets its own as it loads.
        after_import.call(name.partition(".")[0], key, lambda _: _set_level(name, level, disabled))
    else:
        _set_parts(logging.getLogger(name), *value[0] if value else [True])


def _set_level(name: str, level: int, disabled: bool) -> None:
    if (logger := logging.getLogger(name)).level != level:
        logger.setLevel(level)
    logger.disabled = disabled


def _set_parts(logger: logging.Logger, propagate: bool, *pickled: bytes) -> None:
    for part in _followed.pop(logger.name, ()):
        logger.removeHandler(part)
        logger.removeFilter(part)
    logger.propagate, _followed[logger.name] = propagate, list(map(pickle.loads, pickled))
    for part in _followed[logger.name]:
        if not isinstance(part, logging.Handler):
            logger.addFilter(part)
        elif _outlet(part) not in map(_outlet, set(logger.handlers).difference(_followed[logger.name])):
            logger.addHandler(part)


def _outlet(handler: logging.Handler) -> object:
    """Where the rank has set up the same one itself, a second would double each line."""
    return type(handler), getattr(handler, "baseFilename", None) or getattr(handler, "stream", None)
