"""Makes a world usable again after a fault, and writes the error that tells the user about it.

There are three steps. The `Repairer` replaces dead ranks and rebuilds the process groups. Then `in_step` makes the
survivors' replicas equal again. Last, `healing` gives the new ranks their variables. Each step returns lines for the
end of the error's message.
"""

import logging
from dataclasses import replace
from typing import Protocol

from .._base import text
from .._base.errors import BadOption, Explained, RankCrashed, RankError
from .._collectives.groups import Groups
from .._compat import torch_text
from .._faults import deadlocks, error_messages, replicas
from .._faults.cell_record import CellRecord
from .._faults.repair import STEP_TIMEOUT, Fault, Mended, Repairer
from .._pool.pool import Died, Pool
from .._pool.startup import Startup
from .._protocol import snapshots as s
from .._snapshots import in_step, undo
from .._snapshots.healing import Healing
from .._snapshots.points import Step, listed, survey_of
from .._snapshots.snapshotter import Snapshotter
from .._variables import shipment
from .._variables.ledger import Ledger
from .._variables.notebook_objects import Namespace
from . import tasks
from .handover import Journal
from .requests import CellRequest
from .rescue import Rescue

_log = logging.getLogger(__name__)

MOST_WORK_LOST = 30.0  # the seconds of cells over which a failed repair may go back unasked


class RecoveringWorld(Protocol):
    """The part of `CellRunner` that recovery uses. To heal a rank, it has to run cells of its own."""

    pool: Pool
    startup: Startup
    ledger: Ledger
    groups: Groups
    repairer: Repairer
    snapshotter: Snapshotter
    rescue: Rescue
    journal: Journal
    is_in_pause: bool

    def catch_up(self, request: CellRequest) -> None: ...

    def send(self, names: set[str], ranks: tuple[int, ...], namespace: Namespace) -> None: ...


