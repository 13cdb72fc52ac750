"""Is a rank stuck, and are the ranks in step? Pure functions of what the ranks report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .._protocol.traffic import Call, Lane, Mismatch, Route, Traffic, Wait


@dataclass(frozen=True)
class Position:
    """`broken` is a rank that died or was cut off: it may have entered a collective that it will never finish."""

    state: Literal["running", "waiting", "over", "broken"]
    traffic: Traffic
    pending: tuple[Wait, ...] = ()
    needs_threads: bool = False  # the rank does nothing itself, and is taken to wait for any one of its threads

    def without_free_threads(self) -> Position:
        return replace(self, traffic=replace(self.traffic, threads=tuple(filter(None, self.traffic.threads))))


class Need(NamedTuple):
    """An operation can finish once all these ranks have acted or, if `any_one`, one of them."""

    wait: Wait
    ranks: frozenset[int]
    any_one: bool = False
    mismatch: bool = False  # the ranks have acted, but differently


def need(rank: int, wait: Wait, positions: Mapping[int, Position]) -> Need:
    on, others = wait.on, [member for member in wait.on.members if member != rank]
    if isinstance(on, Lane):
        mine = positions[rank].traffic.recent.get(on, {}).get(wait.ordinal)
        theirs = {other: positions[other].traffic.recent.get(on, {}).get(wait.ordinal) for other in others}
        if differing := [other for other, call in theirs.items() if mine and call and mine.differs_from(call)]:
            return Need(wait, frozenset(differing), mismatch=True)
        late = [other for other in others if positions[other].traffic.issued.get(on, 0) < wait.ordinal]
        return Need(wait, frozenset(late + [other for other in others if positions[other].state == "broken"]))
    sent, received = _totals(on, {member: positions[member].traffic for member in on.members})
    if on.source is None:
        return Need(wait, frozenset(others if sent < received else ()), any_one=True)
    if wait.name == "send":
        peer, taken = on.target, positions[on.target].traffic.received
        unmatched = taken.get(on, 0) < wait.ordinal and (received < sent or on._replace(source=None) not in taken)
    else:
        peer, unmatched = on.source, positions[on.source].traffic.sent.get(on, 0) < wait.ordinal
    return Need(wait, frozenset([peer] if unmatched or positions[peer].state == "broken" else ()))


def _totals(route: Route, traffic: Mapping[int, Traffic]) -> tuple[int, int]:
    """All sends and receives with this route's group, target and tag."""
    routes = [route._replace(source=source) for source in (*route.members, None)]
    sent = sum(one.sent.get(each, 0) for each in routes for one in traffic.values())
    return sent, sum(traffic[route.target].received.get(each, 0) for each in routes)


def stuck(positions: Mapping[int, Position]) -> dict[int, Need]:
    """The ranks with an operation that can never finish. Slow is not stuck: whoever runs may yet do anything."""
    needs = {rank: [need(rank, wait, positions) for wait in one.pending] for rank, one in positions.items()}
    able = {rank for rank, one in positions.items() if one.state == "running"}

    def possible(one: Need) -> bool:
        if one.mismatch:
            return False
        return not one.ranks or (not able.isdisjoint(one.ranks) if one.any_one else one.ranks <= able)

    def thread_needs(rank: int) -> list[Need]:
        return [need(rank, wait, positions) for wait in positions[rank].traffic.threads if wait is not None]

    waiting = {rank for rank, one in positions.items() if one.state == "waiting"}
    able |= {rank for rank, one in positions.items() if None in one.traffic.threads}
    while True:
        freed = {rank for rank in waiting if not needs[rank] or any(map(possible, needs[rank]))}
        helped = {rank for rank in positions.keys() - able if any(map(possible, thread_needs(rank)))}
        if not freed and not helped:
            break
        able |= freed | helped
        waiting -= freed
    # A rank that seems to run may be blocked where we cannot see, as on a GPU. Cutting it harms no work of its own.
    gone = {rank for rank, one in positions.items() if one.state in ("over", "broken")} - able
    for rank, one in positions.items():
        if one.state == "running" and needs[rank] and all(each.mismatch or each.ranks & gone for each in needs[rank]):
            waiting.add(rank)
        elif one.needs_threads and (hopeless := [each for each in thread_needs(rank) if not possible(each)]):
            needs[rank] = hopeless
            waiting.add(rank)
    return {rank: needs[rank][0] for rank in sorted(waiting)}


def out_of_step(traffic: Mapping[int, Traffic]) -> Mismatch | None:
    """The first operation, of those that the ranks have left behind them, that does not match."""
    if any(one.background for one in traffic.values()):
        return None
    for lane in dict.fromkeys(lane for one in traffic.values() for lane in one.issued):
        counts = {rank: traffic[rank].issued.get(lane, 0) for rank in lane.members}
        recent = {rank: traffic[rank].recent.get(lane, {}) for rank in lane.members}
        for ordinal in sorted(set().union(*recent.values())):
            calls = {rank: own[ordinal] for rank, own in recent.items() if ordinal in own}
            first = next(iter(calls.values()))
            if any(first.differs_from(call) for call in calls.values()):
                return Mismatch(calls)
        if (least := min(counts.values())) < max(counts.values()):
            unknown = Call({"creation": "new_group", "monitor": "monitored_barrier"}.get(lane.kind, "a collective"))
            return Mismatch(
                {rank: recent[rank].get(least + 1, unknown) if counts[rank] > least else None for rank in counts}
            )
    for route in dict.fromkeys(route for one in traffic.values() for route in (*one.sent, *one.received)):
        if mismatch := _unpaired(route, traffic):
            return mismatch
    used = {rank: one.names_used for rank, one in traffic.items()}
    if (least := min(used.values())) < max(used.values()):
        return Mismatch({rank: Call("new_group") if count > least else None for rank, count in used.items()})
    return None


def _unpaired(route: Route, traffic: Mapping[int, Traffic]) -> Mismatch | None:
    sent, received = _totals(route, traffic)
    receiver, tag = traffic[route.target], (("tag", str(route.tag)),) * bool(route.tag)
    if route.source is None:
        return Mismatch({route.target: Call("recv", tag)}) if received > sent else None
    surplus = traffic[route.source].sent.get(route, 0) - receiver.received.get(route, 0)
    if surplus < 0:
        return Mismatch({route.target: Call("recv", (("src", str(route.source)), *tag)), route.source: None})
    if surplus and (sent > received or route._replace(source=None) not in receiver.received):
        return Mismatch({route.source: Call("send", (("dst", str(route.target)), *tag)), route.target: None})
    return None
