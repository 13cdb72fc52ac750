"""Sends a Restore to the ranks, and enters what they restored in the ledger."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from .._base import text
from .._pool.pool import Died, Pool, successes
from .._protocol import messages as m
from .._protocol import snapshots as s
from .._protocol.spill import Parcel
from .._protocol.stored_bytes import Place, Sources
from .._variables import changes
from .._variables.ledger import Ledger, Slot, Twin
from .._variables.notebook_objects import Namespace
from . import graph
from .points import RankState, survey_of


@dataclass
class RestoreOrder:
    """What one rank is to take in."""

    request: s.Restore
    slots: dict[str, Slot | None] = field(default_factory=dict)  # to enter or remove, unless the name fails
    twins: dict[int, Twin] = field(default_factory=dict)  # of which those in the records count


def survey(pool: Pool, ledger: Ledger, ranks: Iterable[int], **options: Any) -> dict[int, RankState]:
    """The ranks as they are now. Each keeps its survey at hand for an Export or a Restore."""
    manifests = pool.ask_all({rank: survey_of(ledger.ranks[rank], **options) for rank in ranks})
    return states_of(manifests, ledger)


def states_of(manifests: Mapping[int, s.Manifest], ledger: Ledger, *, in_cell: bool = False) -> dict[int, RankState]:
    """The ledger hears of what a running cell has done only when that ends."""
    if in_cell:
        return {rank: RankState.of(manifests[rank], ledger.ranks[rank], ledger.now) for rank in sorted(manifests)}
    states = {}
    for rank in sorted(manifests):
        ledger.note_edits(rank, m.Edits(manifests[rank].edited, complete=False))
        _note_what_cannot_be_pulled(manifests[rank].records, ledger)
        states[rank] = RankState.of(manifests[rank], ledger.ranks[rank])
    return states


def _note_what_cannot_be_pulled(records: Mapping[str, s.VariableRecord], ledger: Ledger) -> None:
    unpicklable = [name for name, record in records.items() if s.UNPICKLABLE in record.traits]
    split = [name for name, record in records.items() if is_sharded(record)]
    ledger.unpicklable = (ledger.unpicklable - records.keys()) | with_holders(unpicklable, records)
    ledger.split = (ledger.split - records.keys()) | with_holders(split, records)


def is_sharded(record: s.VariableRecord) -> bool:
    """Whether the variable holds only this rank's part of something."""
    return s.FSDP in record.traits or bool(record.paths(s.Use.SHARD))


def with_needs(names: Iterable[str], records: Mapping[str, Any], but: Iterable[str] = ()) -> set[str]:
    """Return these variables, and all whose objects they hold. What those in `but` hold is not followed."""
    found = set(names)
    pending = list(found.difference(but))
    while pending:
        more = set(records[pending.pop()].needs) - found
        found |= more
        pending += more.difference(but)
    return found


def with_holders(names: Iterable[str], records: Mapping[str, Any]) -> set[str]:
    """Return these variables, and all that hold any of their objects, directly or not."""
    found = set(names)
    while True:
        holders = {name for name in records.keys() - found if not found.isdisjoint(records[name].needs)}
        if not holders:
            return found
        found |= holders


def regions_of(records: Iterable[s.VariableRecord]) -> list[s.Region]:
    return [region for record in records for region in (record.graph, *record.regions.values())]


@contextmanager
def exported_regions(pool: Pool, regions: Mapping[int, Iterable[s.Region]]) -> Iterator[dict[s.Region, memoryview]]:
    """The bytes of these regions of each rank's last survey. Raises OSError if a rank cannot write them."""
    distinct = {rank: list(dict.fromkeys(own)) for rank, own in regions.items()}
    chunks = {}
    for rank, own in distinct.items():
        chunks[rank] = [chunk for region in own for chunk in region.chunks]
    found = {}
    with _exports(pool, chunks) as parcels:
        for rank, parcel in parcels.items():
            data = parcel.open()[0]
            for region in distinct[rank]:
                found[region] = data[: region.size]
                data = data[region.size :]
        yield found


@contextmanager
def _exports(pool: Pool, chunks: Mapping[int, list[int]]) -> Iterator[dict[int, Parcel]]:
    answers = pool.ask({rank: s.Export(own) for rank, own in chunks.items()})
    parcels = successes(answers)
    try:
        if len(answers) < len(chunks):
            raise Died
        for rank, answer in answers.items():
            if isinstance(answer, m.Failure):
                pool.job.check()
                raise OSError(0, f"rank {rank} could not write its state to the temp folder ({answer.message})")
        yield parcels
    finally:
        for parcel in parcels.values():
            parcel.discard()


