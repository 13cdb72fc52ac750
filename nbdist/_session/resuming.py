"""Goes on with a cell that was cut short, as `resume` asks. `retrying` does the same by itself.

| The ranks have                                        | What happens                                  |
| ----------------------------------------------------- | --------------------------------------------- |
| a position, after a clean stop or a load              | the cell goes on from there, with what it has |
| none, but the cell has a safe point                   | all go back to that, and it goes on           |
| neither, and the cell ran only for a moment           | all go back to before it, and it runs again   |
| lost variables, and a snapshot from between two steps | all go back to that, and nothing runs         |
"""

import logging
import time
from dataclasses import replace
from typing import NamedTuple

from .._base import errors, text
from .._base.errors import BadOption, Deadlock, RankError, TransferError
from .._protocol.course import PositionSummary
from .._protocol.safe_points import POSITION, FindPosition, FoundPosition
from .._resuming import loops
from .._serialize import global_names
from .._snapshots import restoring, undo
from .._snapshots.points import Point, Step, listed
from .._variables.notebook_objects import Namespace
from . import requests, state
from .cell_runner import CellRunner
from .protection import unstored_parts
from .recovery import MOST_WORK_LOST
from .requests import CellRequest, Code, Transfers

_log = logging.getLogger(__name__)
_GENERATOR = "a generator"


class Resumption(NamedTuple):
    request: CellRequest | None  # None if nothing is to run
    lines: list[str]


def note_failure(runner: CellRunner, request: CellRequest, error: RankError | KeyboardInterrupt) -> None:
    """If `resume` can do something for the cell that has failed, remember the cell, and end its error with that."""
    if not isinstance(request.task, Code) or not request.course.cell or not runner.recovery.is_usable:
        return
    if request.is_tool or not request.is_undoable:
        return
    advice = _advice(runner, request, is_own_error=type(error) in (RankError, Deadlock))
    if advice is None:
        return
    runner.note_cut_short(request)
    if advice:
        errors.add_line(error, f"{advice}, run `%distributed resume`.")


def _advice(runner: CellRunner, request: CellRequest, *, is_own_error: bool) -> str | None:
    """Return the start of that sentence. It is empty if `resume` would only explain why it cannot go on."""
    assert isinstance(request.task, Code)
    if runner.stopped_at is not None:
        return f"To go on from {runner.stopped_at.where}"
    timeline = runner.snapshotter.timeline
    cell = request.course.cell
    if not timeline.steps_of_cell(cell):
        return None
    point = timeline.base_of(cell) if loops.has_any(request.task.python) else None
    if point is not None and point.automatic is not None and point.automatic.position is not None:
        return f"To go back to {point.automatic.position.where}, and go on"
    if point is not None and request.course.resumes:
        return "To go back to where it was last resumed, and go on"
    if point is not None and not is_own_error and seconds_after(runner, point) <= MOST_WORK_LOST:
        return "To run it again from the state before it"
    automatic = timeline.automatic_points(cell)
    if automatic and _has_lost_variables(runner):
        return f"To take all ranks back to {automatic[0]}"
    return None if is_own_error else ""


def _has_lost_variables(runner: CellRunner) -> bool:
    return bool(restoring.public(name for rank in runner.pool.processes for name in runner.ledger.lost_names(rank)))


def prepare(runner: CellRunner, namespace: Namespace) -> Resumption:
    """Bring the ranks to where the cell goes on. Raises BadOption if there is no such place."""
    return state.on_all_ranks(runner, namespace, lambda: _prepare(runner, namespace))


