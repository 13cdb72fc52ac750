"""Saves the ranks' state when their nodes are about to be taken away."""

import os
import shlex
import time
from collections.abc import Callable

from .._base import text
from .._base.errors import BadOption, Explained
from .._pool.pool import Died, Pool


class Rescue:
    def __init__(self, pool: Pool, save: Callable[[str], list[str]]) -> None:
        """`save` takes a folder, and returns what was left out."""
        self._pool, self._save = pool, save
        self.unsaved = False  # the ranks have run something since the last save
        self.stopped_for = ""  # the reason, if the running cell was interrupted here
        self.advice = ""
        self._has_stopped, self._folder = False, ""

    def warn(self) -> None:
        if ending := self._pool.launcher.ending():
            then = self.advice or "Shortly before, a running cell is stopped and the ranks' state is saved."
            self._pool.job.note(f"{ending.reason}. {then}")

    def stop_cell(self) -> None:
        """While one runs. Those that the user starts afterwards are left to run."""
        if not self._has_stopped and (ending := self._pool.launcher.ending()) and ending.imminent:
            self._has_stopped, self.stopped_for = True, ending.reason
            self._pool.job.interrupt()

    def save(self) -> None:
        """While no cell runs."""
        pool = self._pool
        if (
            not self.unsaved
            or not (ending := pool.launcher.ending())
            or not ending.imminent
            or pool.dead(pool.processes)
        ):
            return
        self._has_stopped, self.unsaved = True, False
        parent = "." if os.access(".", os.W_OK) else os.path.expanduser("~")
        self._folder = self._folder or os.path.abspath(os.path.join(parent, f"saved-from-{ending.name}"))
        pool.job.forget_interrupts()
        try:
            notes = self._save(self._folder)
        except (Died, RuntimeError, Explained, BadOption, KeyboardInterrupt) as error:
            cause = "the nodes went too soon" if isinstance(error, Died) else text.summary(error)
            self.advice = self.advice or f"The ranks' state could not be saved ({cause})."
        else:
            line = f"To go on from there, run `%distributed load {shlex.quote(self._folder)}`."
            self.advice = " ".join([f"The ranks' state was saved at {time.strftime('%H:%M:%S')}.", *notes, line])
