"""The one rule for replicas: which parts of the ranks' variables move in step, and which are each rank's own.

A part is a replica if it was equal on all ranks at two snapshots between which it changed. A part that has differed is
a rank's own. Until the snapshots have shown either, only DDP's ties are known. Survivors that agree prove nothing,
since with two ranks they always do.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto

from .._protocol import snapshots as s
from .._protocol.snapshots import Part, Tie, VariableRecord

Records = Mapping[str, VariableRecord]  # one rank's


class Sharing(Enum):
    REPLICA = auto()
    PRESUMED = auto()  # to be a replica, because it belongs to an optimizer of DDP parameters
    OWN = auto()
    UNKNOWN = auto()


def verdict(tie: Tie | None, *, moved_in_step: bool, ever_differed: bool, last_differed: bool) -> Sharing:
    if tie in (Tie.EQUAL, Tie.SHARED) or moved_in_step:
        return Sharing.REPLICA
    if tie is None:
        return Sharing.OWN if ever_differed else Sharing.UNKNOWN
    # The name may have stood for another optimizer before, so only the last snapshot counts against a tie.
    if last_differed:
        return Sharing.OWN
    return Sharing.REPLICA if tie is Tie.FOLLOWS else Sharing.PRESUMED


def changed_parts(old: VariableRecord, new: VariableRecord) -> set[Part]:
    """Those that differ, or that only one of the two has."""
    found = {(path, s.BYTES) for path, _ in old.regions.items() ^ new.regions.items()}
    if old.graph != new.graph:
        found.update(part for part, _ in old.digests.items() ^ new.digests.items())
    return found


def differing_parts(records: Sequence[VariableRecord]) -> set[Part]:
    found: set[Part] = set()
    for other in records[1:]:
        found |= changed_parts(records[0], other)
    return found


def parts_of(record: VariableRecord) -> set[Part]:
    return record.digests.keys() | {(path, s.BYTES) for path in record.regions}


def paths_of(record: VariableRecord) -> set[str]:
    return {path for path, _ in record.digests} | record.regions.keys()


def tie_of(part: Part, record: VariableRecord, rank: int) -> tuple[Tie | None, tuple[int, ...]]:
    """With the ranks that it holds for, if `rank` is one of them."""
    found = record.ties.get(part) or record.ties.get((part[0], s.EVERY_STEP))
    if found is None or rank not in found[1]:
        return None, ()
    return found


class Evidence:
    def __init__(self) -> None:
        self._in_step: dict[str, set[Part]] = {}  # by variable
        self._differed: dict[str, set[Part]] = {}
        self.changed_in_place: set[str] = set()  # the variables that have changed since they were assigned

    def learn(self, before: Sequence[Records], after: Sequence[Records], assigned: Collection[str]) -> None:
        """From two successive snapshots, and the names that cells assigned between them."""
        names = {name for records in after for name in records}
        for name in (self._in_step.keys() | self._differed.keys() | self.changed_in_place) - names:
            self._forget(name)
        for name in names:
            old = [records[name] for records in before if name in records]
            new = [records[name] for records in after if name in records]
            if [record.content for record in old] == [record.content for record in new]:
                continue
            if name in assigned and s.ATOM not in new[0].traits:
                self._forget(name)
            if old and name not in assigned:
                self.changed_in_place.add(name)
            if len(new) == len(after) > 1:
                self._compare(name, old, new)

    def _compare(self, name: str, old: Sequence[VariableRecord], new: Sequence[VariableRecord]) -> None:
        differed = self._differed.setdefault(name, set())
        in_step = self._in_step.setdefault(name, set())
        differed |= differing_parts(new)
        if len(old) == len(new):
            # A part that is new has not changed. Every metric begins as zero on all ranks.
            changed = changed_parts(old[0], new[0]) & parts_of(old[0]) & parts_of(new[0])
            in_step |= changed - differing_parts(old)
        in_step -= differed

    def _forget(self, name: str) -> None:
        self._in_step.pop(name, None)
        self._differed.pop(name, None)
        self.changed_in_place.discard(name)

    def knows_replicas(self) -> bool:
        return any(self._in_step.values())

    def moves_in_step(self, name: str) -> bool:
        """Whether the variable has changed, and only ever alike on all ranks."""
        return bool(self._in_step.get(name)) and not self._differed.get(name)

    def judge(
        self, name: str, parts: Iterable[Part], record: VariableRecord, rank: int, last: Mapping[int, Records]
    ) -> dict[Part, Sharing]:
        """Whether `rank` has a replica of these parts of another rank's `record`. `last` is the last snapshot."""
        differing_among: dict[tuple[int, ...], set[Part]] = {}
        verdicts = {}
        for part in parts:
            tie, members = tie_of(part, record, rank)
            if members not in differing_among:
                then = [last[member][name] for member in members if name in last.get(member, ())]
                differing_among[members] = differing_parts(then)
            verdicts[part] = verdict(
                tie,
                moved_in_step=part in self._in_step.get(name, ()),
                ever_differed=part in self._differed.get(name, ()),
                last_differed=part in differing_among[members],
            )
        return verdicts