def _prepare(runner: CellRunner, namespace: Namespace) -> Resumption:
    snapshotter = runner.snapshotter
    if not snapshotter.is_off:
        snapshotter.finish()  # This shows which of the later cells only looked.
    position = find_position(runner).summary
    cut_short = runner.cut_short
    if cut_short is not None and snapshotter.timeline.steps_of_cell(cut_short.course.cell):
        has_its_position = position is not None and position.course.cell == cut_short.course.cell
        if not has_its_position:
            return _go_back_for(runner, _next_run(cut_short, namespace))
    if position is None:
        raise BadOption("no cell was cut short in a loop, so there is nothing to resume")
    if position.course.world_size != runner.startup.placement.size:
        size = position.course.world_size
        raise BadOption(
            f"{position.label} ran on {size} ranks, and goes on only on as many: %distributed resize {size}"
        )

    course = position.course
    code = Code(position.python, position.label, global_names.of_cell(position.python), display=True)
    request = CellRequest(code, course.ranks, namespace, course=course, is_remainder=True)
    if cut_short is not None and cut_short.course.cell == course.cell:
        request = _next_run(cut_short, namespace)
    lines = [f"Resuming {position.label} from {position.where}."]
    later = snapshotter.timeline.steps_after(course.cell)
    if later:
        lines.append(f"It goes on with what {listed(later)} changed.")
    if later or not snapshotter.timeline.steps_of_cell(course.cell):
        request = replace(request, is_remainder=True, earlier_runs=())
    return Resumption(from_where_ranks_are(runner, request), lines)


def _next_run(request: CellRequest, namespace: Namespace) -> CellRequest:
    """The timeout is dropped, since it has often been what stopped the cell."""
    earlier_runs = () if request.is_remainder else (*request.earlier_runs, request.time)
    flags = replace(request.flags, timeout=None)
    return replace(request, namespace=namespace, flags=flags, time=time.monotonic(), earlier_runs=earlier_runs)


def _go_back_for(runner: CellRunner, request: CellRequest) -> Resumption:
    timeline = runner.snapshotter.timeline
    cell = request.course.cell
    point = timeline.base_of(cell)
    obstacle = "it has no safe point" if point is None else why_not_exact(runner, point, cell)
    is_start = point is not None and point.automatic is None and POSITION not in point.ranks[request.ranks[0]].records
    if point is not None and is_start and seconds_after(runner, point) > MOST_WORK_LOST:
        obstacle = "it has no safe point"
    assert isinstance(request.task, Code)
    if not loops.has_any(request.task.python):
        obstacle = "its loop is inside a function or a `with`"
    if obstacle:
        point = _point_for_repair(runner, request, obstacle)
    assert point is not None

    if later := timeline.steps_after(cell):
        raise BadOption(
            f"{request.label} would go back to {point}, and {listed(later)} has changed the ranks since. Nothing was "
            f"changed. To take that back, and then resume, first run %distributed undo {len(later)}"
        )
    is_secured = runner.snapshotter.secure()
    lines = go_back(runner, point, request.namespace, is_secured=is_secured)
    if obstacle:
        runner.note_cut_short(None)
        heading = f"The ranks are back at {point}. The cell cannot go on by itself, since {obstacle}."
        return Resumption(None, [heading, *lines, "To train on from these weights, run its loop again."])
    position = find_position(runner).summary
    heading = f"Running {request.label} again, from the state before it."
    if position is not None and position.course.cell == cell:
        heading = f"Resuming {position.label} from {position.where}."
    return Resumption(from_where_ranks_are(runner, request), [heading, *lines])


def _point_for_repair(runner: CellRunner, request: CellRequest, obstacle: str) -> Point:
    """A cell that cannot be resumed may still have a snapshot that brings back what a crash has cost."""
    points = runner.snapshotter.timeline.automatic_points(request.course.cell)
    if points and _has_lost_variables(runner):
        return points[0]
    raise BadOption(
        f"{request.label} cannot be resumed, since {obstacle}. Nothing was changed. To train on from the present "
        "state, run its loop again"
    )


def why_not_exact(runner: CellRunner, point: Point, cell: int) -> str:
    """A generator cannot be taken back. So if one that the cell uses has moved on since the point, say so."""
    steps = runner.snapshotter.timeline.steps_of_cell(cell)
    if point.automatic is None or not steps:
        return ""
    generators = {path: why for path, why in unstored_parts(point, steps[-1]).items() if why == _GENERATOR}
    if not generators:
        return ""
    for rank, now in restoring.survey(runner.pool, runner.ledger, runner.pool.alive()).items():
        for name, record in point.ranks[rank].records.items():
            has_moved = name not in now.records or now.records[name].progress != record.progress
            if has_moved and not generators.keys().isdisjoint(record.unstored):
                return f"{restoring.described(generators)} cannot go back to its place"
    return ""


