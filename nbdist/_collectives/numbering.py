"""Gives the flight recorder's entries the ordinals by which all ranks know their operations."""

from collections.abc import Mapping, Sequence

from .._base import stacks
from .._compat.recorder_entries import Entry
from .._protocol.traffic import Call, Lane, Route, Wait


def collectives(entries: Sequence[Entry], lane: Lane, count: int) -> dict[int, Entry]:
    """`count` were issued. Empty if the latest has its number, but is not recorded yet."""
    own = [entry for entry in entries if entry.group == lane.group and entry.peer is None]
    if not own or not count or own[-1].number < count:
        return {}
    if lane.kind == "nccl":  # a coalesced or uneven operation writes several, of which the last stands for all
        return {entry.number: entry for entry in own}
    return dict(zip(range(count, 0, -1), reversed(own), strict=False))  # gloo's own numbers include its sends


def calls(numbered: Mapping[int, Entry]) -> dict[int, Call]:
    return {n: Call(one.name, one.details, stacks.from_lines(one.lines)) for n, one in numbered.items()}


def oldest_unfinished(
    entries: Sequence[Entry], lane: Lane, numbered: Mapping[int, Entry], rank: int, transfers: Mapping[Route, int]
) -> list[Wait]:
    """`transfers` counts this rank's sends and receives."""
    left = [entry for entry in entries if entry.group == lane.group and not entry.finished]
    if not left or (peer := left[0].peer) is None:
        waiting = sorted(n for n, entry in numbered.items() if not entry.finished)
        return [Wait(numbered[n].name, lane, n, on_gpu=lane.kind == "nccl") for n in waiting[:1]]
    name, ends = left[0].name, (rank, lane.members[peer])
    route = Route(lane.group, lane.members, *(ends if name == "send" else (ends[1], rank)), 0)
    later = sum((one.name, one.peer) == (name, peer) for one in left[1:])
    return [Wait(name, route, transfers.get(route, 0) - later, on_gpu=True)]
