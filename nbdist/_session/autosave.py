"""Keeps the ranks' work from being lost with the kernel: in the autosave folder, or else in a leftover."""

import logging
import math
import os
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .._base import debug_log, text
from .._base.errors import BadOption, Explained
from .._pool.pool import Died, Pool
from .._pool.startup import Startup
from .._snapshots import folder as folders
from .._snapshots import leftovers, restoring
from .._snapshots.points import Point
from .._snapshots.saving import Saving
from .._snapshots.snapshotter import Snapshotter
from .._variables.ledger import Origin

_log = logging.getLogger(__name__)
_IDLE = 2.0  # seconds without a cell, after which a large state is saved
_KEEP_AFTER = 300.0  # the seconds of unsaved work from which a world without an autosave leaves its last snapshot


@dataclass
class SaveHistory:
    """What has been saved of these ranks."""

    own_folders: set[str] = field(default_factory=set)  # those that they were saved to, or loaded from
    spare_folders: dict[str, str] = field(default_factory=dict)  # used in place of one that holds another's state
    files: folders.KnownFiles = field(default_factory=dict)
    saved_at: float = field(default_factory=time.monotonic)
    base_of: int = 0  # the cell that can be resumed, or run again, from the autosave
    has_progress: bool = False  # The autosave is from a safe point after some of that cell's iterations.


