"""One set of ranks, and the course of a cell on them.

Start at `CellRunner.run`, which gets the ranks ready, calls `execute`, and fetches the results. `execute` sends the
variables, runs and watches the code, and enters what it wrote. Whatever goes wrong is handed to `recovery`.
"""

import gc
import logging
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

from .._base import sources, text
from .._base.errors import RankError, RankTimeout, TransferError
from .._collectives.groups import Groups
from .._environment.options import Options
from .._environment.placement import Placement
from .._faults import unmatched
from .._faults.cell_record import CellRecord
from .._faults.repair import Repairer
from .._faults.watch import Watch
from .._pool.pool import Died, Pool
from .._pool.startup import Startup
from .._protocol import messages as m
from .._protocol import progress
from .._protocol.spill import Parcel, Spill
from .._serialize import definitions, global_names, pickling
from .._snapshots.points import Step
from .._snapshots.saving import Saving
from .._snapshots.snapshotter import Snapshotter
from .._tools.profiles import Profile
from .._variables import fetch, parallel
from .._variables.ledger import Ledger
from .._variables.notebook_objects import Namespace
from .._variables.sync import Sync
from . import cell_variables, everywhere, tasks
from .cell_variables import CellVariables
from .notes import Notes
from .pause_coordinator import Inspection, PauseCoordinator
from .recovery import Recovery
from .requests import NO_CODE, CellRequest, Code, Outcome, RunFlags, Transfers, Values
from .rescue import Rescue

_log = logging.getLogger(__name__)

T = TypeVar("T")
serials = count(sources.first_serial())  # one sequence for all worlds, since a cell's source is filed under its serial
_EXIT_GRACE = 2.0  # seconds for the ranks' atexit handlers


