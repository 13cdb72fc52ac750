"""One set of ranks, and the course of a cell on them: send, run, watch, mend, fetch."""

import gc
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count, product
from typing import TypeVar

from .._base import collector, sources, text
from .._base.errors import BadOption, Explained, RankCrashed, RankError, RankTimeout, TransferError
from .._collectives.groups import Groups
from .._compat import torch_text
from .._environment.options import Options
from .._environment.placement import Placement
from .._faults import deadlocks, error_messages, replicas, unmatched
from .._faults.cell_record import CellRecord
from .._faults.repair import Fault, Mended, Repairer
from .._faults.watch import Watch
from .._pool.pool import Died, Pool
from .._pool.startup import Startup
from .._protocol import messages as m
from .._protocol import progress
from .._protocol.spill import Parcel, Spill
from .._serialize import definitions, global_names, pickling
from .._snapshots import in_step, undo
from .._snapshots.healing import Healing
from .._snapshots.points import Step
from .._snapshots.saving import Saving
from .._snapshots.snapshotter import Snapshotter
from .._tools.profiles import Profile
from .._variables import fetch, notebook_objects, parallel, parts, places, shipment, staleness
from .._variables.ledger import RANK_NAMES, Ledger
from .._variables.needs import Needs
from .._variables.notebook_objects import Namespace
from .._variables.sync import Sync
from . import everywhere, tasks
from .notes import Notes
from .pause_coordinator import Inspection, PauseCoordinator
from .requests import NO_CODE, CellRequest, Code, Outcome, Values
from .rescue import Rescue

T = TypeVar("T")
serials = count(sources.first_serial())  # one sequence for all worlds, since a cell's source is filed under its serial


