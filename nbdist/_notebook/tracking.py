"""Watches the notebook's own cells, for what comparing variables at a distributed cell would miss."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from .._control import objects
from .._wire import reads
from .._wire.fingerprint import ATOMS

# Options can hold `{code}`, which runs in the notebook.
_ONLY_DISTRIBUTED = re.compile(r"\s*%%distributed\b[^\n{$]*\n")


class Tracker:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._before: dict[str, int] = {}
        self._runs = 0
        self._unexplained = False  # code has started that is not known to be a distributed cell
        self._hooks = {
            name: getattr(self, name) for name in ("pre_execute", "pre_run_cell", "post_execute", "post_run_cell")
        }
        for name, hook in self._hooks.items():
            shell.events.register(name, hook)

    def close(self) -> None:
        objects.set_quiet(False)
        for name, hook in self._hooks.items():
            self._shell.events.unregister(name, hook)

    def pre_execute(self) -> None:
        """Also fires for a widget's callback and for a silent request, which no `pre_run_cell` follows."""
        self._unexplained = True
        objects.suspend_quiet()

    def pre_run_cell(self, info: Any) -> None:
        self._unexplained = False
        objects.set_quiet(quiet := bool(_ONLY_DISTRIBUTED.match(info.raw_cell or "")))
        self._runs = objects.runs
        self._before = {} if quiet else {name: id(value) for name, value in self._shell.user_ns.items()}

    def post_execute(self) -> None:
        if self._unexplained:
            objects.set_quiet(False)
        objects.suspend_quiet()

    def post_run_cell(self, result: Any) -> None:
        before, self._before = self._before, {}
        if not before or result is None:
            return
        # In a cell that also ran something on the ranks, the order of the two sides' assignments is unknown.
        if objects.runs == self._runs and objects.runs:
            namespace = self._shell.user_ns
            names = {name for name, value in list(namespace.items()) if before.get(name) != id(value)}
            with suppress(SyntaxError, ValueError):
                assigned = reads.of_cell(reads.to_python(result.info.raw_cell)).assigned if result.success else ()
                names |= {name for name in assigned if name in namespace and type(namespace[name]) in ATOMS}
            objects.note_assignments(name for name in names if name not in self._shell.user_ns_hidden)
        if objects.lock.acquire(blocking=False):
            try:
                objects.sweep()  # so that `del` frees memory now
            finally:
                objects.lock.release()
