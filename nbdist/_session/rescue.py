"""Saves the ranks' state when their nodes are about to be taken away."""

import logging
import os
import shlex
import time
from collections.abc import Callable

from .._base import text
from .._base.errors import BadOption, Explained
from .._pool.pool import Died, Pool

_log = logging.getLogger(__name__)


class Rescue:
    def __init__(self, pool: Pool, save: Callable[[str], list[str]]) -> None:
        """`save` writes the state to a folder, and returns notes on what it left out."""
        self._pool = pool
        self._save = save
        self.unsaved = False  # the ranks have run something since the last save
        self.stopped_for = ""  # why the nodes go, if that is why the running cell was interrupted
        self.advice = ""  # how to go on from the saved state, or why there is none
        self._has_stepped_in = False
        self._folder = ""

    def warn(self) -> None:
        """Before a cell, tell the user if the nodes are going to be taken away."""
        if ending := self._pool.launcher.ending():
            then = self.advice or "Shortly before, a running cell is stopped and the ranks' state is saved."
            self._pool.job.note(f"{ending.reason}. {then}")

    def stop_cell(self) -> None:
        """Interrupt the running cell if the end is near. That is done once, so the user's later cells run on."""
        if self._has_stepped_in:
            return
        ending = self._pool.launcher.ending()
        if ending and ending.imminent:
            self._has_stepped_in = True
            self.stopped_for = ending.reason
            self._pool.job.interrupt()

    def save(self) -> None:
        """Save the state if the end is near and a cell has run since the last save. Call this while no cell runs."""
        if not self.unsaved:
            return
        pool = self._pool
        ending = pool.launcher.ending()
        if not ending or not ending.imminent or pool.dead(pool.processes):
            return
        self._has_stepped_in = True
        self.unsaved = False
        if not self._folder:
            parent = "." if os.access(".", os.W_OK) else os.path.expanduser("~")
            self._folder = os.path.abspath(os.path.join(parent, f"saved-from-{ending.name}"))
        pool.job.forget_interrupts()
        try:
            notes = self._save(self._folder)
        except (Died, RuntimeError, Explained, BadOption, KeyboardInterrupt) as error:
            _log.debug("The state could not be saved before the nodes went.", exc_info=True)
            cause = "the nodes went too soon" if isinstance(error, Died) else text.summary(error)
            self.advice = self.advice or f"The ranks' state could not be saved ({cause})."
        else:
            line = f"To go on from there, run `%distributed load {shlex.quote(self._folder)}`."
            self.advice = " ".join([f"The ranks' state was saved at {time.strftime('%H:%M:%S')}.", *notes, line])
