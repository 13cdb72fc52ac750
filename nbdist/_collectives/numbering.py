"""Gives the flight recorder's entries the ordinals by which all ranks know their operations."""

from collections.abc import Mapping, Sequence

from .._base import stacks
from .._compat.recorder_entries import RecorderEntry
from .._protocol.traffic import Call, Lane, Route, Wait


def collectives(entries: Sequence[RecorderEntry], lane: Lane, count: int) -> dict[int, RecorderEntry]:
    """Return the lane's recorded collectives by ordinal, given that `count` have been issued.

    torch counts a collective a moment before it records it. In that moment the numbers would be off by one, so
    nothing is returned.
    """
    own = [entry for entry in _of_group(entries, lane) if entry.peer is None]
    if not own or not count or own[-1].number < count:
        return {}
    if lane.kind == "nccl":  # A coalesced or uneven operation writes several entries, and the last stands for all.
        return {entry.number: entry for entry in own}
    # gloo's own numbers include its sends, so the entries are counted back from the latest.
    return dict(zip(range(count, 0, -1), reversed(own), strict=False))


def _of_group(entries: Sequence[RecorderEntry], lane: Lane) -> list[RecorderEntry]:
    return [entry for entry in entries if entry.group == lane.group]


def calls(numbered: Mapping[int, RecorderEntry]) -> dict[int, Call]:
    return {
        ordinal: Call(entry.name, entry.details, stacks.from_lines(entry.lines)) for ordinal, entry in numbered.items()
    }


def oldest_unfinished(
    entries: Sequence[RecorderEntry],
    lane: Lane,
    numbered: Mapping[int, RecorderEntry],
    rank: int,
    transfers: Mapping[Route, int],
) -> list[Wait]:
    """Return the group's oldest unfinished operation, if it has one. `transfers` counts this rank's sends and receives.

    Only NCCL records sends and receives. They have no ordinal there, so it is counted back from the latest.
    """
    unfinished = [entry for entry in _of_group(entries, lane) if not entry.finished]
    if not unfinished or unfinished[0].peer is None:
        return _oldest_unfinished_collective(lane, numbered)
    name = unfinished[0].name
    peer = unfinished[0].peer
    if name == "send":
        route = Route(lane.group, lane.members, source=rank, target=lane.members[peer], tag=0)
    else:
        route = Route(lane.group, lane.members, source=lane.members[peer], target=rank, tag=0)
    later = sum(entry.name == name and entry.peer == peer for entry in unfinished[1:])
    ordinal = transfers.get(route, 0) - later
    return [Wait(name, route, ordinal, on_gpu=True, stack=stacks.from_lines(unfinished[0].lines))]


def _oldest_unfinished_collective(lane: Lane, numbered: Mapping[int, RecorderEntry]) -> list[Wait]:
    unfinished = [ordinal for ordinal, entry in numbered.items() if not entry.finished]
    if not unfinished:
        return []
    oldest = min(unfinished)
    entry = numbered[oldest]
    if lane.kind == "nccl":
        return [Wait(entry.name, lane, oldest, on_gpu=True, stack=stacks.from_lines(entry.lines))]
    return [Wait(entry.name, lane, oldest)]
