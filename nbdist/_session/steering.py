"""Runs a cell in a pause of another, which is called the job here.

To the ledger, a pause divides the job in two. What it has written so far is entered as if it had ended, so that the
cell in the pause gets the notebook's values by the usual rules. That cell is also watched and recovered from as usual.

A retry may go back to before a change that such a cell made. So a snapshot follows the change at the next safe point,
and a run that comes to the same step again pauses there, and repeats the cell.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Protocol

from .._base import errors, text
from .._base.errors import BadOption, Explained, RankCrashed
from .._faults import error_messages
from .._faults.cell_record import CellRecord
from .._faults.watch import Watch
from .._pool.job import Job
from .._pool.pool import Died
from .._protocol import messages as m
from .._protocol import pauses, progress
from .._snapshots import restoring
from .._snapshots.points import RankState
from .._tools.export import LeftOut
from .._variables.notebook_objects import Namespace
from .._variables.sync import Sync
from . import collecting, tasks
from .cell_runner import CellRunner, serials
from .cell_variables import stores
from .pause_coordinator import PausedRanks
from .requests import CellRequest, Outcome
from .steered import Change, Steered

_log = logging.getLogger(__name__)
_NO_WRITES = m.Writes(bound={}, atoms=frozenset(), deleted=(), edits=m.Edits(frozenset(), complete=False))


class PauseUser(Protocol):
    """The world's thread."""

    def wants_pause(self) -> bool: ...

    def work_in_pause(self, pause: "PausedJob") -> None: ...

    def showing_in(self, job: Job) -> AbstractContextManager[None]: ...


def advance(runner: CellRunner, watch: Watch, user: PauseUser) -> None:
    """Call this between two polls of a running cell. It returns once the cell goes on."""
    assert runner.running is not None
    if not watch.is_calm or not runner.running.request.course.cell:
        runner.pauses.go_on()
        return
    paused = runner.pauses.advance(watch.running(), is_wanted=user.wants_pause())
    if paused is None:
        return
    job = PausedJob(runner, watch.record, paused)
    try:
        with watch.suspended(), job.set_aside():
            if paused.is_planned:
                job.repeat_change(user)
            else:
                user.work_in_pause(job)
    except Died:
        _log.debug("A rank died in a pause, which the job's watch will see.")
    runner.pauses.go_on()


