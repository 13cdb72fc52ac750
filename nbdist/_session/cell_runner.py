"""One set of ranks, and the course of a cell on them.

Start at `CellRunner.run`, which gets the ranks ready, calls `execute`, and fetches the results. `execute` sends the
variables, runs and watches the code, and enters what it wrote. Whatever goes wrong is handed to `recovery`.
"""

import gc
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Protocol, TypeVar

from .._advice.adviser import Adviser
from .._advice.old_classes import TrainedModels
from .._base import sources, text
from .._base.errors import RankError, RankTimeout
from .._collectives.groups import Groups
from .._environment.options import Options
from .._environment.placement import Placement
from .._faults import unmatched
from .._faults.cell_record import CellRecord
from .._faults.repair import Repairer
from .._faults.running_cell import SentRuns
from .._faults.watch import Watch
from .._launch.named.link import NotInCharge
from .._pool.pool import Died, Pool
from .._pool.startup import Startup, StartupRecord
from .._protocol import messages as m
from .._protocol import progress
from .._protocol.course import Course, PositionSummary
from .._serialize import definitions, global_names
from .._snapshots.points import Step, steps_of
from .._snapshots.saving import Saving
from .._snapshots.snapshotter import Snapshotter
from .._variables import parallel
from .._variables.ledger import Ledger
from .._variables.notebook_objects import Namespace
from .._variables.sync import Sync
from . import cell_variables, collecting, everywhere, tasks
from .autosave import Autosaver
from .cell_variables import CellVariables
from .handover import Handover, Journal, RunUnderWay
from .notes import Notes
from .pause_coordinator import PauseCoordinator
from .protection import PauseWork, Protection
from .recovery import Recovery
from .requests import NO_CODE, CellRequest, Code, Function, Outcome, RunFlags, Transfers, Values
from .rescue import Rescue
from .steered import Steered

_log = logging.getLogger(__name__)

T = TypeVar("T")
serials = count(sources.first_serial())  # one sequence for all worlds, since a cell's source is filed under its serial
_EXIT_GRACE = 2.0  # seconds for the ranks' atexit handlers


class RunnerOwner(Protocol):
    """The world's thread."""

    pause_work: deque[PauseWork]

    def start_over(self) -> "CellRunner":
        """End the ranks without saving them, and return the runner of new ones."""

    def while_watching(self, watch: Watch) -> None:
        """This is called between two polls of a running cell."""


@dataclass
class CellUnderWay:
    request: CellRequest
    sync: Sync
    step: Step
    bound: set[str] = field(default_factory=set)  # the names that it and the cells in its pauses assigned or deleted
    has_paused: bool = False

    def note_writes(self, writes: Iterable[m.Writes]) -> None:
        for own in writes:
            self.bound.update(own.bound, own.deleted)


