"""Takes a named world over from whoever was in charge of it, also in the middle of a cell."""

import logging
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._base import sources, text
from .._base.errors import RankError
from .._environment import option_checks
from .._faults.repair import STEP_TIMEOUT
from .._launch.named import wire
from .._launch.named.link import HostLink, this_process
from .._output import tables, views
from .._pool.pool import Pending
from .._protocol import messages as m
from .._protocol import pauses
from .._protocol.safe_points import WantPause
from .._serialize import global_names
from .._snapshots import restoring
from .._variables.ledger import Origin
from .._variables.notebook_objects import Namespace
from . import background, handover, requests, retrying, shared
from .cell_runner import CellRunner
from .handover import Handover, RunUnderWay, Takeover
from .requests import CellRequest, Code, Outcome
from .session import FinishedRun, Session
from .waiting import Backlog

_log = logging.getLogger(__name__)
Finish = Callable[[CellRequest, Callable[[], FinishedRun]], Any]


class Attached(NamedTuple):
    session: Session
    lines: list[str]
    running: Future[Any] | None  # for the cell that was running


def attach_notebook(name: str, finish: Finish | None = None) -> Session:
    """Make a named world the current one of this notebook or script."""
    session = shared.named(option_checks.world_name(name))
    if session is None:
        session = attach(name, this_process(), finish=finish, announce=tables.say).session
    else:
        tables.say([f"Attached already to {session.describe()}."])
    shared.switch_to(session)
    return session


def attach(
    name: str,
    who: str,
    *,
    role: wire.Role = wire.Role.NOTEBOOK,
    finish: Finish | None = None,
    settings: views.Settings | None = None,
    announce: Callable[[list[str]], object] = lambda lines: None,
) -> Attached:
    """`who` is what the client that gives way is told. `announce` gets the lines before the cell's view appears.

    A cell that is running becomes a background cell, and `finish` is as for that. Without it, nothing is fetched.
    """
    link, attachment = HostLink.attach(name, who, role)
    earlier: Handover = pickle.loads(attachment.handover)
    session = Session(earlier.options, earlier.startup.asked, Takeover(link, attachment, earlier))
    session.history.note_attach(name)
    namespace = Namespace.capture()
    lines = [f"Attached to {session.describe()}.", *_shadowed(earlier, namespace)]
    takeover = _Adoption(attachment, earlier, namespace, follows_this_process=role is wire.Role.NOTEBOOK)
    running = earlier.running
    if running is None:
        announce(lines)
        _show_last_cell(session, attachment.view, takeover.of_idle_world, settings)
        return Attached(session, lines, None)

    lines.append(f"{running.request.label} is running, and goes on as a background cell.")
    announce(lines)
    request = _as_adopted(running.request, namespace, fetches=finish is not None)
    backlog = None
    if attachment.view:
        backlog = Backlog(attachment.view.backlog, is_known=False)
    future = background.submit(
        session,
        request,
        partial(finish, request) if finish else lambda run: run(),
        settings,
        cell=role is wire.Role.NOTEBOOK,
        backlog=backlog,
        run=partial(takeover.of_running_cell, running),
    )
    return Attached(session, lines, future)


def _show_last_cell(
    session: Session, view: wire.KeptView | None, adopt: Callable[[CellRunner], None], settings: views.Settings | None
) -> None:
    """Take an idle world over, in a view that shows how its last cell went."""

    def work(runner: CellRunner) -> None:
        if view is not None:
            runner.pool.job.note(
                f"{view.label} ended with {view.error}" if view.error else f"{view.label} has finished."
            )
        adopt(runner)
        if view is not None and runner.cut_short is not None and runner.cut_short.label == view.label:
            session.keep_view(runner)

    backlog = None if view is None else Backlog(view.backlog, is_known=False)
    session.attend(session.watch(work, settings, (), backlog=backlog))


def _shadowed(earlier: Handover, namespace: Namespace) -> list[str]:
    names = set()
    for slots in earlier.slots:
        for name in slots.keys() & namespace.values.keys():
            slot = slots[name]
            if slot.inert or slot.deleted:
                continue
            if slot.origin is Origin.OWN and slot.since != handover.FOLLOWS_NOTEBOOK:
                names.add(name)
    if not (shadowed := restoring.public(names)):
        return []
    return [f"The ranks keep their own {text.names(shadowed)}. To send this notebook's, use --push."]


