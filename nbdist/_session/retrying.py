"""Runs a user's request, and after a crash goes back and goes on, as often as `--retry` allows."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .._base import text
from .._base.errors import BadOption, RankCrashed, RankError
from .._resuming import loops
from .._snapshots import folder as folders
from .._snapshots import loading
from .._snapshots.points import Point
from . import resuming, state, steering
from .cell_runner import CellRunner, serials
from .requests import CellRequest, Code, Outcome
from .steered import Steered

_log = logging.getLogger(__name__)
_NODE_PATIENCE = 20.0  # seconds between two tries to get new nodes


class _NoWayBack(Exception):
    """Its argument says why there can be no retry."""


def run(runner: CellRunner, request: CellRequest) -> Outcome:
    if not request.course.cell:
        request = replace(request, course=request.course._replace(cell=next(serials)))
    return Attempts(runner, request).make(partial(_begin, runner, request))


def _begin(runner: CellRunner, request: CellRequest) -> Outcome:
    if request.course.retries:
        if runner.snapshotter.is_off:
            raise BadOption("a retry goes back to a snapshot, and those are off; add --snapshots auto")
        runner.with_ready_ranks(request, partial(_secure_start, runner, request))
    return runner.run(request)


def _secure_start(runner: CellRunner, request: CellRequest) -> None:
    """See that there is a state to go back to, and say now what a retry could not do."""
    job = runner.pool.job
    if runner.startup.options.outlives_notebook:
        runner.send_for(request)
    runner.snapshotter.finish()
    job.check()
    job.note(*runner.snapshotter.take_notes())
    if not runner.snapshotter.is_current:
        job.note("The state before this cell has no snapshot, so a crash may not be retried.")
    if isinstance(request.task, Code) and not loops.has_any(request.task.python):
        job.note(
            "This cell has no loop outside a function or a `with`, so it cannot be resumed. A retry runs it again from "
            "the state before it, with TORCHELASTIC_RESTART_COUNT raised."
        )

    autosaver = runner.autosaver
    autosaver.catch_up()
    if autosaver.folder() is not None and not autosaver.is_behind:
        autosaver.history.base_of = request.course.cell
    elif runner.pool.launcher.remote:
        job.note("A node takes its snapshots with it. To retry after the loss of one too, add --autosave DIR.")


class Attempts:
    """The runs of one request. After the loss of a node, they are on new ranks."""

    def __init__(self, runner: CellRunner, request: CellRequest) -> None:
        self._runner = runner
        self._job = runner.pool.job
        self._request = request
        self._folder: str | None = None  # the autosave, from when the ranks are given up until it has been loaded
        self._saved_at = 0.0

    def make(self, first: Callable[[], Outcome]) -> Outcome:
        """Return the outcome of the first run that succeeds. If none does, the error says how to go on."""
        cell = self._request.course.cell
        self._runner.snapshotter.in_progress = cell
        try:
            outcome = self._try_in_turn(first)
        except (RankError, KeyboardInterrupt) as error:
            resuming.note_failure(self._runner, self._request, error)
            raise
        finally:
            self._runner.snapshotter.in_progress = 0
        if self._runner.snapshotter.cut_short == cell:
            self._runner.note_cut_short(None)
        if self._runner.steered.cell == cell:
            self._runner.steered = Steered()
        return outcome

    def _try_in_turn(self, attempt: Callable[[], Outcome]) -> Outcome:
        last_crash = None
        while True:
            try:
                return attempt()
            except _NoWayBack as obstacle:
                assert last_crash is not None
                message = f"{last_crash}\nThere was no retry, since {obstacle}."
                raise RankCrashed(message, last_crash.rank, last_crash.errors) from None
            except RankCrashed as crash:
                course = self._request.course
                if not course.retries or self._job.interrupts:
                    raise
                course = course._replace(retries=course.retries - 1, restarts=course.restarts + 1)
                self._request = replace(self._request, course=course)
                last_crash = crash.with_traceback(None)
                attempt = partial(self._retry, last_crash)

    def _retry(self, crash: RankCrashed) -> Outcome:
        course = self._request.course
        _log.debug("Retry %s begins.", course.restarts)
        if self._folder is None and self._runner.recovery.is_usable and not self._has_lost_node():
            self._runner.journal.note_retry(self._request)
            where = self._runner.with_ready_ranks(self._request, self._go_back, takes_snapshot=False)
        else:
            where = self._start_over()

        headline = str(crash).partition("\n")[0]
        ordinal = f"Retry {course.restarts} of {course.restarts + course.retries}"
        self._job.note(f"{ordinal}, at {time.strftime('%H:%M:%S')}: {headline} {where}")
        runner = self._runner
        find = partial(resuming.from_where_ranks_are, runner, self._request)
        request = runner.with_ready_ranks(self._request, find, takes_snapshot=False)
        return runner.run(steering.for_retry(runner, request))

    def _has_lost_node(self) -> bool:
        pool = self._runner.pool
        return bool(pool.launcher.absent()) or any(process.loss for process in pool.processes.values())

    def _go_back(self) -> str:
        runner = self._runner
        if not runner.recovery.has_set_up_ranks:  # The healing was cut short, or an `--everywhere` cell failed.
            raise _NoWayBack("the new ranks could not be set up")
        point = self._point()
        lost = resuming.seconds_after(runner, point)
        where = str(point) if point.automatic else "the state before the cell"
        try:
            lines = resuming.go_back(runner, point, self._request.namespace, is_secured=False)
        except BadOption:  # A node has come back without its snapshots.
            return self._start_over()
        self._job.note(*lines)
        return f"All ranks went back to {where}, which cost {text.duration(lost)} of work."

    def _point(self) -> Point:
        timeline = self._runner.snapshotter.timeline
        cell = self._request.course.cell
        if any(step.identity != cell for step in self._runner.recovery.undone):
            raise _NoWayBack("the crash has undone earlier cells too")
        point = timeline.base_of(cell)
        if point is not None and resuming.why_not_exact(self._runner, point, cell):
            point = timeline.before(cell)
        if point is None and timeline.last.inside is None and not timeline.last.steps:  # The cell changed nothing.
            point = timeline.last
        if point is None:
            raise _NoWayBack("there is no snapshot that the cell can go on from")
        return point

    def _start_over(self) -> str:
        """The snapshots of a node go with it. So get new ranks, and load the autosave."""
        runner = self._runner
        if self._folder is None:
            autosaver = runner.autosaver
            if autosaver.history.base_of != self._request.course.cell:
                raise _NoWayBack("a node was lost, and no autosave has a state that the cell can go on from")
            self._folder = autosaver.folder()
            self._saved_at = autosaver.history.saved_at
        else:
            self._wait_for_nodes()
        assert self._folder is not None
        saved = folders.read(self._folder)
        assert isinstance(saved, folders.SavedState)

        self._runner = runner = runner.start_over()
        runner.snapshotter.in_progress = self._request.course.cell
        chosen = loading.LoadingVariables(self._folder, saved, runner.startup.placement.size)
        self._job.note(*state.load(runner, self._request.namespace, chosen, None))
        runner.autosaver.note_saved(self._folder)
        runner.autosaver.history.base_of = self._request.course.cell
        self._folder = None
        return f"New ranks loaded the autosave from {text.duration(time.monotonic() - self._saved_at)} ago."

    def _wait_for_nodes(self) -> None:
        deadline = time.monotonic() + _NODE_PATIENCE
        while time.monotonic() < deadline:
            self._job.check()
            time.sleep(0.1)
