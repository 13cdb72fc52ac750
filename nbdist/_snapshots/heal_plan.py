"""Decides what a new rank gets: its own last snapshot, with the replicas that have moved on taken from a survivor.

It is a three-way merge, part by part. What the survivors have not changed since the snapshot is taken to be unchanged
on the dead rank too. What they have changed is either a replica, or out of date.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .._protocol import snapshots as s
from .._protocol.snapshots import Part, Use
from . import evidence
from .evidence import Evidence, Records, Sharing
from .restoring import is_sharded, with_holders, with_needs


class Situation(NamedTuple):
    rank: int
    own: Records  # its snapshot
    last: Mapping[int, Records]  # every rank's snapshot
    survivors: Mapping[int, Records]  # as they are now
    wanted: Collection[str]  # the variables that the dead rank had written
    assigned: Collection[str] = ()  # by the cells since the snapshot
    touched: Collection[str] = ()  # what a cell that ended without a snapshot may have changed on the dead rank
    defined: Collection[str] = ()  # the code that those cells defined alike on all ranks


@dataclass
class HealPlan:
    donor: int | None = None
    kept: set[str] = field(default_factory=set)  # the variables that start from the rank's own snapshot
    parts: dict[str, set[Part]] = field(default_factory=dict)  # by variable, what those take from the donor
    whole: set[str] = field(default_factory=set)  # the variables that are the donor's, having no snapshot
    stale: set[Part] = field(default_factory=set)  # the parts of kept variables that are out of date
    presumed: set[str] = field(default_factory=set)  # taken from the donor with no evidence
    unproven: set[str] = field(default_factory=set)  # lost, though they may be replicas


def plan(situation: Situation, known: Evidence) -> HealPlan:
    """Decide for each variable whether the new rank gets its own snapshot, parts of a survivor's, or nothing.

    `known` is what the snapshots have shown about which parts are replicas.
    """
    result = HealPlan(_choose_donor(situation))
    donors = situation.survivors.get(result.donor, {}) if result.donor is not None else {}
    result.whole = _borrowed_whole(situation, donors)
    stale: dict[str, set[Part]] = {}
    unverified = {name for name in situation.touched if not known.moves_in_step(name)}
    for name in situation.own.keys() - result.whole:
        changed = _changed_on_survivors(situation, name)
        if changed is None:
            unverified.add(name)
        elif changed and name in donors:
            stale[name] = _take_replicas(result, name, changed, donors[name], situation, known)
        else:
            stale[name] = changed
    # Only what the rank had written can be stale. That leaves out the notebook's values and the random generators.
    for name, parts in list(stale.items()):
        if not parts or name not in situation.wanted:
            del stale[name]
    lost = _lost(situation.own, stale, unverified.intersection(situation.wanted) - result.whole)
    result.kept = situation.own.keys() - lost - result.whole
    for name in with_needs(result.kept, situation.own) & stale.keys():
        result.stale |= stale[name]
    result.unproven &= lost - with_holders(_partitioned(situation.own), situation.own)
    result.presumed &= result.kept
    return result


def _partitioned(records: Records) -> list[str]:
    return [name for name, record in records.items() if is_sharded(record)]


def _choose_donor(situation: Situation) -> int | None:
    """The survivor that has the most DDP replicas in common with the rank."""

    def common(survivor: int) -> int:
        return sum(_ties_with(situation.rank, record) for record in situation.survivors[survivor].values())

    return max(sorted(situation.survivors), key=common, default=None)


def _ties_with(rank: int, record: s.VariableRecord) -> int:
    """Count the parts of another rank's record that DDP keeps alike with this rank's."""
    return sum(rank in members for _, members in record.ties.values())


def _borrowed_whole(situation: Situation, donors: Records) -> set[str]:
    """The code, and the DDP models with what trains them, that were made since the snapshot."""
    new = donors.keys() - situation.own.keys()
    new |= donors.keys() & situation.assigned
    found = new.intersection(situation.defined)
    for name in new:
        held = [donors[other] for other in with_needs([name], donors)]
        is_tied = any(_ties_with(situation.rank, record) for record in held)
        if is_tied and all(_is_fit_to_borrow(donors[other]) for other in with_needs([name], donors) & new):
            found.add(name)
    found &= set(situation.wanted)
    if s.SETTINGS in donors and s.SETTINGS not in situation.own:
        found.add(s.SETTINGS)
    return found


def _is_fit_to_borrow(record: s.VariableRecord) -> bool:
    """Whether another rank's value would do. A sampler or a shard would not, nor weights that DDP does not sync."""
    untied = [path for path in record.paths(Use.WEIGHT) if (path, s.EVERY_STEP) not in record.ties]
    return not untied and not record.paths(Use.PLACED) and not record.paths(Use.SHARD)


def _changed_on_survivors(situation: Situation, name: str) -> set[Part] | None:
    """Return the parts of a variable that any survivor has changed since the snapshot, in objects that it had then.

    Return None if a survivor has gained or lost the whole variable.
    """
    changed: set[Part] = set()
    for survivor, now in situation.survivors.items():
        then = situation.last.get(survivor, {})
        if (name in then) != (name in now):
            return None
        if name in now and (parts := evidence.changed_parts(then[name], now[name])):
            lasting = evidence.paths_of(then[name]) & evidence.paths_of(now[name])
            changed |= {part for part in parts if part[0] in lasting}
    return changed


def _take_replicas(
    result: HealPlan, name: str, changed: set[Part], donated: s.VariableRecord, situation: Situation, known: Evidence
) -> set[Part]:
    """Plan to take from the donor those changed parts that are replicas. Return the others, which stay stale."""
    if name == s.SETTINGS:  # a cell runs on all ranks, and sets the same on each
        result.parts[name] = changed
        return set()
    verdicts = known.judge(name, changed, donated, situation.rank, situation.last)
    taken = {part for part, verdict in verdicts.items() if verdict in (Sharing.REPLICA, Sharing.PRESUMED)}
    if taken:
        result.parts[name] = taken
    if Sharing.PRESUMED in verdicts.values():
        result.presumed.add(name)
    if Sharing.UNKNOWN in verdicts.values() and Sharing.OWN not in verdicts.values():
        result.unproven.add(name)
    return changed - taken


def _lost(own: Records, stale: Mapping[str, set[Part]], unverified: set[str]) -> set[str]:
    """Return the variables that the rank does not get back, so that using them raises and gives no stale result.

    A variable with weights is the exception. It is lost only if the weights themselves may be stale.
    """
    unsound = set()
    for name, parts in stale.items():
        trained = own[name].paths(Use.WEIGHT) | own[name].paths(Use.SHARD)
        if any(path in trained for path, _ in parts):
            unsound.add(name)
    # Weights that no survivor has a replica of may have changed on the dead rank alone.
    for name in unverified & own.keys():
        if own[name].paths(Use.WEIGHT) and not own[name].ties:
            unsound.add(name)
    with_weights = with_holders((name for name, record in own.items() if record.paths(Use.WEIGHT)), own)
    out_of_date = with_holders(stale.keys() | unverified & own.keys(), own)
    return (with_holders(unsound, own) | (out_of_date - with_weights)) - {s.PROCESS, s.SETTINGS}
