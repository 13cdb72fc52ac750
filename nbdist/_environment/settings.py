"""The settings of libraries that the ranks follow: one entry for each way in which a library keeps them.

They are read on the caller's thread, since some are kept for each thread. Each group is pickled apart, so that a rank
opens it only once it has imported that library.
"""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from .._compat import torch_settings
from . import logging_settings, warning_filters


class Group(NamedTuple):
    module: str
    read: Callable[[Any], dict[str, Any]]  # from the module
    write: Callable[..., object]  # the module, a name and its value
    forgets: bool = False  # only what was set is read, and writing no value undoes that


def _read_torch(_: object) -> dict[str, Any]:
    found = {}
    for name, (read, _) in torch_settings.accessors().items():
        try:  # noqa: SIM105 (suppress() would cost more than the reading)
            found[name] = read()
        except Exception:  # this build lacks it, or the user has set it through other flags
            pass
    return found


def _write_torch(_: object, name: str, value: object) -> None:
    read, write = torch_settings.accessors()[name]
    with suppress(RuntimeError):  # writing a TF32 flag again could mix the old kind with the new
        if read() == value:
            return
    write(value)


def _read_pandas(pandas: Any, options: Any = None, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, item in (vars(pandas.options)["d"] if options is None else options).items():
        found |= _read_pandas(pandas, item, f"{prefix}{name}.") if type(item) is dict else {prefix + name: item}
    return found


def _keywords(getter: str, setter: str) -> tuple[Callable[[Any], dict[str, Any]], Callable[..., object]]:
    return lambda module: getattr(module, getter)(), lambda module, name, value: getattr(module, setter)(
        **{name: value}
    )


def _read_rc(matplotlib: Any) -> dict[str, Any]:
    """A rank's figures always go to the notebook, whatever its backend."""
    return {name: item for name, item in dict.items(matplotlib.rcParams) if name not in ("backend", "interactive")}


GROUPS = {
    "torch": Group("torch", _read_torch, _write_torch),
    **{
        name: Group(name, torch_settings.overrides, torch_settings.set_override, True)
        for name in torch_settings.CONFIGS
    },
    "printing": Group("numpy", *_keywords("get_printoptions", "set_printoptions")),
    "floating-point errors": Group("numpy", *_keywords("geterr", "seterr")),
    "pandas": Group("pandas", _read_pandas, lambda pandas, name, value: pandas.set_option(name, value)),
    "scikit-learn": Group("sklearn", *_keywords("get_config", "set_config")),
    "matplotlib": Group("matplotlib", _read_rc, lambda module, name, value: module.rcParams.update({name: value})),
    "warnings": Group("warnings", lambda _: {"filters": warning_filters.read()}, warning_filters.write),
    "logging": Group("logging", logging_settings.read, logging_settings.write, True),
}


def read(group: Group) -> dict[str, Any] | None:
    """None until its library has been imported."""
    return group.read(sys.modules[group.module]) if group.module in sys.modules else None


def capture() -> dict[str, bytes]:
    found = {}
    for name, group in GROUPS.items():
        with suppress(Exception):  # reading a setting must never fail a cell
            if (values := read(group)) is not None:
                found[name] = _pickled(values)
    return found


def _pickled(values: dict[str, Any]) -> bytes:
    with suppress(Exception):
        if b"__main__" not in (quick := pickle.dumps(values)):
            return quick
    kept = {}
    for name, value in values.items():
        with suppress(Exception):
            cloudpickle.dumps(value)
            kept[name] = value
    return bytes(cloudpickle.dumps(kept))