class CellRunner:
    """Its methods are for the world's thread only."""

    def __init__(
        self, pool: Pool, where: Placement, options: Options, owner: RunnerOwner, earlier: Handover | None = None
    ) -> None:
        """With `earlier`, the ranks are running already, and it is what the process before this one knew of them."""
        self.pool = pool
        self.start_over = owner.start_over
        self._while_watching = owner.while_watching
        self.startup = Startup(pool, where, options)
        self._between_cells: deque[tuple[int | None, progress.Event]] = deque(maxlen=200)
        self.ledger = Ledger(where.size)
        self.groups = Groups(pool, where.size, earlier.groups if earlier else None)
        self._adviser = Adviser(pool)
        self.trained_models = TrainedModels(pool, self.ledger.is_ranks_work)
        self.notes = Notes(pool, self.startup, self.ledger, self._adviser)
        self.variables = CellVariables(pool, self.ledger, self.notes)
        pool.listen(m.Edits, lambda rank, _, edits: self.ledger.note_edits(rank, edits))
        self.repairer = Repairer(pool, self.groups, self.ledger, self.startup)
        self.snapshotter = Snapshotter(pool, self.ledger, self.startup, earlier.stored if earlier else None)
        self.snapshotter.on_change = self._note_stored
        self.autosaver = Autosaver(pool, self.startup, self.snapshotter, self._begin_autosave)
        self.protection = Protection(pool, self.groups, self.snapshotter, self.autosaver, owner.pause_work)
        self.pauses = PauseCoordinator(pool, self.groups)
        self.rescue = Rescue(pool, self.autosaver)
        self.journal = Journal(self)
        self.recovery = Recovery(self)
        self.inherited_setups: list[everywhere.Setup] = []  # the `--everywhere` cells of earlier notebooks
        self.running: CellUnderWay | None = None
        self.is_in_pause = False  # That cell has been set aside.
        self.steered = Steered()
        self.cut_short: CellRequest | None = None  # the cell that `resume` would go on with
        self.had_effect = False  # whether the last cell may have changed something, even if it failed
        self.stopped_at: PositionSummary | None = None  # the safe point at which all ranks ended the last cell

    def start(self, inherited: StartupRecord | None = None) -> None:
        """Start the ranks. With `inherited`, they follow the process that made it."""
        self.startup.inherited = inherited
        _free_cached_gpu_memory()
        self.pool.wait_for_nodes()
        self.repairer.start()

    # The course of a cell

    def run(self, request: CellRequest) -> Outcome:
        """Carry out a user's request. If it fails, the world has been repaired by the time that this raises."""
        self.had_effect = False
        self.stopped_at = None
        self.open_view(request)

        def work() -> CellRecord:
            remaining = self._push_into_parallel_models(request)
            return self.execute(remaining, on_sent=self.pool.job.begun.set)

        return self._see_through(request, lambda: self.with_ready_ranks(request, work))

    def take_over(self, request: CellRequest, running: RunUnderWay, sent: SentRuns) -> Outcome:
        """Like `run`, for a cell that another process has begun."""

        def work() -> CellRecord:
            sync = self.variables.without_staging(request, self.startup.spill())
            self.protection.begin_cell(request, is_under_way=True)
            record = self._watch(CellUnderWay(request, sync, running.step), running.runs, sent)
            return self._conclude(request, running.step.serial, sync, record)

        return self._see_through(request, work)

    def _see_through(self, request: CellRequest, work: Callable[[], CellRecord]) -> Outcome:
        try:
            record = work()
        except (KeyboardInterrupt, RankError):
            self._save_if_nodes_are_ending()
            raise
        finally:
            self.rescue.stopped_for = ""
        try:
            return collecting.collect(self.pool, self.ledger, self.notes, request, record)
        except Died:
            pass  # The error is raised below, so that its traceback does not show this one.
        finally:
            record.discard()
        raise self.recovery.after_death_outside_cell(request, "That happened after the cell ran.")

    def with_ready_ranks(self, request: CellRequest, work: Callable[[], T], *, takes_snapshot: bool = True) -> T:
        """Get the ranks ready for a request, and call `work`. If a rank has died or dies, recover and raise."""
        if takes_snapshot:
            self.snapshotter.settle()
        else:
            self.snapshotter.give_up()
        self.pool.poll(0)
        self.pool.job.note(*self.snapshotter.take_notes())
        try:
            if self.pool.dead():
                raise Died
            if self.repairer.apart:
                self.recovery.reunite(request)
            self.catch_up(request)
            return work()
        except Died:
            pass  # The error is raised below, so that its traceback does not show this one.
        raise self.recovery.after_death_outside_cell(request, "That happened before the cell ran.")

    def execute(self, request: CellRequest, on_sent: Callable[[], None] = lambda: None) -> CellRecord:
        """Run one cell on ranks that are ready, and raise its error if it has one.

        `on_sent` is called once the ranks have the notebook's values, so that the notebook may change them again.
        """
        spill = self.startup.spill()
        serial = next(serials)
        _log.debug("Cell %s (%s) begins on ranks %s.", serial, request.label, request.ranks)
        self.startup.follow(request.ranks, request.namespace.settings)
        packed = tasks.for_sending(request, spill)
        try:
            sync, preambles = self.variables.stage(request, packed, spill)
            self.variables.begin_cell(request, sync)
            on_sent()
            record = self._run_and_watch(request, serial, packed, preambles, sync)
        except NotInCharge:
            packed = tasks.Tasks()  # The ranks go on, and may not have read their files yet.
            raise
        finally:
            self.variables.end_cell()
            packed.discard()
        return self._conclude(request, serial, sync, record)

    def _conclude(self, request: CellRequest, serial: int, sync: Sync, record: CellRecord) -> CellRecord:
        self.variables.enter_writes(request, sync, record)
        if self.has_failed(record):
            _log.debug("Cell %s failed. Ranks that raised: %s.", serial, sorted(record.failures))
            record.discard()
            raise self.recovery.after_failed_cell(record, request, serial)
        _log.debug("Cell %s succeeded.", serial)
        self.notes.on_loose_models(request, cell_variables.reached(request, sync))
        return record

    # Before a cell

    def open_view(self, request: CellRequest) -> None:
        """Tell the view which ranks take part, and show what has come up since the last cell."""
        devices = {rank: self.startup.seats[rank].device for rank in request.ranks}
        self.pool.job.sink(None, progress.Began(devices))
        while self._between_cells:
            self.pool.job.sink(*self._between_cells.popleft())
        self.rescue.warn()

    def setups(self) -> list[everywhere.Setup]:
        own = {setup.code.python for setup in everywhere.cells}
        return [*(setup for setup in self.inherited_setups if setup.code.python not in own), *everywhere.cells]

    def catch_up(self, request: CellRequest) -> None:
        """Run each `--everywhere` cell on those of the request's ranks that have started since it ran."""
        for setup in self.setups():
            behind = tuple(rank for rank in request.ranks if setup.number not in self.ledger.ranks[rank].setups)
            if behind:
                self._run_setup(setup, behind, request)

    def _run_setup(self, setup: everywhere.Setup, ranks: tuple[int, ...], request: CellRequest) -> None:
        """Run an `--everywhere` cell late. Some of the values that it makes are out of date by now, and are withdrawn.

        Those are the ones that the notebook has assigned since, and the ones that a dead rank had changed and lost.
        """
        lost: list[tuple[int, str]] = []
        for rank in ranks:
            lost += [(rank, name) for name in setup.made if self.ledger.is_lost(rank, name)]
        self.pool.job.note(f"{text.who(ranks).capitalize()} first ran {setup.code.label}, which is `--everywhere`.")
        code = replace(setup.code, display=False)
        flags = RunFlags(timeout=request.flags.timeout)
        self.execute(CellRequest(code, ranks, request.namespace, flags=flags, setup=setup.number))
        superseded = everywhere.superseded(setup, request.namespace.values)
        for rank in ranks:
            for name in superseded:
                self.ledger.withdraw(rank, name, lost=False)
        for rank, name in lost:
            self.ledger.withdraw(rank, name, lost=True)
        if not self.recovery.is_healing:  # healing is about to restore the last snapshot, which must stay the last
            self.snapshotter.settle()

    def send(self, names: set[str], ranks: tuple[int, ...], namespace: Namespace) -> None:
        """Give the ranks these values of the notebook's, as a cell that reads them would.

        Where a rank has a value of its own under the name, that stays, unless the notebook's is a function or a class.
        """
        written: set[str] = set()
        for rank in ranks:
            written |= {name for name in names if self.ledger.has_written(rank, name)}
        staying = {name for name in written if not definitions.is_definition(namespace.values[name])}
        reads = dict.fromkeys(names - staying, frozenset[str]())
        code = replace(NO_CODE, cell=global_names.Cell(reads))
        self.execute(CellRequest(code, ranks, namespace, is_internal=True))

    def send_for(self, request: CellRequest) -> None:
        """Give the ranks the notebook's values for a request ahead of it, so that a snapshot can hold them."""
        remaining = self._push_into_parallel_models(request)
        task = request.task
        if isinstance(task, Code):
            task = replace(task, python="", cell=global_names.Cell(task.cell.reads, attributes=task.cell.attributes))
        elif isinstance(task, Function):
            task = Function(id, (task.function,), {})
        transfers = Transfers(push=remaining.push, leave=request.transfers.leave)
        # A push may overwrite the ranks' work, so it must be possible to undo it.
        self.execute(
            CellRequest(
                task,
                request.ranks,
                request.namespace,
                transfers=transfers,
                is_internal=not remaining.push,
                remember=False,
            )
        )

    def _push_into_parallel_models(self, request: CellRequest) -> CellRequest:
        """A plain push would replace a DDP or FSDP model with the notebook's bare one, so load its values into it.

        Return the request without the pushes that have been done in this way.
        """
        values = request.namespace.values
        outlines = {}
        for name in request.push:
            if outline := parallel.outline(values[name]):
                outlines[name] = outline
        if not outlines:
            return request
        models = {name for name in outlines if parallel.is_model(values[name])}
        if isinstance(request.task, Code) and parallel.is_set_up_by(request.task.python, models):
            return request
        answers = self.pool.ask_all(dict.fromkeys(request.ranks, m.FindParallel(outlines)))
        names = tuple(set(outlines).intersection(*answers.values()))
        if not names:
            return request
        pushed = {name: values[name] for name in names}
        task = Values(dict.fromkeys(request.ranks, pushed))
        self.execute(CellRequest(task, request.ranks, request.namespace, transfers=Transfers(leave=names)))
        others = tuple(name for name in request.push if name not in names)
        return replace(request, transfers=replace(request.transfers, push=others))

    # During a cell

    def _run_and_watch(
        self, request: CellRequest, serial: int, packed: tasks.Tasks, preambles: dict[int, m.Preamble], sync: Sync
    ) -> CellRecord:
        """Have the ranks run the cell, and return once each has finished, died or been stopped."""
        self.variables.note_setup_begun(request)
        self.groups.begin_cell()
        course = self.protection.begin_cell(request)._replace(world_size=len(self.ledger.ranks))
        runs = self.runs_for(request, serial, packed, preambles, course)
        step = Step(
            serial=serial,
            label=request.label,
            python=request.task.python if isinstance(request.task, Code) else "",
            time=request.time,
            ranks=request.ranks,
            read=frozenset(sync.needs.names),
            cell=course.cell,
            is_resumed=course.resumes,
        )
        self.journal.note_run(request, step, runs)
        _log.debug("The variables of cell %s are staged, and its code is being sent.", serial)
        return self._watch(CellUnderWay(request, sync, step), runs, sent={})

    def runs_for(
        self,
        request: CellRequest,
        serial: int,
        packed: tasks.Tasks,
        preambles: dict[int, m.Preamble],
        course: Course,
        *,
        is_in_pause: bool = False,
    ) -> dict[int, m.Run]:
        """Return the messages that start a cell, which is shown as running from now on."""
        names = None
        if isinstance(request.task, Code):
            names = (*request.task.cell.reads, *request.task.cell.stores)
            # A traceback in the notebook quotes the source.
            sources.remember(sources.cell_filename(serial), request.task.label, request.task.python)
        is_observed = self.startup.options.advice == "on" and request.is_users_run and not is_in_pause
        spill_threshold = self.startup.spill().threshold
        runs = {}
        for rank in request.ranks:
            self.pool.job.set_state(rank, "running")
            runs[rank] = m.Run(
                serial=serial,
                tally=self.groups.tally,
                task=packed.by_rank[rank],
                preamble=preambles[rank],
                spill_threshold=spill_threshold,
                keep=request.flags.keep,
                check=request.flags.check,
                profile=request.ranks if request.flags.profile else (),
                names=names,
                course=course,
                planned_pauses=self.steered.planned_pauses(course.cell, rank),
                is_observed=is_observed,
                is_in_pause=is_in_pause,
            )
        return runs

    def _watch(self, cell: CellUnderWay, runs: Mapping[int, m.Run], sent: SentRuns) -> CellRecord:
        self.snapshotter.begin_cell(cell.step)
        self._adviser.begin_cell(cell.step.serial, cell.request.ranks)
        self.rescue.unsaved = True
        self.running = cell
        try:
            watch = Watch(self.pool, self.groups, runs, cell.request.flags.timeout, self.startup.options, sent)
            record = watch.run(self._while_watching)
        finally:
            self.running = None
            self.protection.end_cell()
        self.pauses.go_on()
        self._note_effects(cell, record)
        return record

    # After a cell

    def _note_effects(self, cell: CellUnderWay, record: CellRecord) -> None:
        """Tell the snapshotter what the cell may have changed, and pass on the ranks' notes to the user."""
        request = cell.request
        is_plain = sum(finished.plain for finished in record.finished.values()) == len(request.ranks)
        is_plain = is_plain and not cell.has_paused
        cell.note_writes(finished.writes for finished in record.finished.values())
        if cell.bound or not is_plain:
            self.had_effect = True
        self._adviser.end_cell(has_succeeded=not record.failures and len(record.finished) == len(request.ranks))
        self.pool.job.note(*self.trained_models.after_cell(cell.step.python, cell.bound))
        bound = frozenset(cell.bound)
        self.snapshotter.end_cell(bound, cell.step.read, is_plain=is_plain, is_undoable=request.is_undoable)
        for finished in record.finished.values():
            self.pool.job.note(*finished.notes)
        positions = [finished.position for finished in record.finished.values() if finished.position]
        if len(positions) == len(request.ranks) and len({position.stamp for position in positions}) == 1:
            self.stopped_at = positions[0]
            self.snapshotter.stopped_at_safe_point = request.course.cell

    def has_failed(self, record: CellRecord, *, checks_traffic: bool = True) -> bool:
        """A cell that every rank finished has still failed if it left a collective unmatched. That is recorded here."""
        if checks_traffic and not record.mismatch and not self.repairer.apart:
            record.mismatch = unmatched.find(self.pool, self.groups, record)
        if record.failures or record.mismatch:
            return True
        return bool(record.stuck or record.stopped or self.pool.dead())

    def _save_if_nodes_are_ending(self) -> None:
        """If it was `rescue` that interrupted the cell, save the state and raise an error that says so."""
        reason = self.rescue.stopped_for
        if reason and self.recovery.is_usable:
            self.rescue.save()
            raise RankTimeout(f"{reason}, so the cell was stopped. {self.rescue.advice}") from None

    def note_cut_short(self, request: CellRequest | None) -> None:
        """Remember the cell that `resume` is to go on with, or that there is none."""
        self.cut_short = None if request is None else replace(request, namespace=Namespace())
        self.snapshotter.cut_short = 0 if request is None else request.course.cell

    def _note_stored(self) -> None:
        """Tell those who outlive this process that the snapshots have changed."""
        self.autosaver.announce_last_snapshot()
        self.journal.write()

    # Between cells

    def advance(self) -> None:
        """Move on whatever waits for the ranks. Call this after any news from them, also while a cell runs."""
        self.snapshotter.advance()
        self.protection.advance()
        if self.running is not None and not self.is_in_pause:
            self.rescue.stop_cell()

    def idle(self) -> None:
        """With no work queued, start the snapshot if it is time, and wait for news."""
        waits = [self.snapshotter.begin_when_idle(), self.autosaver.when_idle()]
        self.pool.poll(min(filter(None, waits), default=None))
        self.rescue.save()

    def settle_snapshot(self) -> None:
        """Let the snapshot of the last cell finish, if it is a small one."""
        self.snapshotter.settle()

    def adjust(self, options: Options) -> None:
        """Apply the options that can change while the ranks run."""
        old = self.startup.options
        if (options.snapshots, options.autosave) != (old.snapshots, old.autosave):
            self.snapshotter.give_up()
            self.snapshotter.note_change()
        self.startup.adjust(options)

    def keep_for_later(self, rank: int | None, event: progress.Event) -> None:
        """Keep what the ranks' threads print between cells, to show it with the next cell."""
        self._between_cells.append((rank, event))

    def begin_saving(self, cells: Sequence[tuple[str, str]], *, for_resize: bool = False) -> Saving:
        default = self.startup.default_group()
        changed = self.snapshotter.evidence.changed_in_place
        in_cell = () if self.running is None else self.running.request.ranks
        return Saving(self.pool, self.ledger, default, cells, changed, for_resize=for_resize, in_cell=in_cell)

    def _begin_autosave(self) -> Saving:
        steps = steps_of(self.snapshotter.timeline.points)
        return self.begin_saving([(step.label, step.python) for step in steps])

    def close(self) -> None:
        """End the ranks. Those that are idle get a moment to exit by themselves."""
        self.snapshotter.give_up()
        self.pool.close(0 if self.pool.occupied() else _EXIT_GRACE)


def _free_cached_gpu_memory() -> None:
    """The ranks may need the GPU memory that torch has cached in the notebook."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
