"""After a fault, brings the replicas of the ranks that live back in step, and names what still differs."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from .._base import text
from .._faults.replicas import UNDO, Damage
from .._pool.pool import Pool
from .._protocol import snapshots as s
from .._protocol.snapshots import Part, Tie
from .._protocol.stored_bytes import Sources
from .._variables.ledger import Ledger, Slot
from .._variables.notebook_objects import Namespace
from . import evidence, graph, restoring
from .evidence import Evidence, Records, Sharing
from .points import RankState, chunks_of
from .restoring import RestoreOrder, public
from .snapshotter import Snapshotter

_log = logging.getLogger(__name__)


class ComparisonResult(NamedTuple):
    lines: list[str]  # for the user. There are none if all variables are intact
    changed: bool = False  # whether any replica was overwritten


class ReplicaGap(NamedTuple):
    """How one rank's variables differ from another's."""

    source: int  # the other rank
    replicas: dict[str, set[Part]]  # by variable, the parts that should be equal
    shared: dict[str, set[Part]]  # gradients and buffers, which may differ, but belong with the weights
    unproven: set[str]  # the variables in which something differs that had been equal


def choose_source(candidates: Collection[int], damage: Damage, raised: Collection[int]) -> int | None:
    """The sound rank that got furthest. One that raised stopped earlier than one that ran on until it had to wait."""
    sound = [rank for rank in sorted(candidates) if rank not in damage.unsound]
    return max(sound, key=lambda rank: (damage.steps[rank], rank not in raised), default=None)


def find_gap(
    rank: int, source_rank: int, now: Mapping[int, RankState], last: Mapping[int, Records], known: Evidence
) -> ReplicaGap:
    """Sort the parts in which a rank differs from its source by whether they should be equal."""
    own = now[rank].records
    source = now[source_rank].records
    gap = ReplicaGap(source=source_rank, replicas={}, shared={}, unproven=set())
    for name in own.keys() & source.keys() - {s.SETTINGS}:
        if not (parts := evidence.changed_parts(own[name], source[name])):
            continue
        common = evidence.paths_of(own[name]) & evidence.paths_of(source[name])
        common -= source[name].paths(s.Use.SHARD)
        parts = {part for part in parts if part[0] in common}
        for part, verdict in known.judge(name, parts, source[name], rank, last).items():
            if evidence.tie_of(part, source[name], rank)[0] is Tie.SHARED:
                gap.shared.setdefault(name, set()).add(part)
            elif verdict in (Sharing.REPLICA, Sharing.PRESUMED):
                gap.replicas.setdefault(name, set()).add(part)
            elif verdict is Sharing.UNKNOWN and _is_worth_naming(name, part, source[name], last.get(rank, {})):
                gap.unproven.add(name)
    return gap


def _is_worth_naming(name: str, part: Part, record: s.VariableRecord, then: Records) -> bool:
    """A batch or a loss that the cell made differs by rank in any case, as does a library's bookkeeping."""
    path, step = part
    if path in record.paths(s.Use.GRADIENT):
        return False
    if name not in then:
        return step == s.BYTES and path in record.paths(s.Use.WEIGHT)
    return step == s.BYTES or "._" not in graph.label(path, step)