def seconds_after(runner: CellRunner, point: Point) -> float:
    points = runner.snapshotter.timeline.points
    at = next(index for index, other in enumerate(points) if other is point)
    steps: list[Step] = [step for later in points[at:] for step in later.steps]
    return sum(step.seconds for step in steps)


def go_back(runner: CellRunner, point: Point, namespace: Namespace, *, is_secured: bool) -> list[str]:
    """Take all ranks back to the point. Return what to tell the user."""
    _log.debug("Going back to a point, to go on from there.")
    snapshotter = runner.snapshotter
    guard = undo.all_or_nothing(runner.pool, runner.ledger, snapshotter, namespace, "resume", is_secured=is_secured)
    with state.restoring(runner), guard:
        lines = undo.go_to(runner.pool, runner.ledger, snapshotter, point, namespace)
    snapshotter.timeline.go_back(point, can_redo=False)
    snapshotter.note_change()
    return lines


def find_position(runner: CellRunner) -> FoundPosition:
    """Return the position that the ranks hold, if all that ran its cell hold the same one."""
    answers = runner.pool.ask_all(dict.fromkeys(runner.pool.alive(), FindPosition()))
    summaries = {rank: answer.summary for rank, answer in answers.items() if answer.summary is not None}
    for summary in summaries.values():
        alike = {rank for rank, other in summaries.items() if other.stamp == summary.stamp}
        if alike >= answers.keys() & summary.course.ranks:
            return FoundPosition(summary, any(answers[rank].needs_replay for rank in alike))
    return FoundPosition(None)


def from_where_ranks_are(runner: CellRunner, request: CellRequest) -> CellRequest:
    """Return the request that goes on from the ranks' position, or from the cell's start if they hold none of its."""
    summary, needs_replay = find_position(runner)
    if summary is None or summary.course.cell != request.course.cell:
        return replace(request, course=request.course._replace(resumes=False))
    assert isinstance(request.task, Code)
    cell = request.task.cell
    # What the cell has assigned so far is the ranks' own, whatever the notebook has under those names.
    reading = global_names.Cell(cell.reads, frozenset(), frozenset(), cell.attributes)
    transfers = replace(request.transfers, push=(), leave=tuple(cell.stores))
    if needs_replay:
        _replay_generators(runner, request, reading, summary)
    return replace(request, transfers=transfers, course=request.course._replace(resumes=True))


def _replay_generators(
    runner: CellRunner, request: CellRequest, reading: global_names.Cell, position: PositionSummary
) -> None:
    """A generator may change variables as it runs, such as a count of tokens. So all are put back afterwards."""
    assert isinstance(request.task, Code)
    namespace = request.namespace
    snapshotter = runner.snapshotter
    code = replace(requests.tool(f"{loops.LOOPS}.replay()", "resume"), cell=reading)
    transfers = Transfers(leave=tuple(request.task.cell.stores))
    replay = CellRequest(code, request.ranks, namespace, transfers=transfers, is_internal=True)
    runner.execute(replace(replay, task=replace(code, python="")))  # The snapshot must have the notebook's values.
    if not snapshotter.secure():
        raise TransferError(f"{position.label} cannot be resumed without a snapshot. {snapshotter.trouble}")
    point = snapshotter.timeline.last
    runner.pool.job.note(f"The generator of {position.label} is run again to its place.")
    try:
        runner.execute(replay)
    except RankError as error:
        if type(error) is not RankError:
            raise
        go_back(runner, point, namespace, is_secured=False)
        cause = text.shorten(str(error).partition("\n")[0], 400)
        raise RankError(
            f"{position.label} cannot be resumed: {cause}. The ranks hold the state from {position.where}. To train "
            "on from these weights, run its loop again.",
            error.rank,
        ) from None
    go_back(runner, point, namespace, is_secured=False)