class PausedJob:
    def __init__(self, runner: CellRunner, record: CellRecord, paused: PausedRanks) -> None:
        assert runner.running is not None
        self.runner = runner
        self.left_out: list[LeftOut] = []  # the changes, for `export`
        self._pool = runner.pool
        self._ledger = runner.ledger
        self._running = runner.running
        self._view = runner.pool.job
        self._record = record
        self._paused = paused

    @property
    def where(self) -> str:
        return f"while {self._running.request.label} runs, {self._paused.where}"

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Raises Died."""
        runner = self.runner
        pool = self._pool
        lives = {rank: pool.processes[rank].life for rank in self._paused.moments}
        in_flux = self._ledger.stale.in_flux
        self._running.has_paused = True
        with runner.protection.suspended():
            self._enter_writes_so_far()
            runner.is_in_pause = True
            try:
                yield
            finally:
                runner.is_in_pause = False
            self._ledger.stale.in_flux = in_flux
            self._ledger.trail.now = self._running.request.time
            replaced = [rank for rank, life in lives.items() if pool.processes[rank].life != life]
            for rank in replaced:  # A repair has started it, but it has never had the job.
                pool.kill(rank, "since it had died in a pause of this cell")
            pool.wait(lambda: pool.dead(replaced) == replaced)
            pool.ask({rank: pauses.TakeUp() for rank in lives if rank in pool.alive()})
            runner.journal.settle()

    def _enter_writes_so_far(self) -> None:
        pool = self._pool
        marker = next(serials)
        answers = pool.ask(dict.fromkeys(self._paused.moments, pauses.SetAside(marker)))
        writes = {rank: answer for rank, answer in answers.items() if isinstance(answer, m.Writes)}
        for rank in answers.keys() - writes.keys():
            pool.kill(rank, "after an internal error")

        def has_all_output() -> bool:
            return all(pool.processes[rank].has_shown_all(marker) for rank in writes)

        pool.wait(lambda: pool.dead() or has_all_output())
        for rank, finished in self._record.finished.items():
            writes[rank] = finished.writes
            finished.writes = _NO_WRITES
        self.runner.variables.enter_writes_so_far(self._running.request, self._running.sync, writes)
        self._running.note_writes(writes.values())
        self.runner.journal.write()
        if pool.dead() or not writes.keys() >= self._paused.moments.keys():
            raise Died

    # A cell in the pause

    def run(self, request: CellRequest) -> Outcome:
        """Raises the cell's error. The job goes on all the same, unless a rank has died."""
        runner = self.runner
        runner.open_view(request)
        if request.only_looks:
            self._pool.job.note(f"Taken {self.where}.")
        else:
            self._pool.job.note(f"{self._running.request.label} pauses for this cell {self._paused.where}.")
        if not self._paused.is_lined_up and not request.only_looks:
            self._pool.job.note("Messages of that cell are on their way, so a collective here would meet one of them.")
        try:
            if request.only_looks:
                record = self._execute(request)
            else:
                record = self._execute_and_compare(replace(request, remember=False))
            try:
                return collecting.collect(self._pool, self._ledger, runner.notes, request, record)
            finally:
                record.discard()
        except Died:
            pass  # The error is raised below, so that its traceback does not show this one.
        raise RankCrashed(f"a rank died meanwhile. {self._fate_after_crash()}", next(iter(self._pool.dead()), 0))

    def _fate_after_crash(self) -> str:
        return f"That is a crash of {self._running.request.label} too. For the rest, run `%distributed wait`."

    def _execute(self, request: CellRequest, on_staged: Callable[[Sync], None] = lambda _: None) -> CellRecord:
        runner = self.runner
        spill = runner.startup.spill()
        serial = next(serials)
        packed = tasks.for_sending(request, spill)
        try:
            if request.only_looks:  # It must not hand the job what the notebook has assigned since.
                sync = runner.variables.without_staging(request, spill)
                preambles = dict.fromkeys(request.ranks, m.Preamble())
            else:
                sync, preambles = runner.variables.stage(request, packed, spill, is_in_pause=True)
            on_staged(sync)
            runs = runner.runs_for(request, serial, packed, preambles, request.course, is_in_pause=True)
            options = runner.startup.options
            record = Watch(self._pool, runner.groups, runs, request.flags.timeout, options, sent={}).run()
        finally:
            packed.discard()
        runner.variables.enter_writes(request, sync, record)
        self._running.note_writes(finished.writes for finished in record.finished.values())
        for finished in record.finished.values():
            self._pool.job.note(*finished.notes)
        if runner.has_failed(record, checks_traffic=self._paused.is_lined_up):
            record.discard()
            raise self._recover(record, request, serial)
        return record

    def _recover(self, record: CellRecord, request: CellRequest, serial: int) -> BaseException:
        """A death is left to the job's own recovery. So are the job's messages, which a repair would take for ours."""
        dead = {rank: self._pool.processes[rank] for rank in self._pool.dead()}
        if dead:
            return error_messages.error(record, dead, [], [self._fate_after_crash()], request.flags.timeout)
        if self._paused.is_lined_up or record.severed:
            error = self.runner.recovery.after_failed_cell(record, request, serial)
        else:
            error = error_messages.error(record, {}, [], [], request.flags.timeout)
        errors.add_line(error, f"{self._running.request.label} goes on.")
        return error

    # Changes

    def _execute_and_compare(self, request: CellRequest) -> CellRecord:
        steered = self.runner.steered
        if steered.cell != self._running.request.course.cell:
            steered = self.runner.steered = Steered(self._running.request.course.cell)
        reassigned = _reassigned(self._running.request.namespace, request.namespace)
        steered.reassigned |= reassigned
        before = restoring.survey(self._pool, self._ledger, request.ranks)
        staged: list[Sync] = []
        has_succeeded = False
        try:
            record = self._execute(request, staged.append)
            has_succeeded = True
            return record
        except (Explained, BadOption, KeyboardInterrupt):
            if self._pool.dead() or not self.runner.recovery.is_usable:
                staged.clear()
            raise
        finally:
            if staged:
                self._pool.job.forget_interrupts()
                self._note_change(request, staged[0], before, reassigned, has_succeeded)

    def _note_change(
        self, request: CellRequest, sync: Sync, before: dict[int, RankState], reassigned: set[str], has_succeeded: bool
    ) -> None:
        runner = self.runner
        running = self._running
        after = restoring.survey(self._pool, self._ledger, request.ranks)
        sent = {delivery.variable for delivery in self._ledger.trail.deliveries.get(request.time, ())}
        known = {name for state in before.values() for name in state.slots}
        # An assignment matters only if the job uses the name. A change in place may reach it under any.
        unused = stores(request) - running.step.read - stores(running.request)
        changed = set(restoring.public(((_differing(before, after) | sent) & known) - unused))
        if not changed:
            return

        # A snapshot holds only the ranks' own values, and a retry would be sent the job's older ones.
        sync.leave_to_ranks(changed & sent & reassigned)
        runner.protection.insist()
        if self._paused.is_planned:
            return
        read = reassigned & sync.needs.names.keys() & request.namespace.values.keys()
        namespace = Namespace(
            {name: request.namespace.values[name] for name in read},
            Counter({name: request.namespace.assignments[name] for name in read}),
        )
        repeated = CellRequest(request.task, request.ranks, namespace, flags=replace(request.flags, keep=False))
        repeated = replace(repeated, transfers=replace(repeated.transfers, push=request.push))
        runner.steered.changes.append(Change(repeated, self._paused.moments, has_succeeded))
        words = f"changed {text.names(changed)} {self._paused.where}"
        self._view.note(f"{request.label} {words}.")
        self._view.sink(None, progress.ChartMark(request.label))
        self._pool.job.note(f"It changed {text.names(changed)}, and {running.request.label} goes on with that.")
        self.left_out.append(LeftOut(request.label, request.time, f"{words} of {running.request.label}, with --now"))

    def repeat_change(self, user: PauseUser) -> None:
        """The job has gone back, and has come again to where a cell changed it. That cell's output is not shown."""
        moments = self._paused.moments.items()
        changes = (change for change in self.runner.steered.changes if moments <= change.moments.items())
        change = next(changes, None)
        if change is None:
            self._view.note(
                f"The ranks came to other steps than before, so a change by `--now` is missing {self.where}."
            )
            return
        label = change.request.label
        where = self._paused.where
        if not change.has_succeeded:
            self._view.note(f"{label} had failed {where}, and did not run again. What it had changed is missing.")
            return
        own = change.request.namespace
        namespace = self._running.request.namespace
        assignments = Counter(dict(namespace.assignments) | own.assignments)
        namespace = replace(namespace, values=namespace.values | own.values, assignments=assignments, quiet=0)
        try:
            with user.showing_in(Job(label=label)):
                self.run(replace(change.request, namespace=namespace))
        except (Explained, BadOption, KeyboardInterrupt) as error:
            headline = text.summary(error).partition("\n")[0]
            self._view.note(f"{label} was to run again {where}, but failed, so its change is missing: {headline}")
        else:
            self._view.note(f"{label} ran again {where}.")


def _reassigned(earlier: Namespace, later: Namespace) -> set[str]:
    found = earlier.values.keys() ^ later.values.keys()
    for name in earlier.values.keys() & later.values.keys():
        if earlier.values[name] is not later.values[name] or earlier.assignments[name] != later.assignments[name]:
            found.add(name)
    return found


def _differing(before: dict[int, RankState], after: dict[int, RankState]) -> set[str]:
    found = set()
    for rank, state in after.items():
        old = {name: record.content for name, record in before[rank].records.items()}
        new = {name: record.content for name, record in state.records.items()}
        found |= {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    return found


def for_retry(runner: CellRunner, request: CellRequest) -> CellRequest:
    """The ledger has seen the notebook as it was in a pause, and so would take the job's older values for new ones."""
    if runner.steered.cell != request.course.cell:
        return request
    kept = set(filter(runner.ledger.is_ranks_work, runner.steered.reassigned))
    if not request.course.resumes:
        kept -= {delivery.variable for delivery in runner.ledger.trail.deliveries.get(request.time, ())}
    leave = (*request.transfers.leave, *(kept - set(request.push)))
    return replace(request, transfers=replace(request.transfers, leave=leave))