@contextmanager
def exported(pool: Pool, rank: int, chunks: Mapping[int, int]) -> Iterator[Sources]:
    """These chunks of the rank's last survey, in a temp file. Raises OSError if that cannot be written."""
    if not chunks:
        yield Sources()
        return
    places = {}
    offset = 0
    for chunk, size in chunks.items():
        places[chunk] = Place("export", offset)
        offset += size
    with _exports(pool, {rank: list(chunks)}) as parcels:
        yield Sources(places, {"export": parcels[rank]})


def restore(
    pool: Pool, ledger: Ledger, orders: Mapping[int, RestoreOrder], namespace: Namespace
) -> dict[int, s.Restored]:
    """A rank that dies meanwhile is left out of the answer."""
    requests = {rank: _with_known_twins(order) for rank, order in orders.items()}
    outcomes = {}
    for rank, answer in pool.ask(requests).items():
        if isinstance(answer, m.Failure):
            names = requests[rank].bind or requests[rank].unbind
            outcomes[rank] = s.Restored(dict.fromkeys(names, f"{answer.kind}: {answer.message}"))
        else:
            outcomes[rank] = answer
            _enter(ledger, rank, orders[rank], answer, namespace)
    return outcomes


def _with_known_twins(order: RestoreOrder) -> s.Restore:
    """Return the order's request, without the twins that the order does not list, and what only the notebook needs."""

    def trimmed(records: Mapping[str, s.VariableRecord]) -> dict[str, s.VariableRecord]:
        found = {}
        for name, record in records.items():
            twins = {token: path for token, path in record.twins.items() if token in order.twins}
            found[name] = record._replace(twins=twins, digests={}, ties={})
        return found

    return replace(
        order.request,
        records=trimmed(order.request.records),
        borrowed=trimmed(order.request.borrowed),
        edited=frozenset(token for token, twin in order.twins.items() if twin.edited),
    )


def _enter(ledger: Ledger, rank: int, order: RestoreOrder, outcome: s.Restored, namespace: Namespace) -> None:
    """Enter in the ledger what one rank has restored."""
    stored = {token: order.twins[token] for token in changes.as_sent(outcome.twins, order.twins)}
    ledger.restore_twins(rank, stored, held=outcome.twins, released=order.request.release)
    for name, slot in order.slots.items():
        if slot is None:
            ledger.remove_slot(rank, name)
        elif name not in outcome.failed:
            ledger.restore_slot(rank, name, slot, namespace)
    ledger.recheck_all(rank)


def failures(outcomes: Mapping[int, s.Restored]) -> list[str]:
    """One sentence for each reason."""
    names: dict[str, set[str]] = {}
    ranks: dict[str, set[int]] = {}
    for rank, outcome in outcomes.items():
        for name, reason in outcome.failed.items():
            names.setdefault(reason, set()).add(name)
            ranks.setdefault(reason, set()).add(rank)
    return [
        f"On {text.who(ranks[reason])}, {text.names(public(names[reason]) or names[reason])} could not be restored "
        f"({reason})."
        for reason in names
    ]


def placeholders(outcomes: Mapping[int, s.Restored]) -> list[str]:
    missing = {path: reason for outcome in outcomes.values() for path, reason in outcome.missing.items()}
    if not (parts := described(missing)):
        return []
    return [f"Assign {parts} again: that could not be stored, and raises if it is used."]


def described(reasons: Mapping[str, str], limit: int = 4) -> str:
    """Some parts, each with the reason why it cannot be stored."""
    labelled = {graph.label(path): reason for path, reason in sorted(reasons.items()) if not path.startswith("_")}
    shown = [f"`{label}` ({reason})" for label, reason in labelled.items()]
    if len(shown) > limit:
        return f"{', '.join(shown[:limit])} and {len(shown) - limit} more"
    return ", ".join(shown)


def public(names: Iterable[str]) -> frozenset[str]:
    """Return those of the names that a message may mention: the user's variables, except for private ones."""
    identifiers = filter(str.isidentifier, names)
    return frozenset(name for name in identifiers if not name.startswith("_"))