class CellRunner:
    def __init__(self, pool: Pool, where: Placement, options: Options) -> None:
        self.pool, self.startup = pool, Startup(pool, where, options)
        self.usable = True
        self._late: deque[tuple[int | None, progress.Event]] = deque(maxlen=200)
        self.ledger, self._groups = Ledger(where.size), Groups(pool, where.size)
        if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()
        self._notes = Notes(pool, self.startup, self.ledger)
        pool.listen(m.Edits, lambda rank, _, edits: self.ledger.note_edits(rank, edits))
        pool.wait_for_nodes()
        self.repairer = Repairer(pool, self._groups, self.ledger, self.startup)
        self.repairer.start()
        self.snapshotter = Snapshotter(pool, self.ledger, self.startup)
        self.undone: list[Step] = []  # by a crash, for the session's history to drop
        self.pauses = PauseCoordinator(pool)
        self.rescue = Rescue(pool, self._save)
        self.had_effect = False  # the last cell may have changed something
        self._healing = False

    def _save(self, folder: str) -> list[str]:
        self.snapshotter.give_up()
        return self.begin_saving(()).write(folder)

    def begin_saving(self, cells: Sequence[tuple[str, str]], *, for_resize: bool = False) -> Saving:
        default = self.startup.default_group()
        changed = self.snapshotter.evidence.changed_in_place
        return Saving(self.pool, self.ledger, default, cells, changed, for_resize=for_resize)

    def advance(self, inspections: deque[Inspection]) -> None:
        """After any news from the ranks."""
        self.snapshotter.advance()
        self.pauses.advance(inspections)
        if self.pauses.running:
            self.rescue.stop_cell()

    def keep_for_later(self, rank: int | None, event: progress.Event) -> None:
        """What the ranks' threads print between cells shows with the next one."""
        self._late.append((rank, event))

    def run(self, request: CellRequest) -> Outcome:
        self.had_effect = False
        self.pool.job.sink(None, progress.Began({rank: self.startup.seats[rank].device for rank in request.ranks}))
        while self._late:
            self.pool.job.sink(*self._late.popleft())
        self.rescue.warn()
        try:
            record = self.with_ready_ranks(
                request, lambda: self.execute(self._load_pushed(request), self.pool.job.begun.set)
            )
        except (KeyboardInterrupt, RankError):
            if not (reason := self.rescue.stopped_for) or not self.usable:
                raise
            self.rescue.save()
            raise RankTimeout(f"{reason}, so the cell was stopped. {self.rescue.advice}") from None
        finally:
            self.rescue.stopped_for = ""
        try:
            return self._bring_home(request, record)
        except Died:
            pass
        except fetch.Missing as missing:
            hint = self.ledger.explain_missing(missing.rank, missing.name, request.namespace)
            raise TransferError(f"rank {missing.rank} has no variable `{missing.name}`. {hint or ''}".strip()) from None
        finally:
            record.discard()
        raise self._fail(CellRecord(request.ranks), request, ["That happened after the cell ran."])

    def with_ready_ranks(self, request: CellRequest, work: Callable[[], T]) -> T:
        """Should a rank have died, or die meanwhile, the world is mended and this raises."""
        self.snapshotter.settle()
        self.pool.poll(0)
        self.pool.job.note(*self.snapshotter.take_notes())
        try:
            if self.pool.dead():
                raise Died
            if self.repairer.apart:
                self._reunite(request)
            self._catch_up(request)
            return work()
        except Died:
            pass
        raise self._fail(CellRecord(request.ranks), request, ["That happened before the cell ran."])

    def _bring_home(self, request: CellRequest, record: CellRecord) -> Outcome:
        values = fetch.results({rank: one.value for rank, one in record.finished.items() if one.value})
        outcome = Outcome(self.ledger.source, values)
        outcome.profiles = {r: self._profile(r, one.profile) for r, one in record.finished.items() if one.profile}
        if request.pull:
            outcome.pulled = fetch.variables(self.pool, request.pull, request.pull_from)
            self._notes.on_pulled(request)
        for name in set(request.pull) & set(request.gives):
            self.ledger.disown(name)
            self.ledger.stale.note_pull(name)
        return outcome

    def _catch_up(self, request: CellRequest) -> None:
        """Run the `--everywhere` cells on the ranks that have started since."""
        for setup in list(everywhere.cells):
            if not (behind := [r for r in request.ranks if setup.number not in self.ledger.ranks[r].setups]):
                continue
            # Where other ranks have gone on from its values, those are no better than any other stale one.
            lost = [(r, name) for r in behind for name in setup.made if self.ledger.is_lost(r, name)]
            self.pool.job.note(
                f"{text.who(behind).capitalize()} first ran {setup.code.label}, which is `--everywhere`."
            )
            code = replace(setup.code, display=False)
            self.execute(
                CellRequest(code, tuple(behind), request.namespace, timeout=request.timeout, setup=setup.number)
            )
            for rank, name in product(behind, everywhere.superseded(setup, request.namespace.values)):
                self.ledger.withdraw(rank, name, lost=False)
            for rank, name in lost:
                self.ledger.withdraw(rank, name, lost=True)
            if not self._healing:
                self.snapshotter.settle()

    def send(self, names: set[str], ranks: tuple[int, ...], namespace: Namespace) -> None:
        """Give the ranks these values of the notebook's, as a cell that reads them would. Their own values stay."""
        written = {name for name in names if any(self.ledger.has_written(rank, name) for rank in ranks)}
        written -= {name for name in written if definitions.is_definition(namespace.values[name])}
        reads = dict.fromkeys(names - written, frozenset[str]())
        self.execute(CellRequest(replace(NO_CODE, cell=global_names.Cell(reads)), ranks, namespace, setup=-1))

    def _load_pushed(self, request: CellRequest) -> CellRequest:
        """A push onto a model that is parallel on every rank loads the values into it. Return what is left to do."""
        values = request.namespace.values
        if outlines := {name: outline for name in request.push if (outline := parallel.outline(values[name]))}:
            models = {name for name in outlines if parallel.is_model(values[name])}
            if isinstance(request.task, Code) and parallel.is_set_up_by(request.task.python, models):
                return request
            answers = self.pool.ask_all(dict.fromkeys(request.ranks, m.FindParallel(outlines))).values()
            if names := tuple(set(outlines).intersection(*answers)):
                pushed = {name: values[name] for name in names}
                task = Values(dict.fromkeys(request.ranks, pushed))
                self.execute(CellRequest(task, request.ranks, request.namespace, leave=names))
                return replace(request, push=tuple(name for name in request.push if name not in names))
        return request

    def _reunite(self, request: CellRequest) -> None:
        """The world has no process group. A cell for some ranks can do without one, to rescue their variables."""
        pool, ranks = self.pool, request.ranks
        rescue = len(ranks) < self.startup.placement.size and pool.down.isdisjoint(ranks)
        if not rescue and pool.launcher.absent() and pool.launcher.expects_return():
            pool.wait_for_nodes()
        if pool.dead():
            raise Died
        if rescue and pool.down:
            return
        lines = self._mend(Fault(rebuild=True), request)
        if not self.usable or (self.repairer.apart and not rescue):
            raise RankCrashed("\n".join(["the cell did not run.", *lines]), min(pool.down, default=0))
        if not self.repairer.apart:
            pool.job.note(*lines)

    def _mend(self, fault: Fault, request: CellRequest) -> list[str]:
        last = self.snapshotter.timeline.last
        groups = (last.groups, last.names_used) if self.pool.dead(self.pool.processes) else ()
        try:
            mended = self.repairer.mend(fault, *groups)
            lines = mended.lines if self._healing else self._recover(mended, fault, request)
        except (RankCrashed, BadOption, KeyboardInterrupt) as failure:
            self.usable = False
            return [f"The ranks are gone, and the next cell starts new ones: {failure} {self.rescue.advice}".strip()]
        return [*filter(None, [mended.why_all]), *lines, *filter(None, [self.rescue.advice])]

    def _recover(self, mended: Mended, fault: Fault, request: CellRequest) -> list[str]:
        """With the process groups working again, bring the survivors in step and fill the new ranks."""
        if mended.damage is None and not mended.new:
            return mended.lines
        self.pool.job.forget_interrupts()
        self._healing = True
        compared = in_step.Outcome([])
        healed: list[str] = []
        try:
            if mended.damage is not None:
                comparison = in_step.Comparison(self.pool, self.ledger, self.snapshotter, mended.damage, fault.raised)
                compared = comparison.bring_in_step(request.namespace, were_waiting=mended.rebuilt)
            if mended.new or compared.corrupt:
                healed = self._heal(mended.new, compared.corrupt, fault, request)
            if healed or compared.changed:
                self.snapshotter.note_change(None)
                self.repairer.reset_models()
        except (Died, RuntimeError, OSError, Explained, undo.Incomplete, KeyboardInterrupt) as error:
            cause = "a rank died" if isinstance(error, Died) else text.shorten(text.summary(error), 300)
            work = f"Healing {text.who(mended.new)}" if mended.new else "Comparing the ranks' replicas"
            return [*mended.lines, *compared.lines, f"{work} failed ({cause}). {replicas.UNDO}"]
        finally:
            self._healing = False
        heading = ["The process group was rebuilt."] if mended.rebuilt and not mended.new else []
        if not compared.lines:
            heading += _intact(set(self.pool.processes), {*mended.new, *mended.unverified})
        if mended.new:
            return [*mended.lines, *compared.lines, *heading, *healed]
        return [*filter(None, [" ".join(heading)]), *mended.lines, *compared.lines, *healed]

    def _heal(self, new: tuple[int, ...], corrupt: frozenset[int], fault: Fault, request: CellRequest) -> list[str]:
        self.startup.follow(new, request.namespace.settings)
        self._catch_up(replace(request, ranks=new))
        stored = [self.snapshotter.timeline.last.records().get(rank, {}) for rank in new]
        read = {name for records in stored for record in records.values() for name in record.reads}
        if read := (read & request.namespace.values.keys()).difference(*stored):
            self.send(read, new, request.namespace)
        healed = Healing(self.pool, self.ledger, self.snapshotter, request.namespace).heal(new, corrupt, fault.serial)
        self.undone += healed.steps
        return healed.lines

    def _profile(self, rank: int, parcel: Parcel) -> Profile:
        profile: Profile = pickling.take(parcel)
        return profile._replace(origin=profile.origin - round(self.pool.launcher.skew(rank) * 1e9))

    def execute(self, request: CellRequest, on_sent: Callable[[], None] = lambda: None) -> CellRecord:
        """Raises the cell's error, if it has one."""
        pool, spill, serial = self.pool, self.startup.spill(), next(serials)
        self.startup.follow(request.ranks, request.namespace.settings)
        packed = request.packed.spilled(spill) if request.packed else tasks.pack(request, spill)
        try:
            with notebook_objects.lock, collector.paused():
                sync, preambles = self._send_variables(request, packed, spill)
            if isinstance(request.task, Code):
                sources.remember(sources.cell_filename(serial), request.task.label, request.task.python)
            profiled = request.ranks if request.profile else ()
            if isinstance(request.task, Code):
                reached = {*sync.needs.names, *(value.label for value in sync.needs.values(request.ranks[0]))}
                self.ledger.stale.in_flux = staleness.likely_changes(
                    request.task.python, reached, request.namespace.values
                )
            on_sent()
            for rank in request.ranks:
                pool.job.set_state(rank, "running")
                self.ledger.ranks[rank].setups |= {request.setup or 0}
            tally = self._groups.begin_cell()
            names = (*request.task.cell.reads, *request.task.cell.stores) if isinstance(request.task, Code) else None
            common = (spill.threshold, request.keep, request.check, profiled, names)
            runs = {
                rank: m.Run(serial, tally, packed.by_rank[rank], preambles[rank], *common) for rank in request.ranks
            }
            self.snapshotter.begin_cell(_step(request, serial))
            self.pauses.running, self.rescue.unsaved = request.ranks, True
            record = Watch(pool, self._groups, runs, request.timeout, self.startup.options).run()
        finally:
            self.pauses.running = ()
            self.ledger.stale.in_flux = set()
            packed.discard()
        with notebook_objects.lock:
            self._note_uses(request, sync, record)
            for rank in request.ranks:
                if rank not in record.finished:
                    sync.record(rank, _presumed(request, record), None, finished=False)
                elif not record.finished[rank].committed:
                    self.ledger.distrust(rank)
                else:
                    assigned = None if rank in record.failures else _assigned(request, rank)
                    sync.record(rank, record.finished[rank].writes, assigned)
                    if request.setup:
                        self.ledger.mark_as_set_up(rank, _stores(request) | set(request.leave))
        writes = [one.writes for one in record.finished.values()]
        bound = frozenset[str]().union(*(one.bound for one in writes), *(one.deleted for one in writes))
        plain = sum(one.plain for one in record.finished.values()) == len(request.ranks)
        self.had_effect = self.had_effect or bool(bound) or not plain
        self.snapshotter.end_cell(bound, frozenset(sync.needs.names), plain=plain, counts=not request.setup)
        pool.job.note(*(note for finished in record.finished.values() for note in finished.notes))
        record.mismatch = record.mismatch or (
            None if self.repairer.apart else unmatched.find(pool, self._groups, record)
        )
        if record.failures or record.mismatch or record.stuck or record.stopped or pool.dead():
            record.discard()
            raise self._fail(record, request, [], serial)
        self._notes.on_loose_models(
            request, {*sync.needs.names, *(one.label for one in sync.needs.values(request.ranks[0]))}
        )
        return record

    def _note_uses(self, request: CellRequest, sync: Sync, record: CellRecord) -> None:
        """Before the ledger learns what the cell wrote."""
        if not request.remember or not isinstance(request.task, Code):
            return
        uses = self.ledger.trail.uses[request.time] = {}
        for rank, finished in record.finished.items():
            written = request.task.cell.assigned.union(finished.writes.bound, finished.writes.deleted)
            uses[rank] = self.ledger.use_of(rank, sync.needs.names)._replace(written=written)

    def _send_variables(
        self, request: CellRequest, packed: tasks.Tasks, spill: Spill
    ) -> tuple[Sync, dict[int, m.Preamble]]:
        if not request.namespace.quiet:
            notebook_objects.sweep()
        self.ledger.observe(request.namespace)
        self.ledger.trail.now = request.time
        needs = Needs(self.ledger, self.pool, request.ranks, request.namespace, request.push)
        (sync := Sync(self.ledger, self.pool, needs, spill)).leave_to_ranks(request.leave)
        patched = [name for name in request.namespace.values if name.startswith(places.PREFIX)]
        reads, assigned = dict.fromkeys((*request.push, *patched), frozenset[str]()), frozenset[str]()
        if isinstance(request.task, Code):
            reads, assigned = request.task.cell.reads | reads, request.task.cell.assigned
            needs.attributes |= request.task.cell.attributes
        needs.read(reads)
        needed = needs.need(packed.definitions)
        # What is pulled must be current too, but what the ranks made is never overwritten on its way home.
        pulled = {parts.split(part)[0] for part in request.pull} - assigned - needs.names.keys()
        needs.read({name: frozenset() for name in pulled if not self.ledger.is_written(name, request.pull_from)})
        needs.complete()
        self._notes.on_what_stays_behind(request, needs.names.keys() & RANK_NAMES)
        return sync, sync.prepare(needed, _stores(request), pulled)

    def _fail(self, record: CellRecord, request: CellRequest, aftermath: list[str], serial: int = -1) -> BaseException:
        pool = self.pool
        dead = {rank: pool.processes[rank] for rank in pool.dead()}
        if record.intrusion and self.startup.options.isolation == "kill":
            self.usable = False
            return RankError(f"{record.intrusion}, so the ranks were ended, and their variables are gone.")
        for rank, failure in record.failures.items():
            if failure.unloadable and not dead and not record.severed:
                return shipment.cannot_unpickle(
                    tasks.named_parts(request, rank), failure.message, pool, rank, self.startup.spill()
                )
        missing = {rank: failure.missing_name for rank, failure in record.failures.items() if failure.missing_name}
        hints = [self.ledger.explain_missing(rank, name, request.namespace) for rank, name in sorted(missing.items())]
        traffic = dict(self._groups.traffic)
        damaged = any(failure.from_group and failure.kind != "Refused" for failure in record.failures.values())
        rebuild = record.severed or damaged or deadlocks.out_of_step(traffic) is not None
        out_of_memory = any(failure.out_of_memory for failure in record.failures.values())
        raised = frozenset(rank for rank in record.failures if record.is_cause(rank))
        aftermath += self._mend(Fault(rebuild, serial, out_of_memory, raised), request)
        if any(torch_text.is_in_pipeline(failure.traceback) for failure in record.failures.values()):
            aftermath.append(f"A pipeline schedule was left in the middle of a step, and cannot go on. {replicas.UNDO}")
        return error_messages.error(record, dead, list(filter(None, hints))[:1], aftermath, request.timeout)


