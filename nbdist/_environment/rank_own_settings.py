"""Finds what a rank's own cells have changed of its process, so that a new rank can be given the same.

Each setting has a baseline: its value before the first cell, or as the notebook last set it. The rank's own settings
are those that differ from their baseline.
"""

import importlib
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import cloudpickle
import torch

from .._base import after_import, debug_log
from . import process_state, settings

Key = tuple[str, str]  # a group of settings, and a name in it
_ENVIRON = "environ"
_PROCESS = "process"
_UNSET = "<unset>"


class OwnSettings:
    def __init__(self) -> None:
        self._baseline: dict[Key, Any] | None = None

    def begin(self) -> None:
        """Call this before any code of the user's runs."""
        if self._baseline is not None:
            return
        self._baseline = _read_process()
        for name, group in settings.GROUPS.items():
            after_import.call(group.module, f"baseline of {name}", partial(self._begin_group, name))

    def _begin_group(self, name: str, _module: object) -> None:
        assert self._baseline is not None
        self._baseline |= _read_group(name)

    @contextmanager
    def following(self) -> Iterator[None]:
        """What changes inside is the notebook's doing, and becomes the baseline."""
        if self._baseline is None:
            yield
            return
        before = _read_all()
        yield
        after = _read_all()
        self._baseline |= {key: after.get(key, _UNSET) for key in _differing(before, after)}

    def capture(self) -> dict[Key, bytes]:
        """Return the rank's own settings, each pickled. One that cannot be pickled is left out."""
        if self._baseline is None:
            self.begin()
            return {}
        now = _read_all()
        own = {}
        for key in _differing(self._baseline, now):
            with debug_log.ignoring_errors("pickling one of the rank's own settings"):
                own[key] = cloudpickle.dumps(now.get(key, _UNSET))
        return own

    def restore(self, own: dict[Key, bytes], *, only_undoable: bool) -> None:
        """Go back to what `capture` returned. Settings that were changed since then return to their baseline."""
        assert self._baseline is not None
        for key in self.capture().keys() - own.keys():
            if is_undoable(key):
                _write(key, self._baseline.get(key, _UNSET))
        for key, pickled in own.items():
            if is_undoable(key) or not only_undoable:
                _write(key, pickle.loads(pickled))


def is_undoable(key: Key) -> bool:
    """Libraries change some settings as they load, and rely on that. Those are not taken back."""
    group, name = key
    if group == _ENVIRON:
        return not process_state.is_set_by_libraries(name)
    return group == "torch" or key == (_PROCESS, "directory")


def _differing(old: dict[Key, Any], new: dict[Key, Any]) -> list[Key]:
    """Return the keys whose values differ, in the order in which they must be written."""
    return [key for key in new | old if not _is_same(old.get(key, _UNSET), new.get(key, _UNSET))]


def _is_same(old: Any, new: Any) -> bool:
    return old is new or repr(old) == repr(new)


def _read_all() -> dict[Key, Any]:
    found = _read_process()
    for name in settings.GROUPS:
        found |= _read_group(name)
    return found


def _read_process() -> dict[Key, Any]:
    found: dict[Key, Any] = {(_ENVIRON, name): value for name, value in process_state.environment().items()}
    found[_PROCESS, "path"] = tuple(sys.path)
    found[_PROCESS, "threads"] = torch.get_num_threads()
    with suppress(OSError):
        found[_PROCESS, "directory"] = os.getcwd()
    return found


def _read_group(group: str) -> dict[Key, Any]:
    with debug_log.ignoring_errors("reading a library's settings"):  # That must never fail a snapshot.
        values = settings.read(settings.GROUPS[group]) or {}
        return {(group, name): value for name, value in values.items()}
    return {}


def _write(key: Key, value: Any) -> None:
    group, name = key
    is_unset = type(value) is str and value == _UNSET
    if group == _ENVIRON and is_unset:
        os.environ.pop(name, None)
    elif group == _ENVIRON:
        os.environ[name] = value
    elif group == _PROCESS and not is_unset:
        _write_process(name, value)
    elif not is_unset:
        settings.GROUPS[group].write(importlib.import_module(settings.GROUPS[group].module), name, value)


def _write_process(name: str, value: Any) -> None:
    if name == "threads":
        torch.set_num_threads(value)
    elif name == "path":
        sys.path[:] = dict.fromkeys((*value, *sys.path))
    else:
        with suppress(FileNotFoundError):  # The directory may have been removed since.
            os.chdir(value)
