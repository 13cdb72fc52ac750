"""Brings the autosave forward when the ranks' nodes are about to be taken away."""

import logging
import os
import shlex
import time

from .._base import text
from .._base.errors import BadOption, Explained
from .._pool.pool import Died, Pool
from .._snapshots import folder as folders
from .autosave import Autosaver

_log = logging.getLogger(__name__)


def spare_folder(name: str) -> str:
    """Return a path for a save that the user has named no folder for."""
    parent = "." if os.access(".", os.W_OK) else os.path.expanduser("~")
    return folders.free_name(os.path.abspath(os.path.join(parent, name)))


class Rescue:
    def __init__(self, pool: Pool, autosaver: Autosaver) -> None:
        self._pool = pool
        self._autosaver = autosaver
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
        self._folder = self._folder or spare_folder(f"saved-from-{ending.name}")
        folder = self._autosaver.folder_for_present() or self._folder
        pool.job.forget_interrupts()
        try:
            notes = self._autosaver.write(folder)
        except (Died, RuntimeError, Explained, BadOption, KeyboardInterrupt) as error:
            _log.debug("The state could not be saved before the nodes went.", exc_info=True)
            cause = "the nodes went too soon" if isinstance(error, Died) else text.summary(error)
            self.advice = self.advice or f"The ranks' state could not be saved ({cause})."
        else:
            line = f"To go on from there, run `%distributed load {shlex.quote(folder)}`."
            self.advice = " ".join([f"The ranks' state was saved at {time.strftime('%H:%M:%S')}.", *notes, line])
