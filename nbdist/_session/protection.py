"""What is done when a running cell pauses: a snapshot, an autosave, and the saves that the user has asked for."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

from .._collectives.groups import Groups
from .._pool.pool import Pool
from .._protocol.course import Course, PositionSummary
from .._protocol.safe_points import POSITION
from .._resuming import loops
from .._resuming.safe_points import Pause, SafePoints
from .._snapshots import restoring
from .._snapshots.points import Automatic, Point, Step
from .._snapshots.snapshotter import Snapshotter
from .autosave import Autosaver
from .requests import CellRequest, Code

_log = logging.getLogger(__name__)
PauseWork = tuple[Callable[[str], Any], Future[Any]]  # The function gets words that say where the cell has paused.


class Protection:
    def __init__(
        self, pool: Pool, groups: Groups, snapshotter: Snapshotter, autosaver: Autosaver, asked: deque[PauseWork]
    ) -> None:
        """Any thread may append to `asked`."""
        self._pool = pool
        self._snapshotter = snapshotter
        self._autosaver = autosaver
        self._asked = asked
        self._safe_points = SafePoints(pool, groups, self)
        self._retries = 0
        self._awaits_safe_point = False  # The autosave is due, and nothing else will do for it.

    def begin_cell(self, request: CellRequest, *, is_under_way: bool = False) -> Course:
        """Return what the ranks must know. Only the user's own cells and calls are paused."""
        course = request.course
        self._retries = course.retries
        self._awaits_safe_point = False
        if not course.cell or request.is_tool or not request.is_undoable:
            return course
        has_loops = isinstance(request.task, Code) and loops.has_any(request.task.python)
        # The first snapshot shows whether the cell could be retried exactly.
        is_first_try = not course.resumes and not is_under_way
        at_once = has_loops and bool(course.retries) and is_first_try
        first_pause = self._safe_points.begin_cell(request.ranks, at_once=at_once)
        return course._replace(ranks=request.ranks, has_safe_points=has_loops, first_pause=first_pause)

    def advance(self) -> None:
        self._safe_points.advance()

    def suspended(self) -> AbstractContextManager[None]:
        """Use this while the cell is set aside."""
        return self._safe_points.suspended()

    def insist(self) -> None:
        """Have a snapshot taken at the cell's next safe point, whatever that costs."""
        self._safe_points.insist()

    def end_cell(self) -> None:
        self._safe_points.end_cell()

    # What `SafePoints` asks

    def wants_snapshots(self) -> bool:
        return not self._snapshotter.is_off

    def is_urgent(self) -> bool:
        while self._asked and self._asked[0][1].cancelled():
            self._asked.popleft()
        return bool(self._asked) or (self._autosaver.is_overdue and not self._awaits_safe_point)

    def use(self, pause: Pause) -> float:
        running = self._snapshotter.running
        assert running is not None
        is_exact = pause.position is not None and pause.position.is_exact
        needed = 0.0
        if not self._snapshotter.is_off:
            # Without a safe point, a retry needs the point from before the cell.
            spares_points = bool(self._retries) and not is_exact
            automatic = Automatic(pause.where, pause.position if is_exact else None)
            needed = self._snapshotter.take_in_pause(automatic, pause.allowance, spares_points=spares_points)
        if pause.position is not None:
            self._warn(pause.position, running)
        if self._autosaver.is_overdue and not self._pool.job.interrupts:
            self._autosave(pause, running, is_exact)
        while self._asked and not self._pool.job.interrupts:
            _serve(*self._asked.popleft(), pause.where)
        return needed

    def _autosave(self, pause: Pause, running: Step, is_exact: bool) -> None:
        """A save from which `resume` can go on is not replaced by one from which it cannot."""
        history = self._autosaver.history
        has_resumable_save = history.base_of == running.identity and history.has_progress
        if has_resumable_save and pause.is_in_loop and not is_exact:
            self._awaits_safe_point = True
            return
        self._awaits_safe_point = False
        if self._autosaver.save() and pause.position is not None and is_exact:
            history.base_of = running.identity
            history.has_progress = bool(pause.position.iterations)

    def _warn(self, position: PositionSummary, running: Step) -> None:
        """Say now, and not after the crash, what would keep the cell from going on exactly."""
        is_relied_on = bool(self._retries) or self._autosaver.folder() is not None
        if not is_relied_on and (position.is_exact or not position.has_trained):
            return
        notes = list(position.doubts)
        last = self._snapshotter.timeline.last
        if position.is_exact and (parts := restoring.described(unstored_parts(last, running))):
            notes.append(
                f"This cell may not resume exactly after a crash, since it uses {parts}, which cannot be stored."
            )
        if self._retries and not position.is_exact:
            notes.append("A retry runs it again from its start.")
        if notes:
            self._pool.job.note(" ".join(notes))


def unstored_parts(point: Point, step: Step) -> dict[str, str]:
    """Return the parts that the step can reach and that the point lacks, by path and with the reasons."""
    found: dict[str, str] = {}
    for records in point.records().values():
        reached = records.keys() & {POSITION, *step.read, *step.bound}
        for name in restoring.with_needs(reached, records):
            found |= records[name].unstored
    return found


def _serve(work: Callable[[str], Any], future: Future[Any], where: str) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work(where))
    except (Exception, KeyboardInterrupt) as error:
        _log.debug("The work in a pause ended with %s.", type(error).__name__)
        future.set_exception(error)