class CellRunner:
    """Making one starts the ranks. Its methods are for the world's thread only."""

    def __init__(self, pool: Pool, where: Placement, options: Options) -> None:
        self.pool = pool
        self.startup = Startup(pool, where, options)
        self._between_cells: deque[tuple[int | None, progress.Event]] = deque(maxlen=200)
        self.ledger = Ledger(where.size)
        self.groups = Groups(pool, where.size)
        _free_cached_gpu_memory()
        self._notes = Notes(pool, self.startup, self.ledger)
        self._variables = CellVariables(pool, self.ledger, self._notes)
        pool.listen(m.Edits, lambda rank, _, edits: self.ledger.note_edits(rank, edits))
        pool.wait_for_nodes()
        self.repairer = Repairer(pool, self.groups, self.ledger, self.startup)
        self.repairer.start()
        self.snapshotter = Snapshotter(pool, self.ledger, self.startup)
        self.pauses = PauseCoordinator(pool)
        self.rescue = Rescue(pool, self._save_at_once)
        self.recovery = Recovery(self)
        self.had_effect = False  # whether the last cell may have changed something, even if it failed

    # The course of a cell

    def run(self, request: CellRequest) -> Outcome:
        """Carry out a user's request. If it fails, the world has been repaired by the time that this raises."""
        self.had_effect = False
        self._open_view(request)

        def work() -> CellRecord:
            remaining = self._push_into_parallel_models(request)
            return self.execute(remaining, on_sent=self.pool.job.begun.set)

        try:
            record = self.with_ready_ranks(request, work)
        except (KeyboardInterrupt, RankError):
            self._save_if_nodes_are_ending()
            raise
        finally:
            self.rescue.stopped_for = ""
        return self._collect(request, record)

    def with_ready_ranks(self, request: CellRequest, work: Callable[[], T]) -> T:
        """Get the ranks ready for a request, and call `work`. If a rank has died or dies, recover and raise."""
        self.snapshotter.settle()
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
            sync, preambles = self._variables.stage(request, packed, spill)
            _remember_source(request, serial)
            self._variables.begin_cell(request, sync)
            on_sent()
            record = self._run_and_watch(request, serial, packed, preambles, spill)
        finally:
            self._variables.end_cell()
            packed.discard()
        self._variables.enter_writes(request, sync, record)
        self._note_effects(request, sync, record)
        if self._has_failed(record):
            _log.debug("Cell %s failed. Ranks that raised: %s.", serial, sorted(record.failures))
            record.discard()
            raise self.recovery.after_failed_cell(record, request, serial)
        _log.debug("Cell %s succeeded.", serial)
        self._notes.on_loose_models(request, cell_variables.reached(request, sync))
        return record

    # Before a cell

    def _open_view(self, request: CellRequest) -> None:
        """Tell the view which ranks take part, and show what has come up since the last cell."""
        devices = {rank: self.startup.seats[rank].device for rank in request.ranks}
        self.pool.job.sink(None, progress.Began(devices))
        while self._between_cells:
            self.pool.job.sink(*self._between_cells.popleft())
        self.rescue.warn()

    def catch_up(self, request: CellRequest) -> None:
        """Run each `--everywhere` cell on those of the request's ranks that have started since it ran."""
        for setup in list(everywhere.cells):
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
        self, request: CellRequest, serial: int, packed: tasks.Tasks, preambles: dict[int, m.Preamble], spill: Spill
    ) -> CellRecord:
        """Have the ranks run the cell, and return once each has finished, died or been stopped."""
        for rank in request.ranks:
            self.pool.job.set_state(rank, "running")
        self._variables.note_setup_begun(request)
        tally = self.groups.begin_cell()
        python = ""
        names = None
        if isinstance(request.task, Code):
            python = request.task.python
            names = (*request.task.cell.reads, *request.task.cell.stores)
        runs = {}
        for rank in request.ranks:
            runs[rank] = m.Run(
                serial=serial,
                tally=tally,
                task=packed.by_rank[rank],
                preamble=preambles[rank],
                spill_threshold=spill.threshold,
                keep=request.flags.keep,
                check=request.flags.check,
                profile=request.ranks if request.flags.profile else (),
                names=names,
            )
        step = Step(serial=serial, label=request.label, python=python, time=request.time, ranks=request.ranks)
        self.snapshotter.begin_cell(step)
        self.rescue.unsaved = True
        self.pauses.running = request.ranks
        _log.debug("The variables of cell %s are staged, and its code is being sent.", serial)
        try:
            return Watch(self.pool, self.groups, runs, request.flags.timeout, self.startup.options).run()
        finally:
            self.pauses.running = ()

    # After a cell

    def _note_effects(self, request: CellRequest, sync: Sync, record: CellRecord) -> None:
        """Tell the snapshotter what the cell may have changed, and pass on the ranks' notes to the user."""
        bound: set[str] = set()
        for finished in record.finished.values():
            bound.update(finished.writes.bound, finished.writes.deleted)
        is_plain = sum(finished.plain for finished in record.finished.values()) == len(request.ranks)
        if bound or not is_plain:
            self.had_effect = True
        read = frozenset(sync.needs.names)
        self.snapshotter.end_cell(frozenset(bound), read, is_plain=is_plain, is_undoable=request.is_undoable)
        for finished in record.finished.values():
            self.pool.job.note(*finished.notes)

    def _has_failed(self, record: CellRecord) -> bool:
        """A cell that every rank finished has still failed if it left a collective unmatched. That is recorded here."""
        if not record.mismatch and not self.repairer.apart:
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

    def _collect(self, request: CellRequest, record: CellRecord) -> Outcome:
        """Fetch what the caller asked for from a cell that succeeded, and explain it if that fails."""
        try:
            return self._fetch(request, record)
        except Died:
            pass  # The error is raised below, so that its traceback does not show this one.
        except fetch.Missing as missing:
            hint = self.ledger.explain_missing(missing.rank, missing.name, request.namespace)
            raise TransferError(f"rank {missing.rank} has no variable `{missing.name}`. {hint or ''}".strip()) from None
        finally:
            record.discard()
        raise self.recovery.after_death_outside_cell(request, "That happened after the cell ran.")

    def _fetch(self, request: CellRequest, record: CellRecord) -> Outcome:
        values = {rank: finished.value for rank, finished in record.finished.items() if finished.value}
        outcome = Outcome(self.ledger.source, fetch.results(values))
        for rank, finished in record.finished.items():
            if finished.profile:
                outcome.profiles[rank] = self._profile(rank, finished.profile)
        pull = request.transfers.pull
        if pull:
            _log.debug("Pulling %s values from ranks %s.", len(pull), request.transfers.pull_from)
            outcome.pulled = fetch.variables(self.pool, pull, request.transfers.pull_from)
            self._notes.on_pulled(request)
        for name in set(pull) & set(request.gives):
            self.ledger.disown(name)
            self.ledger.stale.note_pull(name)
        return outcome

    def _profile(self, rank: int, parcel: Parcel) -> Profile:
        """Open a rank's profile, and shift its times from its node's clock to the notebook's."""
        profile: Profile = pickling.take(parcel)
        skew_in_ns = round(self.pool.launcher.skew(rank) * 1e9)
        return profile._replace(origin=profile.origin - skew_in_ns)

    # Between cells

    def advance(self, inspections: deque[Inspection]) -> None:
        """Move on whatever waits for the ranks. Call this after any news from them, also while a cell runs."""
        self.snapshotter.advance()
        self.pauses.advance(inspections)
        if self.pauses.running:
            self.rescue.stop_cell()

    def idle(self) -> None:
        """With no work queued, start the snapshot if it is time, and wait for news."""
        seconds = self.snapshotter.begin_when_idle()
        self.pool.poll(seconds)
        self.rescue.save()

    def settle_snapshot(self) -> None:
        """Let the snapshot of the last cell finish, if it is a small one."""
        self.snapshotter.settle()

    def adjust(self, options: Options) -> None:
        """Apply the options that can change while the ranks run."""
        if options.snapshots != self.startup.options.snapshots:
            self.snapshotter.give_up()
            self.snapshotter.note_change()
        self.startup.adjust(options)

    def keep_for_later(self, rank: int | None, event: progress.Event) -> None:
        """Keep what the ranks' threads print between cells, to show it with the next cell."""
        self._between_cells.append((rank, event))

    def begin_saving(self, cells: Sequence[tuple[str, str]], *, for_resize: bool = False) -> Saving:
        default = self.startup.default_group()
        changed = self.snapshotter.evidence.changed_in_place
        return Saving(self.pool, self.ledger, default, cells, changed, for_resize=for_resize)

    def _save_at_once(self, folder: str) -> list[str]:
        self.snapshotter.give_up()
        return self.begin_saving(()).write(folder)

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


def _remember_source(request: CellRequest, serial: int) -> None:
    """Keep the cell's source, so that a traceback in the notebook can quote it."""
    if isinstance(request.task, Code):
        sources.remember(sources.cell_filename(serial), request.task.label, request.task.python)
