"""Fills the ranks that have replaced dead ones, as `heal_plan` decides, and says what each got and lost."""

import ast
import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import TypeGuard

from .._base import text
from .._pool.pool import Pool
from .._protocol import snapshots as s
from .._protocol.stored_bytes import Sources
from .._serialize import global_names
from .._variables.ledger import RANK_NAMES, Ledger, Origin, Slot
from .._variables.notebook_objects import Namespace
from . import graph, heal_plan, restoring, undo
from .heal_plan import HealPlan, Situation
from .points import Point, RankState, Step, chunks_of, listed
from .restoring import RestoreOrder, public
from .snapshotter import Snapshotter

_log = logging.getLogger(__name__)

_CODE = frozenset({s.DEFINITION, s.IMPORT})
_DEFINING = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Healing:
    def __init__(self, pool: Pool, ledger: Ledger, snapshotter: Snapshotter, namespace: Namespace) -> None:
        self._pool = pool
        self._ledger = ledger
        self._snapshotter = snapshotter
        self._namespace = namespace
        self._point = snapshotter.timeline.last

    def heal(self, new: Collection[int], fatal: int) -> undo.TimelineMove:
        """Fill the `new` ranks. With no survivor, that is the last snapshot. `fatal` numbers the failed cell."""
        now = restoring.survey(self._pool, self._ledger, self._pool.processes)
        stored = {rank: state for rank, state in self._point.ranks.items() if state.store == now[rank].store}
        survivors = {rank: state for rank, state in now.items() if rank not in new}
        can_go_back = len(stored) == len(now)
        _log.debug("Healing ranks %s. With a snapshot: %s.", list(new), list(stored))
        if can_go_back and not survivors:
            return self._take_all_back(new)
        self._note_deletions(new, survivors)
        plans = {}
        orders = {}
        with ExitStack() as exports:
            for rank in new:
                own = stored.get(rank, RankState.empty())
                plans[rank] = heal_plan.plan(self._situation(rank, own, survivors, fatal), self._snapshotter.evidence)
                orders[rank] = self._order(rank, plans[rank], own, survivors, exports)
            outcomes = restoring.restore(self._pool, self._ledger, orders, self._namespace)
        self._snapshotter.note_change()
        for rank, plan in plans.items():
            _log.debug(
                "Rank %s got %s variables from its snapshot, and parts of %s and all of %s from rank %s.",
                rank,
                len(plan.kept),
                len(plan.parts),
                len(plan.whole),
                plan.donor,
            )
        lines = self._report(plans, orders, outcomes)
        is_damaged = bool(self._lost(new)) or any(plan.stale for plan in plans.values())
        if is_damaged:
            lines.append(_advice(self._point, can_go_back))
        elif self._point.has_variables_of(survivors):  # the cell changed nothing, so `undo` passes over it
            self._point.steps = [step for step in self._point.steps if step.serial != fatal]
        return undo.TimelineMove([], lines)

    def _take_all_back(self, new: Collection[int]) -> undo.TimelineMove:
        _log.debug("All ranks go back to the last snapshot.")
        lines = [f"All ranks were replaced, and are back at their snapshot from {self._point}."]
        lines += undo.go_to(self._pool, self._ledger, self._snapshotter, self._point, self._namespace)
        steps = self._snapshotter.timeline.go_back(self._point, can_redo=False)
        self._snapshotter.note_change()
        if len(steps) > 1:
            lines.append(f"That undid {listed(steps)}.")
        if lost := self._lost(new):
            lines.append(f"They lost {text.names(lost)}.")
        undone = list(steps)
        inside = self._point.inside
        if inside is not None:  # The part of that cell which came before the point is not undone.
            undone = [step for step in steps if step.identity != inside.identity]
        return undo.TimelineMove(undone, [" ".join(lines)])

    def _note_deletions(self, new: Iterable[int], survivors: Mapping[int, RankState]) -> None:
        """A name that all survivors deleted in the fatal cell is no loss."""
        for rank in new:
            for name in self._ledger.lost_names(rank):
                slots = [state.slots.get(name) for state in survivors.values()]
                deleted = list(filter(_is_deleted, slots))
                if deleted and len(deleted) == len(slots):
                    self._ledger.restore_slot(rank, name, deleted[0], self._namespace)

    def _situation(self, rank: int, own: RankState, survivors: Mapping[int, RankState], fatal: int) -> Situation:
        steps = [step for step in self._point.steps if rank in step.ranks]
        set_up = {name for name, slot in own.slots.items() if slot.set_up}
        lost = {name for name in self._ledger.ranks[rank].slots if self._ledger.is_lost(rank, name)}
        assigned = {name for step in steps for name in step.bound}
        earlier_steps = [step for step in steps if step.serial != fatal]
        defined: set[str] = set()
        for state in survivors.values():
            defined |= _definitions(steps, state)
        return Situation(
            rank=rank,
            own=own.records,
            last=self._point.records(),
            survivors={survivor: state.records for survivor, state in survivors.items()},
            wanted=lost | set_up,
            assigned=assigned,
            touched=_touched(own, earlier_steps),
            defined=defined,
        )

    def _order(
        self, rank: int, plan: HealPlan, own: RankState, survivors: Mapping[int, RankState], exports: ExitStack
    ) -> RestoreOrder:
        """Turn a rank's plan into a request, and have the donor export the bytes that the rank's own store lacks.

        The request needs the records of all that the planned variables hold. Of those, `loaded` come from the rank's
        snapshot, `lent` come from the donor, and `updated` are loaded first and then get parts of the donor's.
        """
        ledger = self._ledger
        donor = RankState.empty() if plan.donor is None else survivors[plan.donor]
        wanted = {name for name in plan.kept if ledger.is_lost(rank, name)}
        wanted |= plan.kept - own.slots.keys()
        wanted |= {name for name in plan.kept & own.slots.keys() if own.slots[name].set_up}
        loaded = restoring.with_needs(wanted, own.records)
        updated = plan.parts.keys() & loaded
        lent = restoring.with_needs(updated | plan.whole, donor.records)
        # What a borrowed variable holds is the rank's own, if it has that.
        loaded = restoring.with_needs(loaded | (lent & plan.kept), own.records)
        updated = plan.parts.keys() & loaded
        lent = restoring.with_needs(lent | updated, donor.records)

        slots = {name: donor.slots.get(name) for name in lent - loaded}
        slots |= {name: own.slots.get(name) for name in loaded}
        slots |= {name: donor.slots.get(name) for name in updated | plan.whole}
        known_slots = {name: slot for name, slot in slots.items() if slot is not None}
        copies = {name for name, slot in known_slots.items() if slot.origin is Origin.COPY}
        copies -= ledger.ranks[rank].slots.keys()
        bound = wanted | plan.whole | copies
        order = tuple(dict.fromkeys((*donor.records, *own.records)))
        records = {name: own.records[name] for name in loaded}
        borrowed = {name: donor.records[name] for name in lent}
        sources = self._snapshotter.sources(own.store, chunks_of([*records.values(), *borrowed.values()]))
        lacking = {chunk: size for chunk, size in chunks_of(borrowed.values()).items() if chunk not in sources.places}
        if plan.donor is not None:
            export = exports.enter_context(restoring.exported(self._pool, plan.donor, lacking))
            sources = Sources(sources.places | export.places, export.parcels)

        bind = tuple(name for name in order if name in bound)
        request = s.Restore(
            records=records,
            bind=bind,
            sources=sources,
            order=order,
            borrowed=borrowed,
            borrowed_parts=frozenset(part for name in updated for part in plan.parts[name]),
            borrowed_whole=frozenset(plan.whole | (copies - loaded)),
        )
        unmerged = {token for name in loaded - updated for token in own.records[name].twins}
        twins = own.twins | donor.twins | {token: own.twins[token] for token in unmerged & own.twins.keys()}
        return RestoreOrder(request, {name: slots[name] for name in bound if slots[name]}, twins)

    def _lost(self, ranks: Iterable[int]) -> frozenset[str]:
        """Return the variables that these ranks have lost to a crash. Those that a resize dropped do not count."""
        lost = set()
        for rank in ranks:
            slots = self._ledger.ranks[rank].slots
            lost |= {name for name in self._ledger.lost_names(rank) if not slots[name].resized}
        return public(lost)

    def _report(
        self, plans: Mapping[int, HealPlan], orders: Mapping[int, RestoreOrder], outcomes: Mapping[int, s.Restored]
    ) -> list[str]:
        reports = {rank: self._report_on(rank, plans[rank], orders[rank].request, outcomes.get(rank)) for rank in plans}
        lines = []
        for report, ranks in text.alike(reports).items():
            verb = "was" if len(ranks) == 1 else "were"
            lines.append(f"{text.who(ranks).capitalize()} {verb} replaced{report}")
        return [*lines, *restoring.failures(outcomes), *restoring.placeholders(outcomes)]

    def _report_on(self, rank: int, plan: HealPlan, request: s.Restore, outcome: s.Restored | None) -> str:
        back = set(request.bind) - outcome.failed.keys() if outcome else set()
        back = {name for name in back if not self._ledger.is_copy(rank, name)}
        records = request.records | request.borrowed
        from_donor = back & (plan.whole | restoring.with_holders(plan.parts, request.records))
        snapshot = f"the snapshot at {self._point}" if self._point.inside else f"the snapshot {self._point}"
        gains = [_gain(from_donor, records, f"rank {plan.donor}"), _gain(back - from_donor, records, snapshot)]
        report = ""
        if any(gains):
            report = f", and got {', and '.join(filter(None, gains))}"
        if lost := self._lost([rank]):
            report += f", {'but' if report else 'and'} lost {text.names(lost)}"
        return " ".join([f"{report}.", *_caveats(plan, back, records)])