class Autosaver:
    def __init__(self, pool: Pool, startup: Startup, snapshotter: Snapshotter, begin_saving: Callable[[], Saving]):
        self._pool = pool
        self._startup = startup
        self._snapshotter = snapshotter
        self._begin_saving = begin_saving
        self.history = SaveHistory()
        self.gives_way = False  # A save is under way that a cell may cut short.
        self._saved_changes = 0  # the snapshotter's count at the last autosave
        self._saved_work = 0.0  # its seconds of work at the last save of any kind
        self._announced: Point | None = None
        self._idle_since = 0.0
        self._trouble = ""

    # The folder

    def folder(self) -> str | None:
        """Return where to save. Run All in a new kernel must not replace last night's training with a new model."""
        wanted = self._startup.options.autosave
        history = self.history
        if wanted is None or wanted in history.own_folders:
            return wanted
        if wanted not in history.spare_folders:
            if not folders.holds_state(wanted):
                return wanted
            history.spare_folders[wanted] = folders.free_name(wanted)
            self._pool.job.note(
                f"{wanted} holds an earlier save, which stays as it is. Until you load that, these ranks are saved to "
                f"{history.spare_folders[wanted]}. To go on from it, run `%distributed load {shlex.quote(wanted)}`."
            )
        return history.spare_folders[wanted]

    def note_saved(self, folder: str) -> None:
        """The folder holds the ranks' present state, since they were saved to it or loaded from it."""
        self.history.own_folders.add(folder)
        self._saved_work = self._snapshotter.worked
        if folder == self.folder():
            self._saved_changes = self._snapshotter.changes
            self.history.saved_at = time.monotonic()
            self.history.base_of = 0
            self.history.has_progress = False
        if not self.is_behind:
            self.withdraw()

    def note_unsaved(self) -> None:
        """The ranks hold work of unknown length that may be saved nowhere."""
        self._saved_changes = -1
        self._saved_work = -math.inf

    # When to save

    @property
    def is_behind(self) -> bool:
        return self._startup.options.autosave is not None and self._saved_changes != self._snapshotter.changes

    @property
    def is_overdue(self) -> bool:
        options = self._startup.options
        return options.autosave is not None and time.monotonic() - self.history.saved_at >= options.autosave_every

    def after_cell(self) -> None:
        """A small state is saved before the cell returns. A large one waits for a pause, or for its period to end."""
        self._idle_since = time.monotonic()
        if not self._should_save():
            return
        self._snapshotter.settle()
        if self.is_overdue or (self._snapshotter.is_current and not self._snapshotter.is_large):
            self.catch_up()

    def when_idle(self) -> float | None:
        """Call this while no cell runs. Return the seconds after which to call again, if that is needed."""
        if not self._should_save():
            return None
        left = self._idle_since + _IDLE - time.monotonic()
        if left > 0 or self._snapshotter.is_under_way:
            return max(left, 0.1)
        self.gives_way = not self.is_overdue
        try:
            self.catch_up()
        finally:
            self.gives_way = False
            self._idle_since = time.monotonic()
            self._pool.job.forget_interrupts()
        return _IDLE

    def _should_save(self) -> bool:
        if not self.is_behind or self._pool.dead(self._pool.processes):
            return False
        return self.safe_point_behind() is None

    def folder_for_present(self) -> str | None:
        """Return the autosave folder, unless the present state must not take the place of what that has."""
        return self.folder() if self.safe_point_behind() is None else None

    def safe_point_behind(self) -> Point | None:
        """If the last cell was cut short in mid-iteration, its safe point is worth more than the present state."""
        snapshotter = self._snapshotter
        running = snapshotter.running
        cell = snapshotter.cut_short if running is None else running.identity
        point = snapshotter.timeline.base_of(cell)
        if point is None or point.automatic is None or snapshotter.timeline.steps_after(cell):
            return None
        if running is None and snapshotter.has_position:
            return None
        position = point.automatic.position
        return point if position is not None and position.iterations else None

    def catch_up(self) -> None:
        """Save between cells, if the folder lacks anything."""
        if self._should_save():
            self._snapshotter.give_up()
            self.save()

    def save(self) -> bool:
        """Return whether that worked. A failure is only a note, since the training matters more."""
        folder = self.folder()
        assert folder is not None
        try:
            saving = self._begin_saving()
            if not saving.has_variables:
                self._saved_changes = self._snapshotter.changes
                return False
            self.write(folder, saving)
        except (Died, KeyboardInterrupt):
            _log.debug("The autosave was cut short.")
            return False
        except (Explained, BadOption, RuntimeError) as error:
            _log.debug("The autosave failed.", exc_info=True)
            self._fall_short(error)
            return False
        self._trouble = ""
        return True

    def write(self, folder: str, saving: Saving | None = None) -> list[str]:
        """Bring a folder up to date with the present state. Return notes on what that leaves out."""
        if saving is None:
            self._snapshotter.give_up()
            saving = self._begin_saving()
        saving.check_replacing(folder)
        notes = saving.write(folder, self.history.files)
        self.note_saved(folder)
        return notes

    def _fall_short(self, error: Exception) -> None:
        """The next try comes after the next cell or period."""
        self.history.saved_at = time.monotonic()
        self._saved_changes = self._snapshotter.changes
        trouble = text.shorten(str(error), 600)
        if trouble != self._trouble:
            self._trouble = trouble
            self._pool.job.note(f"The autosave failed: {trouble}")

    def finish(self, *, is_exit: bool) -> None:
        """Call this before the ranks are ended. Only if the kernel is going as well is a leftover wanted."""
        with debug_log.ignoring_errors("the last autosave"):
            self._snapshotter.give_up()
            if not self._pool.occupied():
                self.catch_up()
            self.announce_last_snapshot()
            if not is_exit and self._announced is not None and self.is_behind:
                leftovers.keep(self._pool.launcher.folder)
        if not is_exit:
            self.withdraw()

    # When the kernel goes

    def announce_last_snapshot(self) -> None:
        """Tell the supervisor which snapshot to keep if the kernel goes. Call this when the timeline has changed."""
        launcher = self._pool.launcher
        point = self._point_to_keep()
        if launcher.remote or point is self._announced:
            return
        self.withdraw()
        if point is not None:
            with debug_log.ignoring_errors("announcing the last snapshot"):
                store = self._snapshotter.stores[point.ranks[0].store]
                leftovers.announce(launcher.folder, point, store, self.folder())
                self._announced = point

    def _point_to_keep(self) -> Point | None:
        unsaved = self._snapshotter.worked - self._saved_work
        if not self.is_behind and unsaved <= float(os.environ.get("NBDIST_KEEP_AFTER", _KEEP_AFTER)):
            return None
        whole = (point for point in reversed(self._snapshotter.timeline.points) if _is_whole(point))
        point = self.safe_point_behind() or next(whole, None)
        if point is None or point.taken_at < self.history.saved_at:
            return None
        return point

    @property
    def has_announced(self) -> bool:
        return self._announced is not None

    def withdraw(self) -> None:
        self._announced = None
        leftovers.withdraw(self._pool.launcher.folder)


def _is_whole(point: Point) -> bool:
    """Whether it has variables, and no rank had lost any of them."""
    lost = set()
    for state in point.ranks.values():
        for name, slot in state.slots.items():
            if slot.origin is Origin.LOST and not slot.resized:
                lost.add(name)
    has_variables = any(restoring.public(state.records) for state in point.ranks.values())
    return has_variables and not restoring.public(lost)