def _intact(ranks: set[int], harmed: set[int]) -> list[str]:
    if not harmed:
        return ["All variables are intact."]
    if ranks <= harmed:
        return []
    return [f"The variables on {text.who(ranks - harmed)} are intact."]


def _step(request: CellRequest, serial: int) -> Step:
    python = request.task.python if isinstance(request.task, Code) else ""
    return Step(serial, request.label, python, request.time, request.ranks)


def _assigned(request: CellRequest, rank: int) -> frozenset[str]:
    if isinstance(request.task, Values):
        return frozenset(request.task.by_rank[rank])
    return request.task.cell.assigned if isinstance(request.task, Code) else frozenset()


def _stores(request: CellRequest) -> frozenset[str]:
    return request.task.cell.stores if isinstance(request.task, Code) else frozenset()


def _presumed(request: CellRequest, record: CellRecord) -> m.Writes:
    """What a rank may have written before it died in this cell: what the code assigns, and what the others wrote."""
    others = [finished.writes for finished in record.finished.values()]
    bound: dict[str, str | None] = dict.fromkeys(_stores(request))
    for writes in others:
        bound |= writes.bound
    edits = [writes.edits for writes in others]
    changed = frozenset[int]().union(*(one.changed for one in edits))
    return m.Writes(bound, frozenset(), (), m.Edits(changed, all(one.complete for one in edits)))
