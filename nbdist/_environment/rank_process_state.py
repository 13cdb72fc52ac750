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

from .._base.libraries import LIBRARIES
from .._compat import ipython, rank_groups, torch_settings
from .._protocol import messages as m
from .._protocol.messages import ProcessState
from . import process_state
from .rank_own_settings import OwnSettings
from .rank_settings import Settings


@cache
def thread_pools() -> Any:
    """NumPy's BLAS sized its pool when it loaded, before the rank's share was known."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def warm() -> None:
    """Before a fork, so that each rank copies fewer pages as it begins to follow."""
    thread_pools()
    torch_settings.accessors()
    sys.path_importer_cache.clear()  # each rank would invalidate its entries one by one


class StateFollower:
    def __init__(self, first: ProcessState, fixed: Iterable[str]) -> None:
        self._fixed = {name for name in fixed if process_state.is_ranks_own(name)} | {"GLOO_SOCKET_IFNAME"}
        self._sources: dict[str, tuple[str, int, object]] = {}
        self._notes: list[str] = []
        self._modules, self._count = set[str](), len(sys.modules)  # listing them now would copy the fork's pages
        sys.path[:] = first.path
        sys.argv[:] = ["nbdist"]
        self._settings = Settings(self.note)
        self.own = OwnSettings()
        self._last = first._replace(directory=None, autoreload=None, threads=0)
        self.follow(first)

    def note(self, text: str) -> None:
        """It shows with the next cell that ends."""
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
        os.environ.update({k: v for k, v in new.environ.items() - old.environ.items() if k not in self._fixed})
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
        """What could not be followed, such as a module of the user's whose file changed after it was loaded."""
        notes, self._notes[:] = self._notes.copy(), []
        for name, (path, loaded, spec) in list(self._sources.items()):
            if (changed := _modified(path)) != loaded:
                current = getattr(sys.modules.get(name), "__spec__", None)
                self._sources[name] = (path, changed, current)
                if current is spec and not ((reloading := ipython.autoreload()) and reloading.covers(name)):
                    notes.append(
                        f"{path} has changed since the ranks imported it, and they ran the old code. "
                        "Use %autoreload 2, or restart the ranks."
                    )
        if len(sys.modules) != self._count:
            for name in sys.modules.keys() - (self._modules or list(sys.modules)[: self._count]):
                spec = getattr(sys.modules.get(name), "__spec__", None)
                origin = getattr(spec, "origin", None)
                if isinstance(origin, str) and origin.endswith(".py") and not origin.startswith(LIBRARIES):
                    self._sources[name] = (origin, _modified(origin), spec)
            self._modules, self._count = set(sys.modules), len(sys.modules)
        return tuple(notes)


def _modified(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _merge_path(old: tuple[str, ...], new: tuple[str, ...]) -> None:
    """Take the notebook's path, with the rank's own additions at the end where it put them."""
    first = next((index for index, entry in enumerate(sys.path) if entry in old), 0)
    after = [entry for entry in sys.path[first:] if entry not in old and entry not in new]
    sys.path[:] = [*sys.path[:first], *(entry for entry in new if entry in sys.path or entry not in old), *after]
