"""Puts chosen records onto the ranks, and enters them in the ledger."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from .._base import text
from .._pool.pool import Pool
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.spill import Parcel
from .._variables import changes
from .._variables.ledger import Ledger, Slot, Twin
from .._variables.notebook_objects import Namespace
from .points import RankState, survey_of


@dataclass
class Choice:
    """What one rank is to take in."""

    records: dict[str, s.Record] = field(default_factory=dict)
    bind: list[str] = field(default_factory=list)
    unbind: set[str] = field(default_factory=set)
    slots: dict[str, Slot | None] = field(default_factory=dict)  # to enter or remove, unless the name fails to load
    twins: dict[int, Twin] = field(default_factory=dict)  # of which those in the records count
    release: set[int] = field(default_factory=set)
    order: tuple[str, ...] = ()
    places: dict[int, s.Place] = field(default_factory=dict)
    parcels: dict[str, Parcel] = field(default_factory=dict)
    saved: int = 0
    pieces: list[dict[str, s.Record]] = field(default_factory=list)

    def chunks(self) -> dict[int, int]:
        records = [*self.records.values(), *(one for piece in self.pieces for one in piece.values())]
        return {chunk: size for record in records for chunk, size in record.parts()}


def survey(pool: Pool, ledger: Ledger, ranks: Iterable[int]) -> dict[int, RankState]:
    """The ranks as they are now. Each keeps its survey at hand for an Export or a Restore."""
    states = {}
    for rank, manifest in pool.ask_all({rank: survey_of(ledger.ranks[rank]) for rank in ranks}).items():
        ledger.note_edits(rank, m.Edits(manifest.edited, complete=False))
        states[rank] = RankState.of(manifest, ledger.ranks[rank])
    return states


def with_needs(names: Iterable[str], records: Mapping[str, s.Record]) -> set[str]:
    found = set(pending := list(names))
    for name in pending:
        pending += (more := records[name].needs.keys() - found)
        found |= more
    return found


def with_holders(names: Iterable[str], records: Mapping[str, s.Record]) -> set[str]:
    """The records are in their order, so each comes after those that it needs."""
    found = set(names)
    for name, record in records.items():
        if not found.isdisjoint(record.needs):
            found.add(name)
    return found


def restore(
    pool: Pool, ledger: Ledger, choices: Mapping[int, Choice], namespace: Namespace
) -> dict[int, dict[str, str]]:
    """Return, by rank, the names that did not load, each with the reason."""
    requests, present = {}, {}
    for rank, one in choices.items():
        records = {name: _with_known_twins(record, one.twins) for name, record in one.records.items()}
        present[rank] = {token for record in records.values() for token in record.twins}
        edited = frozenset(token for token in present[rank] if one.twins[token].edited)
        what = (records, tuple(one.bind), one.places, one.parcels, one.order, tuple(one.unbind))
        requests[rank] = s.Restore(*what, edited, frozenset(one.release), one.saved, one.pieces)
    failed = {}
    for rank, answer in pool.ask(requests).items():
        one, holdings = choices[rank], ledger.ranks[rank]
        if isinstance(answer, m.Failure):
            failed[rank] = dict.fromkeys(one.bind, f"{answer.kind}: {answer.message}")
            continue
        failed[rank] = answer
        for token in one.release:
            holdings.twins.pop(token, None)
        for token in changes.as_sent(present[rank], one.twins):
            if token in present[rank] or token not in holdings.twins:
                holdings.twins[token] = replace(one.twins[token], held=token in present[rank])
        holdings.lost -= present[rank]
        holdings.quiet, holdings.deaths_seen = 0, -1
        for name, slot in one.slots.items():
            if slot is None:
                holdings.slots.pop(name, None)
            elif name not in answer:
                ledger.set_slot(rank, name, replace(slot), namespace)
        for slot in holdings.slots.values():
            slot.current = 0
    return failed


def _with_known_twins(record: s.Record, twins: Mapping[int, Twin]) -> s.Record:
    return record._replace(twins={token: at for token, at in record.twins.items() if token in twins})


def failures(failed: Mapping[int, Mapping[str, str]]) -> list[str]:
    reasons = {name: reason for own in failed.values() for name, reason in own.items()}
    groups = {reason: [name for name in reasons if reasons[name] == reason] for reason in reasons.values()}
    return [f"{text.names(names)} could not be loaded ({reason})." for reason, names in groups.items()]


def public(names: Iterable[str]) -> frozenset[str]:
    """Those that messages mention."""
    return frozenset(name for name in names if name.isidentifier() and not name.startswith("_"))