class Recovery:
    def __init__(self, world: RecoveringWorld) -> None:
        self._world = world
        self._pool = world.pool
        self._ledger = world.ledger
        self._repairer = world.repairer
        self._snapshotter = world.snapshotter
        self.is_usable = True  # once it is False, the ranks are ended, and the next cell starts new ones
        self.is_healing = False  # a fault in one of healing's own cells is repaired, but starts no second healing
        self.has_set_up_ranks = True  # The latest new ranks got through their `--everywhere` cells.
        self.undone: list[Step] = []  # the cells that a crash has undone, and that the history has yet to drop

    def take_undone(self) -> list[Step]:
        """Return the cells that a crash has undone since the last call, so that the history can drop them."""
        undone = self.undone
        self.undone = []
        return undone

    def after_failed_cell(self, record: CellRecord, request: CellRequest, serial: int) -> BaseException:
        """Recover from whatever went wrong in a cell. Return the error to raise."""
        dead = {rank: self._pool.processes[rank] for rank in self._pool.dead()}
        if record.intrusion and self._world.startup.options.isolation == "kill":
            self.is_usable = False
            return RankError(f"{record.intrusion}, so the ranks were ended, and their variables are gone.")
        for rank, failure in record.failures.items():
            if failure.unloadable and not dead and not record.severed:
                parts = tasks.named_parts(request, rank)
                return shipment.cannot_unpickle(parts, failure.message, self._pool, rank, self._world.startup.spill())

        hints = self._explain_missing_names(record, request.namespace)
        out_of_memory = any(failure.out_of_memory for failure in record.failures.values())
        raised = frozenset(filter(record.is_cause, record.failures))
        fault = Fault(rebuild=self._needs_new_groups(record), serial=serial, out_of_memory=out_of_memory, raised=raised)
        aftermath = self._mend(fault, request)
        if any(torch_text.is_in_pipeline(failure.traceback) for failure in record.failures.values()):
            aftermath.append(f"A pipeline schedule was left in the middle of a step, and cannot go on. {replicas.UNDO}")
        return error_messages.error(record, dead, hints[:1], aftermath, request.flags.timeout)

    def after_death_outside_cell(self, request: CellRequest, when: str) -> BaseException:
        """Recover from a rank's death just before or after a cell. `when` says which. Return the error to raise."""
        record = CellRecord(request.ranks)
        dead = {rank: self._pool.processes[rank] for rank in self._pool.dead()}
        aftermath = self._mend(Fault(rebuild=self._needs_new_groups(record)), request)
        return error_messages.error(record, dead, [], [when, *aftermath], request.flags.timeout)

    def reunite(self, request: CellRequest) -> None:
        """Before a cell, try again to give a process group to a world that an earlier fault left without one.

        A cell for only some ranks may run without a group, so that the user can still get at the survivors' variables.
        """
        pool = self._pool
        is_for_some = len(request.ranks) < self._world.startup.placement.size
        can_run_apart = (is_for_some or self._repairer.is_beyond_repair) and pool.down.isdisjoint(request.ranks)
        if not can_run_apart and pool.launcher.absent() and pool.launcher.expects_return():
            pool.wait_for_nodes()
        if pool.dead():
            raise Died
        if can_run_apart and pool.down:
            return
        lines = self._mend(Fault(rebuild=True), request)
        if not self.is_usable or (self._repairer.apart and not can_run_apart):
            raise RankCrashed("\n".join(["the cell did not run.", *lines]), min(pool.down, default=0))
        if not self._repairer.apart:
            pool.job.note(*lines)

    def undo_on_new_ranks(self, request: CellRequest, count: int) -> undo.TimelineMove:
        """Carry out an `undo` in a world that is beyond repair, where it is the user's leave to end the ranks."""
        timeline = self._snapshotter.timeline
        self._snapshotter.give_up()
        point = undo.target([point for point in timeline.points if point.ranks], count, self._snapshotter.trouble)
        steps = timeline.go_back(point, can_redo=False)
        self._pool.kill_all("to restart it", STEP_TIMEOUT)
        lines = self._mend(Fault(rebuild=True), request)
        return undo.TimelineMove(steps, [f"Undid {listed(steps)}.", *lines])

    def _is_work_at_stake(self, survivors: list[int]) -> bool:
        """Whether going back to the last snapshot would lose more than a moment's work, or any variable of tensors."""
        last = self._snapshotter.timeline.last
        if sum(step.seconds for step in last.steps) > MOST_WORK_LOST:
            return True
        requests = {}
        for rank in survivors:
            written = survey_of(self._ledger.ranks[rank]).names
            requests[rank] = s.ListVariables(written - last.records().get(rank, {}).keys())
        listings = self._pool.consult(requests, STEP_TIMEOUT).values()
        if len(listings) < len(requests):
            return True
        return any(variable.devices for listing in listings for variable in listing.values())

    def _explain_missing_names(self, record: CellRecord, namespace: Namespace) -> list[str]:
        """For the ranks that raised a NameError, say why they lack the name, where the ledger knows."""
        hints = []
        for rank in sorted(record.failures):
            name = record.failures[rank].missing_name
            if name and (hint := self._ledger.explain_missing(rank, name, namespace)):
                hints.append(hint)
        return hints

    def _needs_new_groups(self, record: CellRecord) -> bool:
        """A group cannot be used again if it was cut, if it raised, or if its ranks issued different collectives."""
        if record.severed:
            return True
        if any(failure.from_group and failure.kind != "Refused" for failure in record.failures.values()):
            return True
        return deadlocks.out_of_step(dict(self._world.groups.traffic)) is not None

    def _mend(self, fault: Fault, request: CellRequest) -> list[str]:
        """Take all three steps. If no working ranks can be had, mark the world as unusable."""
        _log.debug("Recovering from %s.", fault)
        last = self._snapshotter.timeline.last
        if fault.rebuild or self._pool.dead(self._pool.processes):
            self._world.journal.unsettle()
        try:
            if self._pool.dead(self._pool.processes):
                # There may be no survivor to say which groups there were, but the last snapshot knows.
                mended = self._repairer.mend(fault, last.groups, last.names_used, self._is_work_at_stake)
            else:
                mended = self._repairer.mend(fault, (), 1, self._is_work_at_stake)
            if self.is_healing:
                lines = list(mended.lines)
            else:
                lines = list(self._restore_variables(mended, fault, request))
        except (RankCrashed, BadOption, KeyboardInterrupt) as failure:
            _log.debug("The ranks could not be recovered.", exc_info=True)
            self.is_usable = False
            advice = self._world.rescue.advice
            return [f"The ranks are gone, and the next cell starts new ones: {failure} {advice}".strip()]
        if mended.why_all:
            lines.insert(0, mended.why_all)
        if self._world.rescue.advice:
            lines.append(self._world.rescue.advice)
        return lines

    def _restore_variables(self, mended: Mended, fault: Fault, request: CellRequest) -> list[str]:
        """With the process groups working again, bring the survivors in step and fill the new ranks."""
        if mended.damage is None and not mended.new:
            return mended.lines
        self._pool.job.forget_interrupts()
        self.is_healing = True
        compared = in_step.ComparisonResult([])
        healed: list[str] = []
        try:
            # In a pause, what differs between the ranks is the paused cell's doing, unless this one has trained.
            if mended.damage is not None and (mended.damage.trained or not self._world.is_in_pause):
                comparison = in_step.Comparison(
                    self._pool, self._ledger, self._snapshotter, mended.damage, fault.raised
                )
                compared = comparison.bring_in_step(request.namespace, were_waiting=mended.rebuilt)
            if mended.new and not self._world.is_in_pause:  # The paused cell's own recovery heals them.
                healed = self._heal(mended.new, fault, request)
            if healed or compared.changed:
                self._snapshotter.note_change()
                self._repairer.reset_models()
        except (Died, RuntimeError, OSError, Explained, undo.Incomplete, KeyboardInterrupt) as error:
            _log.debug("The ranks' variables could not be restored.", exc_info=True)
            return [*mended.lines, *compared.lines, _why_not_restored(mended, error)]
        finally:
            self.is_healing = False
        return self._report(mended, compared.lines, healed)

    def _heal(self, new: tuple[int, ...], fault: Fault, request: CellRequest) -> list[str]:
        """Prepare the new ranks as the dead ones were prepared, and then give them their variables."""
        namespace = request.namespace
        self.has_set_up_ranks = False
        self._world.startup.follow(new, namespace.settings)
        self._world.catch_up(replace(request, ranks=new))
        self.has_set_up_ranks = True
        if names := self._read_while_restoring(new, namespace):
            self._world.send(names, new, namespace)
        healed = Healing(self._pool, self._ledger, self._snapshotter, namespace).heal(new, fault.serial)
        self.undone += healed.steps
        return healed.lines

    def _read_while_restoring(self, ranks: tuple[int, ...], namespace: Namespace) -> set[str]:
        """The notebook's variables that a `__setstate__` or the like may read, and that the snapshots lack."""
        snapshots = self._snapshotter.timeline.last.records()
        read: set[str] = set()
        stored: set[str] = set()
        for rank in ranks:
            for name, record in snapshots.get(rank, {}).items():
                stored.add(name)
                read |= record.reads
        return (read & namespace.values.keys()) - stored

    def _report(self, mended: Mended, compared: list[str], healed: list[str]) -> list[str]:
        """Put the three steps' lines in order, and say whose variables came to no harm."""
        intact = []
        if not compared:
            intact = _intact(set(self._pool.processes), {*mended.new, *mended.unverified})
        if mended.new:
            return [*mended.lines, *compared, *intact, *healed]
        heading = intact
        if mended.rebuilt:
            heading = ["The process group was rebuilt.", *intact]
        lines = [*mended.lines, *compared, *healed]
        if heading:
            lines.insert(0, " ".join(heading))
        return lines


def _why_not_restored(mended: Mended, error: BaseException) -> str:
    if isinstance(error, Died):
        cause = "a rank died"
    else:
        cause = text.shorten(text.summary(error), 300)
    if mended.new:
        work = f"Healing {text.who(mended.new)}"
    else:
        work = "Comparing the ranks' replicas"
    return f"{work} failed ({cause}). {replicas.UNDO}"


def _intact(ranks: set[int], harmed: set[int]) -> list[str]:
    if not harmed:
        return ["All variables are intact."]
    if ranks <= harmed:
        return []
    return [f"The variables on {text.who(ranks - harmed)} are intact."]
