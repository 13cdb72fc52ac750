"""Applies what the notebook has changed of libraries' settings, and leaves what the rank has changed alone."""

import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from .._base import after_import, text
from . import settings


class SettingsFollower:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._wanted: dict[str, bytes] = {}  # the notebook's latest settings, pickled, by group
        self._followed: dict[str, dict[str, Any]] = {}  # the notebook's when last applied, or else the defaults
        for name, group in settings.GROUPS.items():
            after_import.call(group.module, name, partial(self._begin, name))

    def _begin(self, name: str, module: Any) -> None:
        """Start to follow a group, now that its library has been imported."""
        group = settings.GROUPS[name]
        self._followed[name] = {} if group.forgets else settings.read(group) or {}
        self._apply(name)

    def follow(self, wanted: dict[str, bytes]) -> None:
        changed = [name for name, pickled in wanted.items() if self._wanted.get(name) != pickled]
        self._wanted |= wanted
        for name in self._followed.keys() & changed:
            self._apply(name)

    def _apply(self, name: str) -> None:
        if name not in self._wanted:
            return
        group = settings.GROUPS[name]
        module = sys.modules[group.module]
        old = self._followed[name]
        try:
            new = pickle.loads(self._wanted[name])
        except Exception as error:
            self._note(f"The ranks cannot follow the notebook's {name} settings ({text.summary(error)}).")
            return
        self._followed[name] = new
        for key in new | old:
            try:
                if key not in new:
                    if group.forgets:
                        group.write(module, key)
                elif key not in old or repr(old[key]) != repr(new[key]):
                    group.write(module, key, new[key])
            except Exception as error:
                self._note(f"The ranks cannot follow the notebook's {name} setting `{key}` ({text.summary(error)}).")
