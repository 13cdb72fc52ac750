"""The settings of libraries that the ranks follow: one entry for each way in which a library keeps them.

They are read on the caller's thread, since some are kept for each thread. Each group is pickled apart, so that a rank
opens it only once it has imported that library.
"""

import logging
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from .._base import debug_log
from .._compat import torch_settings
from . import logging_settings, warning_filters

_log = logging.getLogger(__name__)


class Group(NamedTuple):
    """The settings that one library keeps in one way."""

    module: str
    read: Callable[[Any], dict[str, Any]]  # It is given the module.
    write: Callable[..., object]  # It is given the module, a name and its value.
    forgets: bool = False  # Only what was set is read, and writing a name without a value unsets it.


def _read_torch(_: object) -> dict[str, Any]:
    found = {}
    for name, (read, _) in torch_settings.accessors().items():
        try:  # This runs before every cell, and a context manager would cost more than the reading.
            found[name] = read()
        except Exception as error:  # This build lacks the setting, or the user has set it through other flags.
            _log.debug("torch's setting %s cannot be read: %s", name, error)
    return found


def _write_torch(_: object, name: str, value: object) -> None:
    read, write = torch_settings.accessors()[name]
    with suppress(RuntimeError):  # Writing a TF32 flag again could mix torch's old kind of flag with the new.
        if read() == value:
            return
    write(value)


def _read_pandas(pandas: Any, options: Any = None, prefix: str = "") -> dict[str, Any]:
    """Flatten the nested options into dotted names."""
    if options is None:
        options = vars(pandas.options)["d"]
    found: dict[str, Any] = {}
    for name, item in options.items():
        if type(item) is dict:
            found |= _read_pandas(pandas, item, f"{prefix}{name}.")
        else:
            found[prefix + name] = item
    return found


def _write_pandas(pandas: Any, name: str, value: object) -> None:
    pandas.set_option(name, value)


def _by_keywords(module: str, getter: str, setter: str) -> Group:
    """Describe a library whose getter returns a dict, and whose setter takes that dict's keys as keywords."""

    def read(library: Any) -> Any:
        return getattr(library, getter)()

    def write(library: Any, name: str, value: object) -> None:
        getattr(library, setter)(**{name: value})

    return Group(module, read, write)


def _write_rc(matplotlib: Any, name: str, value: object) -> None:
    matplotlib.rcParams.update({name: value})


def _read_rc(matplotlib: Any) -> dict[str, Any]:
    """Leave out the backend, since a rank's figures always go to the notebook."""
    return {name: item for name, item in dict.items(matplotlib.rcParams) if name not in ("backend", "interactive")}


GROUPS = {
    "torch": Group("torch", _read_torch, _write_torch),
    **{
        name: Group(name, torch_settings.overrides, torch_settings.set_override, forgets=True)
        for name in torch_settings.CONFIGS
    },
    "printing": _by_keywords("numpy", "get_printoptions", "set_printoptions"),
    "floating-point errors": _by_keywords("numpy", "geterr", "seterr"),
    "pandas": Group("pandas", _read_pandas, _write_pandas),
    "scikit-learn": _by_keywords("sklearn", "get_config", "set_config"),
    "matplotlib": Group("matplotlib", _read_rc, _write_rc),
    "warnings": Group("warnings", lambda _: {"filters": warning_filters.read()}, warning_filters.write),
    "logging": Group("logging", logging_settings.read, logging_settings.write, forgets=True),
}


def read(group: Group) -> dict[str, Any] | None:
    """Return the group's settings, or None if its library has not been imported."""
    return group.read(sys.modules[group.module]) if group.module in sys.modules else None


def capture() -> dict[str, bytes]:
    found = {}
    for name, group in GROUPS.items():
        with debug_log.ignoring_errors("reading a library's settings"):  # That must never fail a cell.
            values = read(group)
            if values is not None:
                found[name] = _pickled(values)
    return found


def _pickled(values: dict[str, Any]) -> bytes:
    """Pickle what can be pickled. Plain pickle is quicker, but it only names what the notebook has defined."""
    with debug_log.ignoring_errors("pickling settings without cloudpickle"):
        quick = pickle.dumps(values)
        if b"__main__" not in quick:
            return quick
    kept = {}
    for name, value in values.items():
        with debug_log.ignoring_errors("pickling a setting"):
            cloudpickle.dumps(value)
            kept[name] = value
    return bytes(cloudpickle.dumps(kept))
