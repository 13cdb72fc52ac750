"""Applies the notebook's changes to process-wide state, and leaves the rank's own changes alone."""

import importlib
import os
import socket
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import threadpoolctl
import torch

from .._base.libraries import is_installed
from .._compat import ipython, rank_groups, torch_settings
from .._protocol import messages as m
from .._protocol.messages import ProcessState
from . import process_state
from .rank_own_settings import OwnSettings
from .rank_settings import SettingsFollower


@cache
def thread_pools() -> Any:
    """Return a controller for NumPy's BLAS, which sized its pool as it loaded, before the rank's share was known."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def warm() -> None:
    """Do ahead of the fork what each rank would do as it starts, so that the ranks copy fewer shared pages."""
    thread_pools()
    torch_settings.accessors()
    sys.path_importer_cache.clear()  # Otherwise each rank would invalidate its entries one by one.


class StateFollower:
    """Compares each state that the notebook sends with the one before, and applies only the difference."""

    def __init__(self, first: ProcessState, fixed: Iterable[str]) -> None:
        """`fixed` names the environment variables that this rank was started with."""
        self._fixed = {name for name in fixed if process_state.is_ranks_own(name)} | {"GLOO_SOCKET_IFNAME"}
        # For each of the user's modules: its file, when that was modified, and the spec that it was loaded with.
        self._sources: dict[str, tuple[str, int, object]] = {}
        self._notes: list[str] = []
        # The modules seen so far are only counted at first, since listing them would copy pages shared with the fork.
        self._modules: set[str] = set()
        self._count = len(sys.modules)
        sys.path[:] = first.path
        sys.argv[:] = ["nbdist"]
        self._settings = SettingsFollower(self.note)
        self.own = OwnSettings()
        self._last = first._replace(directory=None, autoreload=None, threads=0)
        self.follow(first)

    def note(self, text: str) -> None:
        """Keep a note for the user, which is shown with the next cell that ends."""
        self._notes.append(text)

    @property
    def timeout(self) -> float:
        return self._last.timeout

    def follow(self, new: ProcessState) -> m.Done:
        with self.own.following():
            self._follow(new)
        return m.Done()

    def _follow(self, new: ProcessState) -> None:
        old, self._last = self._last, new
        for name in old.environ.keys() - new.environ.keys() - self._fixed:
            os.environ.pop(name, None)
        for name, value in new.environ.items() - old.environ.items():
            if name not in self._fixed:
                os.environ[name] = value
        if new.path != old.path:
            _merge_path(old.path, new.path)
        if new.directory not in (None, old.directory):
            try:
                os.chdir(str(new.directory))
            except OSError:
                where = f"The ranks on {socket.gethostname()} cannot enter {new.directory}"
                self._notes.append(f"{where}, so relative paths there mean other files than in the notebook.")
        if new.threads != old.threads:
            os.environ["OMP_NUM_THREADS"] = str(new.threads)
            torch.set_num_threads(new.threads)
            thread_pools().limit(limits=new.threads)
        if new.timeout != old.timeout:
            rank_groups.set_timeout(torch.distributed.group.WORLD, new.timeout)
        if new.autoreload != old.autoreload:
            ipython.set_autoreload(new.autoreload)
        importlib.invalidate_caches()
        self._settings.follow(new.settings)

    def notes(self) -> tuple[str, ...]:
        """Return what could not be followed, such as a module of the user's whose file changed after it was loaded."""
        notes = self._notes.copy()
        self._notes.clear()
        for path in self._newly_stale_files():
            notes.append(
                f"{path} has changed since the ranks imported it, and they ran the old code. "
                "Use %autoreload 2, or restart the ranks."
            )
        self._watch_new_modules()
        return tuple(notes)

    def _newly_stale_files(self) -> list[str]:
        """Return the files that changed since the last look, and whose modules were not reloaded."""
        stale = []
        for name, (path, was_modified, spec) in list(self._sources.items()):
            modified = _modified(path)
            if modified == was_modified:
                continue
            current_spec = getattr(sys.modules.get(name), "__spec__", None)
            self._sources[name] = (path, modified, current_spec)
            if current_spec is not spec:  # A reload gives the module a new spec.
                continue
            autoreload = ipython.autoreload()
            if not (autoreload and autoreload.covers(name)):
                stale.append(path)
        return stale

    def _watch_new_modules(self) -> None:
        if len(sys.modules) == self._count:
            return
        known = self._modules or list(sys.modules)[: self._count]
        for name in sys.modules.keys() - known:
            spec = getattr(sys.modules.get(name), "__spec__", None)
            origin = getattr(spec, "origin", None)
            if isinstance(origin, str) and origin.endswith(".py") and not is_installed(origin):
                self._sources[name] = (origin, _modified(origin), spec)
        self._modules = set(sys.modules)
        self._count = len(sys.modules)


def _modified(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _merge_path(old: tuple[str, ...], new: tuple[str, ...]) -> None:
    """Take the notebook's new `sys.path`. The rank's own additions stay at the front or go to the back.

    An entry of the old path that the rank has removed stays removed.
    """
    first = next((index for index, entry in enumerate(sys.path) if entry in old), 0)
    own_in_front = sys.path[:first]
    own_behind = [entry for entry in sys.path[first:] if entry not in old + new]
    removed = [entry for entry in old if entry not in sys.path]
    sys.path[:] = [*own_in_front, *(entry for entry in new if entry not in removed), *own_behind]