def _is_deleted(slot: Slot | None) -> TypeGuard[Slot]:
    return slot is not None and slot.deleted


def _gain(names: Collection[str], records: Mapping[str, s.VariableRecord], source: str) -> str:
    code = {name for name in names if records[name].traits & _CODE}
    kinds = []
    if data := public(set(names) - code):
        kinds.append(text.names(data))
    if code:
        kinds.append("definitions")
    if s.PROCESS in names:
        kinds.append("random state")
    if not kinds:
        return ""
    return f"{text.joined(kinds)} from {source}"


def _caveats(plan: HealPlan, back: set[str], records: Mapping[str, s.VariableRecord]) -> list[str]:
    """What the rank has without being sure of it, and what it might have had."""
    lines = []
    if stale := {graph.label(*part) for part in plan.stale}:
        lines.append(f"It lost the later changes to {text.names(stale, 5)}, which no other rank is known to share.")
    unsure = {name for name in public(plan.whole & back) if not _follows_ddp(records[name])}
    if unsure := unsure | public(plan.presumed & back):
        lines.append(
            f"No snapshot has shown whether all of {text.names(unsure)} is the same on every rank. "
            f"Whatever in it was not is now rank {plan.donor}'s."
        )
    if unproven := public(plan.unproven):
        lines.append(f"No snapshot has shown whether {text.names(unproven)} moved in step with rank {plan.donor}'s.")
    return lines


