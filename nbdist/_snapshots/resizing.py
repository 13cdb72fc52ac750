"""Which of the ranks' variables fit a world of another size. Pure functions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from .._base import text
from .._protocol import snapshots as s
from .._protocol.snapshots import Part, Tie, Use
from . import evidence, graph
from .evidence import Records
from .made_from_rank import SourceLine
from .points import chunks_of
from .restoring import public, with_needs

_SCALAR = 8  # bytes


class Spread(NamedTuple):
    """How one variable, with all that it holds, is spread over the ranks. Saved folders store this."""

    on_all_ranks: bool = True
    has_weights: bool = False  # parameters, an optimizer's state, or shards
    is_laid_out: bool = False  # see `LAID_OUT`
    is_placed: bool = False  # see `Use.PLACED`
    weights_differ: bool = False
    gradients_differ: bool = False
    differs: bool = False  # in anything but shards, and what DDP makes equal again
    is_made_from_rank: bool = False  # and has not been changed since, so the line that made it can make it again


class Fate(Enum):
    CARRIED = auto()  # every new rank gets it
    STAYS = auto()  # the ranks that go on keep their own, and added ones lack it
    DROPPED = auto()  # it was made for the old number of ranks, and must be made again
    MISFIT = auto()  # it has weights that cannot be spread over another number of ranks
    PENDING = auto()  # it has gradients that the ranks have not added up yet


def fate(spread: Spread, old_size: int) -> Fate:
    if spread.has_weights and spread.is_laid_out:
        return Fate.MISFIT
    if not spread.has_weights and (spread.is_laid_out or spread.is_placed):
        return Fate.DROPPED
    if not spread.on_all_ranks:
        return Fate.STAYS
    if spread.weights_differ:
        return Fate.MISFIT
    if spread.gradients_differ:
        return Fate.PENDING
    if spread.has_weights:
        return Fate.CARRIED
    if spread.differs:
        return Fate.DROPPED if spread.is_made_from_rank else Fate.STAYS
    # With one rank, nothing can have shown that a value would be the same on others.
    if spread.is_made_from_rank and old_size == 1:
        return Fate.STAYS
    return Fate.CARRIED


def own_parts(ranks: Sequence[Records], copies: Collection[str]) -> dict[str, set[Part]]:
    """By variable, the parts that differ by rank, other than shards, samplers and DDP's buffers."""
    found = {}
    for name in {name for records in ranks for name in records}:
        held = [records[name] for records in ranks if name in records]
        shards = frozenset().union(*(record.paths(Use.SHARD) | record.paths(Use.PLACED) for record in held))
        parts = set() if name in copies else evidence.differing_parts(held)
        unsharded = {part for part in parts if part[0] not in shards}
        found[name] = {part for part in unsharded if not _is_made_equal(part, held[0])}
    return found


def _is_made_equal(part: Part, record: s.VariableRecord) -> bool:
    tie = record.ties.get(part) or record.ties.get((part[0], s.EVERY_STEP))
    return tie is not None and tie[0] is Tie.SHARED and part[0] not in record.paths(Use.GRADIENT)


def has_weights(name: str, records: Records) -> bool:
    held = [records[other] for other in with_needs([name], records)]
    return any(record.paths(Use.WEIGHT) or record.paths(Use.SHARD) for record in held)


def spreads(
    ranks: Sequence[Records], own: Mapping[str, set[Part]], copies: Collection[str], made_from_rank: Collection[str]
) -> dict[str, Spread]:
    found = {}
    for name in own.keys() - {s.PROCESS, s.SETTINGS}:
        holders = [records for records in ranks if name in records]
        held = [(other, records[other]) for records in holders for other in with_needs([name], records)]
        differing = {path for other, _ in held for path, _ in own[other]}
        weights_differ = any(differing & record.regions.keys() & _weights(record) for _, record in held)
        gradients_differ = any(differing & record.paths(Use.GRADIENT) for _, record in held)
        is_laid_out = any(s.LAID_OUT in record.traits for _, record in held)
        is_placed = any(record.paths(Use.PLACED) for _, record in held)
        found[name] = Spread(
            on_all_ranks=len(holders) == len(ranks) or name in copies,
            has_weights=any(has_weights(name, records) for records in holders),
            is_laid_out=is_laid_out,
            is_placed=is_placed,
            weights_differ=weights_differ,
            gradients_differ=gradients_differ,
            differs=bool(differing),
            is_made_from_rank=name in made_from_rank,
        )
    return found


