"""Watches the notebook's own cells, for what comparing variables at a distributed cell would miss."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple

from .._compat import ipython
from .._serialize import global_names
from . import notebook_objects, patches, random_use
from .blocks import ATOMS

# Options can hold `{code}`, which runs in the notebook.
_ONLY_DISTRIBUTED = re.compile(r"\s*%%distributed\b(?!.*--everywhere)[^\n{$]*\n")


class Ordinary(NamedTuple):
    """A cell that ran in the notebook itself."""

    label: str
    python: str
    time: float
    trouble: str = ""  # why its effects cannot be had by running it again
    draws: Mapping[str, bool] = MappingProxyType({})  # whether it moved each random generator, as far as is known


class Tracker:
    """Hooks into IPython's events. It notes assignments, marks the quiet periods, and keeps the cells for `export`."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        # These describe the start of the running cell.
        self._before: dict[str, int] | None = None  # the id of each variable's value
        self._runs = 0
        self._began = 0.0
        self._random_states: dict[str, int] = {}
        # Cells from before the extension was loaded are taken to have succeeded, if IPython does not know better.
        self.cells: list[Ordinary] = []
        inputs = shell.history_manager.input_hist_parsed
        for number in sorted(set(range(1, len(inputs) - 1)) - ipython.failed_cells(shell)):
            self._remember(f"Cell In[{number}]", inputs[number])
        self._unexplained = False  # code has started that is not known to be a distributed cell
        self._hooks = {
            name: getattr(self, name) for name in ("pre_execute", "pre_run_cell", "post_execute", "post_run_cell")
        }
        for name, hook in self._hooks.items():
            shell.events.register(name, hook)

    def close(self) -> None:
        notebook_objects.set_quiet(False)
        for name, hook in self._hooks.items():
            self._shell.events.unregister(name, hook)

    def _remember(self, label: str, python: str, trouble: str = "") -> frozenset[str]:
        """Add a cell to `cells`, and return the names that it surely assigned."""
        with suppress(SyntaxError, ValueError):
            assigned = global_names.of_cell(python).assigned
            draws = random_use.since(self._random_states)
            self.cells.append(Ordinary(label, python, time=self._began, trouble=trouble, draws=draws))
            return frozenset() if trouble else assigned
        return frozenset()

    def pre_execute(self) -> None:
        """IPython calls this for a cell, but also for a widget's callback, which no `pre_run_cell` follows."""
        self._unexplained = True
        notebook_objects.suspend_quiet()

    def pre_run_cell(self, info: Any) -> None:
        self._unexplained = False
        source = info.raw_cell or ""
        quiet = bool(_ONLY_DISTRIBUTED.match(source))
        notebook_objects.set_quiet(quiet)
        if not quiet and info.store_history:
            patches.before_cell(source)
            self._random_states = random_use.states()
        self._runs = notebook_objects.runs
        self._began = time.monotonic()
        self._before = None
        if notebook_objects.runs and not quiet:  # Assignments matter only once the ranks have variables.
            self._before = {name: id(value) for name, value in notebook_objects.visible().items()}

    def post_execute(self) -> None:
        if self._unexplained:
            notebook_objects.set_quiet(False)
        notebook_objects.suspend_quiet()

    def post_run_cell(self, result: Any) -> None:
        before, self._before = self._before, None
        if result is None or _ONLY_DISTRIBUTED.match(result.info.raw_cell):
            return
        patches.notice()
        assigned: frozenset[str] = frozenset()
        if result.error_before_exec is None and result.info.store_history:
            trouble = ""
            if not result.success:
                how = "was interrupted" if isinstance(result.error_in_exec, KeyboardInterrupt) else "failed"
                trouble = f"{how} in the notebook, after it had run in part"
            python = self._shell.history_manager.input_hist_parsed[-1]
            assigned = self._remember(f"Cell In[{result.execution_count}]", python, trouble)
        # In a cell that also ran something on the ranks, the order of the two sides' assignments is unknown.
        if before is not None and notebook_objects.runs == self._runs:
            values = notebook_objects.visible()
            names = {name for name, value in values.items() if before.get(name) != id(value)}
            # `step = 0` leaves the id as it was if `step` was 0 already, so for atoms the source decides.
            names |= {name for name in assigned & values.keys() if type(values[name]) in ATOMS}
            notebook_objects.note_assignments(name for name in names if name not in self._shell.user_ns_hidden)
        if notebook_objects.lock.acquire(blocking=False):
            try:
                notebook_objects.sweep()  # so that `del` frees memory now
            finally:
                notebook_objects.lock.release()
