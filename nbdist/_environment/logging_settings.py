"""Reads how the notebook's loggers are set up, and sets up a rank's in the same way.

Handlers and filters are together called parts here.
"""

import logging
import pickle
import sys
from typing import Any
from weakref import WeakKeyDictionary

from .._base import after_import, debug_log
from .._serialize import small_values

# For each part, its set-up when it was last pickled, and that pickle.
_pickles: WeakKeyDictionary[Any, tuple[object, bytes]] = WeakKeyDictionary()
_followed: dict[str, list[Any]] = {}  # on a rank, the parts that each logger got from the notebook


def _pickled(part: Any) -> bytes:
    """Return a part's pickle, which is empty if it cannot be pickled. It is made anew only when the set-up changes."""
    setup = [getattr(part, "level", None), getattr(part, "formatter", None), *getattr(part, "filters", ())]
    if part not in _pickles or _pickles[part][0] != setup:
        _pickles[part] = (setup, b"")
        with debug_log.ignoring_errors("pickling a logging handler or filter"):
            _pickles[part] = (setup, small_values.dumps(part))
    return _pickles[part][1]


def _is_users(logger: logging.Logger, part: Any) -> bool:
    """Whether the user added the part, and so it must be sent to the ranks.

    A library adds its own handlers wherever it is imported, and those of a test runner or the kernel serve only that.
    """
    home = getattr(part, "__module__", "").partition(".")[0]
    if home not in ("logging", "rich", "__main__"):
        return False
    package = logger.name.partition(".")[0]
    return package == "__main__" or (package not in sys.modules and package != "IPKernelApp")


def read(_: object) -> dict[str, Any]:
    """Return the settings under the keys `disable`, `level <logger>` and `parts <logger>`."""
    found: dict[str, Any] = {"disable": logging.root.manager.disable}
    for logger in (logging.root, *logging.root.manager.loggerDict.copy().values()):
        # Each process sets up nbdist's own logger for itself.
        if not isinstance(logger, logging.Logger) or logger.name == debug_log.NAME:
            continue
        has_parts = logger.handlers or logger.filters
        if has_parts or logger.level or logger.disabled:
            found[f"level {logger.name}"] = (logger.level, logger.disabled)
            parts = [part for part in (*logger.handlers, *logger.filters) if _is_users(logger, part)]
            if parts:
                found[f"parts {logger.name}"] = (logger.propagate, *filter(None, map(_pickled, parts)))
    return found


def write(_: object, key: str, *value: Any) -> None:
    """Apply one of the settings that `read` returned. Without a value, it goes back to its default."""
    kind, _, name = key.partition(" ")
    if kind == "disable":
        if value != (logging.root.manager.disable,):  # The call is slow, since it visits every logger.
            logging.disable(*value)
    elif kind == "level":
        level, disabled = value[0] if value else (0, False)
        _set_level(name, level, disabled)
        # A library sets its logger's level as it loads, so ours must be set again after that.
        after_import.call(name.partition(".")[0], key, lambda _: _set_level(name, level, disabled))
    elif value:
        _set_parts(logging.getLogger(name), *value[0])
    else:
        _set_parts(logging.getLogger(name), propagate=True)


def _set_level(name: str, level: int, disabled: bool) -> None:
    logger = logging.getLogger(name)
    if logger.level != level:
        logger.setLevel(level)
    logger.disabled = disabled


def _set_parts(logger: logging.Logger, propagate: bool, *pickled: bytes) -> None:
    """Replace the parts that the logger got from the notebook, and keep those that the rank added itself."""
    for part in _followed.pop(logger.name, ()):
        logger.removeHandler(part)
        logger.removeFilter(part)
    parts = list(map(pickle.loads, pickled))
    logger.propagate = propagate
    _followed[logger.name] = parts
    own_outlets = [_outlet(handler) for handler in set(logger.handlers).difference(parts)]
    for part in parts:
        if not isinstance(part, logging.Handler):
            logger.addFilter(part)
        elif _outlet(part) not in own_outlets:  # A second handler for the same outlet would double each line.
            logger.addHandler(part)


def _outlet(handler: logging.Handler) -> object:
    """Return the handler's type, and the file or stream that it writes to."""
    return type(handler), getattr(handler, "baseFilename", None) or getattr(handler, "stream", None)