def _follows_ddp(record: s.VariableRecord) -> bool:
    """Whether it is code, or no more than one of torch's optimizers, schedulers or scalers."""
    ties = {tie for tie, _ in record.ties.values()}
    return bool(record.traits & _CODE) or ties == {s.Tie.FOLLOWS}


def _advice(point: Point, can_go_back: bool) -> str:
    if not can_go_back or not point.steps:
        return "Assign what was lost again."
    if point.automatic is not None:
        return f"Assign what was lost again, or take all ranks back to {point}."
    command = "undo" if len(point.steps) == 1 else f"undo {len(point.steps)}"
    return f"Assign what was lost again, or take all ranks back to {point} with `%distributed {command}`."


def _touched(own: RankState, steps: list[Step]) -> set[str]:
    """Return the variables that these cells, which ended without a snapshot, may have changed."""
    read = restoring.with_needs({name for step in steps for name in step.read} & own.records.keys(), own.records)
    changeable = {name for name in read if not own.records[name].traits & {*_CODE, s.ATOM}}
    return changeable.union(*(step.bound for step in steps))


def _definitions(steps: Iterable[Step], survivor: RankState) -> set[str]:
    """The imports, functions and classes of these cells that cannot have come out differently on another rank."""
    imports = {name for name, record in survivor.records.items() if s.IMPORT in record.traits}
    written = {name for name in survivor.slots if survivor.is_written(name)}
    found: set[str] = set()
    for step in steps:
        found -= step.bound
        for statement in ast.parse(step.python).body:
            if isinstance(statement, ast.Expr):
                continue
            cell = global_names.of_cell(ast.unparse(statement))
            varying = cell.reads.keys() & (RANK_NAMES | (written - found))
            if isinstance(statement, _DEFINING) and varying <= imports:
                found |= cell.stores
            else:
                found -= cell.stores
    return {name for name in found & survivor.records.keys() if survivor.records[name].traits & _CODE}