def _as_adopted(request: CellRequest, namespace: Namespace, *, fetches: bool) -> CellRequest:
    """A retry of this request takes nothing from the new notebook, since the snapshots have all that it reads."""
    task = request.task
    if isinstance(task, Code):
        task = replace(task, cell=global_names.Cell(stores=task.cell.stores))
    transfers = replace(request.transfers, push=())
    if not fetches:
        transfers = requests.Transfers()
    return replace(request, task=task, namespace=namespace, transfers=transfers, remember=False)


class _Adoption:
    """The first work on the world's thread, which has a `CellRunner` made from the handover."""

    def __init__(
        self, attachment: wire.Attachment, earlier: Handover, namespace: Namespace, *, follows_this_process: bool
    ) -> None:
        self._attachment = attachment
        self._earlier = earlier
        self._namespace = namespace
        self._follows_this_process = follows_this_process

    def of_idle_world(self, runner: CellRunner) -> None:
        try:
            runner.journal.go_on_with(None, is_settled=self._attachment.is_settled)
            self._enter_variables(runner)
            if not self._attachment.is_settled:
                request = CellRequest(requests.NO_CODE, tuple(runner.pool.processes), self._namespace)
                runner.pool.job.note(str(self._start_repair_over(runner, request)))
        finally:
            self._conclude(runner)

    def of_running_cell(self, running: RunUnderWay, runner: CellRunner, request: CellRequest) -> Outcome:
        runner.journal.go_on_with(running, is_settled=self._attachment.is_settled)
        runner.pool.job.begun.set()
        if isinstance(request.task, Code):
            sources.remember(sources.cell_filename(running.step.serial), request.label, request.task.python)
        try:
            self._enter_variables(runner)
            return retrying.Attempts(runner, request).make(partial(self._follow, runner, request, running))
        finally:
            self._conclude(runner)

    def _follow(self, runner: CellRunner, request: CellRequest, running: RunUnderWay) -> Outcome:
        if not self._attachment.is_settled:
            raise self._start_repair_over(runner, request)
        if not request.course.cell:  # It is a map or the like, which cannot go on without its notebook.
            runner.pool.job.interrupt()
        timeout = request.flags.timeout
        if timeout is not None:
            left = max(0.001, running.began + timeout - time.monotonic())
            request = replace(request, flags=replace(request.flags, timeout=left))
        return runner.take_over(request, running, self._sent_runs(runner, running))

    def _sent_runs(self, runner: CellRunner, running: RunUnderWay) -> dict[int, Pending[Any]]:
        """The process in charge may have died while it sent the cell, so that only some ranks have it."""
        sent = {}
        for rank, run in self._attachment.runs.items():
            if run.serial == running.step.serial:
                sent[rank] = runner.pool.expect(rank, run.number, run.reply)
        return sent

    def _enter_variables(self, runner: CellRunner) -> None:
        ledger = runner.ledger
        runner.repairer.apart = self._earlier.is_apart
        runner.inherited_setups = self._earlier.setups
        runner.note_cut_short(self._earlier.cut_short)
        runner.steered = self._earlier.steered
        runner.autosaver.history = self._earlier.saves
        runner.autosaver.note_unsaved()
        states = [state for point in runner.snapshotter.timeline.all_points() for state in point.ranks.values()]
        for name in {name for state in states for name in state.slots}:
            ledger.follow_name(name, self._namespace)
        for rank, slots in enumerate(self._earlier.slots):
            for name, slot in slots.items():
                ledger.restore_slot(rank, name, slot, self._namespace)
            for number in self._earlier.setups_run[rank]:
                ledger.note_setup(rank, number)
        for rank in runner.pool.alive():
            runner.pool.tell(rank, pauses.Expect(False))
            runner.pool.tell(rank, WantPause(0))

    def _start_repair_over(self, runner: CellRunner, request: CellRequest) -> BaseException:
        """Nobody knows how far the repair or the restore had got, so only a snapshot can be trusted."""
        _log.debug("The world was left unsettled.")
        if runner.snapshotter.timeline.last.ranks and runner.snapshotter.stores:
            runner.pool.kill_all("because the process in charge died in the middle of a repair", STEP_TIMEOUT)
        elif not runner.pool.dead():
            runner.repairer.apart = True  # The next cell makes the process groups again.
            return RankError("the process in charge died in the middle of a repair, and there was no snapshot.")
        return runner.recovery.after_death_outside_cell(request, "All ranks were replaced.")

    def _conclude(self, runner: CellRunner) -> None:
        """With no cell running, the ranks can forget the tokens of the notebook that has gone."""
        for rank in runner.pool.alive():
            runner.pool.tell(rank, m.Disown())
        timeline = runner.snapshotter.timeline
        timeline.points = list(map(handover.as_ranks_own, timeline.points))
        if self._follows_this_process:
            runner.startup.inherited = None