class Comparison:
    def __init__(
        self, pool: Pool, ledger: Ledger, snapshotter: Snapshotter, damage: Damage, raised: Collection[int]
    ) -> None:
        self._pool = pool
        self._ledger = ledger
        self._snapshotter = snapshotter
        self._damage = damage
        self._raised = raised
        self._now: dict[int, RankState] = {}

    def bring_in_step(self, namespace: Namespace, *, were_waiting: bool) -> ComparisonResult:
        """Copy the furthest rank's replicas to those that stopped earlier, where that is known to be right.

        `were_waiting` is whether the fault caught some rank in a collective.
        """
        damage = self._damage
        if damage.beyond_copying:
            return ComparisonResult(
                [f"On {text.who(damage.beyond_copying)}, an optimizer step was left half done. {UNDO}"]
            )
        if damage.ahead_on_shards:
            ahead = text.who(damage.ahead_on_shards)
            return ComparisonResult(
                [f"Only {ahead} took the last optimizer step, so the shards no longer fit together. {UNDO}"]
            )
        may_have_replicas = damage.trained or damage.has_ddp or self._snapshotter.evidence.knows_replicas()
        if len(damage.steps) < 2 or not may_have_replicas:
            return ComparisonResult([])
        gaps = self._find_gaps()
        behind = {rank: gap for rank, gap in gaps.items() if _matters(gap)}
        # Unless they trained together, nothing says that the ranks ran the same steps and that one is merely ahead.
        trained_together = damage.trained and (damage.has_ddp or were_waiting)
        if not behind or not trained_together:
            return ComparisonResult(self._describe(gaps))
        _log.debug("Bringing the replicas on ranks %s in step.", list(behind))
        lines = self._copy(behind, namespace)
        gaps = self._find_gaps()
        return ComparisonResult([*lines, *self._describe(gaps)], changed=True)

    def _find_gaps(self) -> dict[int, ReplicaGap]:
        """Survey the ranks, and compare each with its source: the best of the ranks with which it shares replicas."""
        self._now = restoring.survey(self._pool, self._ledger, self._damage.steps)
        last = self._snapshotter.timeline.last.records()
        gaps = {}
        for rank, state in self._now.items():
            peers = self._now.keys() & _tied_ranks(state.records)
            source = choose_source(peers or self._now, self._damage, self._raised)
            if source is not None and source != rank:
                gaps[rank] = find_gap(rank, source, self._now, last, self._snapshotter.evidence)
        return gaps

    def _copy(self, behind: Mapping[int, ReplicaGap], namespace: Namespace) -> list[str]:
        """Overwrite these ranks' replicas with their sources'. Return the lines to show the user."""
        copied = {}
        problems = []
        for source in sorted({gap.source for gap in behind.values()} - behind.keys()):
            gaps = {rank: gap for rank, gap in behind.items() if gap.source == source}
            orders = {rank: self._order(self._now[rank], self._now[source], gap) for rank, gap in gaps.items()}
            needed: dict[int, int] = {}
            for rank, order in orders.items():
                needed |= _lacking(self._now[rank].records, order.request.borrowed)
            try:
                with restoring.exported(self._pool, source, needed) as sources:
                    for order in orders.values():
                        order.request.sources = sources
                    outcomes = restoring.restore(self._pool, self._ledger, orders, namespace)
            except OSError as error:
                problems.append(f"{error.strerror}.")
                continue
            problems += restoring.failures(outcomes)
            for rank, outcome in outcomes.items():
                copied[rank] = source, public(gaps[rank].replicas.keys() - outcome.failed.keys())
        lines = []
        for (source, names), ranks in text.alike(copied).items():
            if names:
                verb = "was" if len(names) == 1 else "were"
                lines.append(f"On {text.who(ranks)}, {text.names(names)} {verb} brought in step with rank {source}.")
        return [*lines, *problems]

    def _order(self, own: RankState, source: RankState, gap: ReplicaGap) -> RestoreOrder:
        updated = gap.replicas.keys() | gap.shared.keys()
        rewritten = restoring.with_holders(updated, own.records) - {s.SETTINGS}
        lent = restoring.with_needs(updated, source.records)
        loaded = restoring.with_needs(rewritten | (lent & own.records.keys()), own.records)
        bind = tuple(name for name in own.records if name in rewritten)
        request = s.Restore(
            records={name: own.records[name] for name in loaded},
            bind=bind,
            sources=Sources(),
            standing=frozenset(loaded - rewritten),
            borrowed={name: source.records[name] for name in lent},
            borrowed_parts=frozenset().union(*gap.replicas.values(), *gap.shared.values()),
        )
        # A notebook's value that only the source had changed is now changed here too.
        slots: dict[str, Slot | None] = {}
        for name in updated:
            if source.is_written(name) and not own.is_written(name):
                slots[name] = source.slots[name]
        twins = dict(own.twins)
        for token in twins.keys() & {token for name in updated for token in source.records[name].twins}:
            twins[token] = replace(twins[token], edited=twins[token].edited or source.twins[token].edited)
        return RestoreOrder(request, slots, twins)

    def _describe(self, gaps: Mapping[int, ReplicaGap]) -> list[str]:
        """Tell the user of the differences that remain."""
        damage = self._damage
        lines = []
        differing = public(name for gap in gaps.values() for name in gap.replicas)
        if differing:
            lines.append(f"The ranks had the same {text.names(differing)}, and no longer do.")
        stopped_alike = damage.stopped_together or damage.steps.keys() <= set(self._raised)
        unproven = public(name for gap in gaps.values() for name in gap.unproven) - differing
        stopped_apart = len(set(damage.steps.values())) > 1 or not stopped_alike
        if unproven and any(damage.steps.values()) and stopped_apart:
            lines.append(
                f"The ranks stopped at different places, and differ in {text.names(unproven)}. "
                "No snapshot has shown whether they should."
            )
        if lines and not self._snapshotter.is_off:
            lines[-1] += f" {UNDO}"
        return lines


def _matters(gap: ReplicaGap) -> bool:
    """Whether the gap is a reason to copy. The random generators and the likes of `_` are only copied along."""
    return any(name.strip("_") and name != s.PROCESS for name in gap.replicas)


def _tied_ranks(records: Records) -> set[int]:
    """Return the ranks on which DDP keeps any part of these variables alike."""
    ranks: set[int] = set()
    for record in records.values():
        for _, members in record.ties.values():
            ranks.update(members)
    return ranks


def _lacking(own: Records, borrowed: Records) -> dict[int, int]:
    """The chunks that a rank cannot read from its own objects."""
    lacking: dict[int, int] = {}
    for name, record in borrowed.items():
        same = own[name].regions if name in own else {}
        differing = {path: region for path, region in record.regions.items() if same.get(path) != region}
        lacking |= chunks_of([record._replace(regions=differing)])
    return lacking