def _weights(record: s.VariableRecord) -> frozenset[str]:
    return record.paths(Use.WEIGHT) - record.paths(Use.GRADIENT)


def endangered(
    ranks: Sequence[Records],
    own: Mapping[str, set[Part]],
    size: int,
    elsewhere: Collection[int],
    passing: Collection[str],
) -> set[str]:
    """The variables with a tensor that only ranks beyond `size` have. `elsewhere` are chunks in saved folders.

    `passing` are the variables whose value on any one rank is of no account, such as the last batch.
    """
    kept = set(elsewhere)
    for records in ranks[:size]:
        kept.update(chunks_of(records.values()))
    found = set()
    for records in ranks[size:]:
        for name, record in records.items():
            is_on_all = all(name in others for others in ranks)
            if is_on_all and name in passing:
                continue
            for path, region in record.regions.items():
                is_own = (path, s.BYTES) in own[name] or not is_on_all
                if is_own and region.size > _SCALAR and not kept.issuperset(region.chunks):
                    found.add(name)
    return found


def with_fate(fates: Mapping[str, Fate], wanted: Fate) -> set[str]:
    return {name for name, own in fates.items() if own is wanted}


def notes(
    fates: Mapping[str, Fate], own: Mapping[str, set[Part]], lines: Mapping[str, SourceLine], old_size: int, size: int
) -> list[str]:
    """What the user must know, and do, after a change of size."""
    found = []
    explained = set(lines)
    if staying := public(with_fate(fates, Fate.STAYS)) - explained:
        others = f"{text.who(range(old_size, size))} must assign that" if size > old_size else "the others' is gone"
        kept = text.who(range(min(size, old_size)))
        found.append(f"Each rank had its own {text.names(staying, 20)}: it stays on {kept}, and {others}.")
    parts = {graph.label(*part) for name in public(with_fate(fates, Fate.CARRIED)) for part in own.get(name, ())}
    if parts and size > old_size:
        added = text.who(range(old_size, size)).capitalize()
        found.append(f"{added} got rank 0's {text.names(parts, 5)}, of which each rank had its own.")
    if dropped := public(with_fate(fates, Fate.DROPPED)) - explained:
        found.append(f"Assign {text.names(dropped, 20)} again: that was made for {text.count(old_size, 'rank')}.")
    return found


def lines_to_rerun(lines: Mapping[str, SourceLine], models: Collection[str]) -> list[str]:
    """Tell the user which lines to run again. To name only their cell would not do, as it may also make the model."""
    found = []
    if built := lines.keys() & models:
        found.append(f"Whatever {text.names(built)} took from the rank or the number of ranks is as it was before.")
    rerun = {}
    for name, line in lines.items():
        if name not in models and not name.startswith("_"):
            rerun[name] = line
    if rerun:
        heading = f"{text.names(rerun, 20)} came from the rank or the number of ranks. Run these lines again:"
        found.append("\n".join([heading, *_quoted(rerun.values())]))
    return found


def _quoted(lines: Iterable[SourceLine]) -> list[str]:
    quoted = []
    for line in dict.fromkeys(lines):
        first, *rest = text.shorten(line.source, 600).splitlines()
        if not line.cell.startswith("<"):
            first += f"  # {line.cell}"
        quoted += [f"  {row}" for row in (first, *rest)]
    return quoted
